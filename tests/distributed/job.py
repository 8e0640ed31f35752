"""One rank of a job that trains in each of torch.distributed's ways. It knows nothing of torchweld."""

from functools import partial

import torch
import torch.distributed as dist
from systems.contest import train_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from systems import ranks

WIDTH, STEPS = 8, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Clipping(Block):
    def forward(self, x):
        if x.abs().max() > 50:
            x = x / 100
        return super().forward(x)


class Counting(Block):
    def forward(self, x):
        return super().forward(x / (1 + (x > 0).sum().item()))


class Network(nn.Module):
    def __init__(self, first=Block):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([first(), Block()]), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).sin() * 2


def own_batches(steps=STEPS):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [torch.randn(4, WIDTH, generator=generator) for _ in range(steps)]


def uneven_batches():
    """Rank 1 alone meets an outlier, and later another batch size."""
    batches = own_batches(10)
    if dist.get_rank() == 1:
        batches[4] = batches[4] * 100
        batches[6] = batches[6][:3]
    return batches


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def train(model, batches):
    for x in batches:
        before = collectives()
        yield train_step(model, model(x).square().mean()), collectives() - before


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def ddp(compile, first=Block, batches=own_batches):
    return train(compile(nn.parallel.DistributedDataParallel(Network(first))), batches())


def ddp_outside(compile):
    return train(nn.parallel.DistributedDataParallel(compile(Network())), own_batches())


def ddp_in_buckets(compile, first=Block, batches=own_batches, whole=False, **options):
    """A bucket holds one block's gradients."""
    wrapper = nn.parallel.DistributedDataParallel(Network(first), bucket_cap_mb=1100 / 2**20, **options)
    with torch._dynamo.config.patch(optimize_ddp=not whole):
        yield from train(compile(wrapper), batches())


def fsdp1(compile, first=Block, batches=own_batches, use_orig_params=False):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(Network(first), auto_wrap_policy=ModuleWrapPolicy({Block}), **options)
    return train(compile(model), batches())


def fsdp2(compile, first=Block, batches=own_batches):
    from torch.distributed.fsdp import fully_shard

    model = Network(first)
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh())
    return train(compile(model), batches())


def tensor_parallel(compile):
    model = Network()
    for block in model.blocks:
        parallelize_module(block, mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return train(compile(model), [torch.randn(4, WIDTH) for _ in range(STEPS)])


class Stage(Network):
    def forward(self, x):
        if dist.get_rank() == 1:
            x = torch.empty_like(x)
            dist.recv(x, 0)
            self.received = x.requires_grad_()
        y = super().forward(x)
        if dist.get_rank() == 0:
            dist.send(y.detach(), 1)
        return y


def pipeline(compile):
    stage = compile(Stage())
    for x in own_batches():
        y = stage(x)
        if dist.get_rank() == 1:
            yield train_step(stage, y.square().mean())
            dist.send(stage.received.grad, 0)
        else:
            dist.recv(gradient := torch.empty_like(y), 1)
            yield train_step(stage, (y * gradient).sum())


class Averaging(nn.Module):
    """Assumes something on either side of a collective."""

    def __init__(self):
        super().__init__()
        self.before, self.after = Clipping(), Clipping()

    def forward(self, x):
        y = self.before(x)
        total = y.detach().sum(0)
        dist.all_reduce(total)
        return self.after(x + y - total / 8)


def collective(compile):
    return train(compile(Averaging()), uneven_batches())


UNEVEN = {"first": Clipping, "batches": uneven_batches}
PROGRAMS = {
    "ddp": ddp,
    "ddp-outside": ddp_outside,
    "ddp-buckets": ddp_in_buckets,
    "ddp-buckets-number-from-data": partial(ddp_in_buckets, first=Counting),
    "ddp-buckets-unwanted": partial(ddp_in_buckets, whole=True),
    "ddp-buckets-unused-parameters": partial(ddp_in_buckets, find_unused_parameters=True),
    "fsdp1": fsdp1,
    "fsdp1-original-parameters": partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
    "tensor-parallel": tensor_parallel,
    "pipeline": pipeline,
    "uneven-collective": collective,
    "uneven-ddp": partial(ddp, **UNEVEN),
    "uneven-ddp-buckets": partial(ddp_in_buckets, **UNEVEN),
    "uneven-fsdp1": partial(fsdp1, **UNEVEN),
    "uneven-fsdp2": partial(fsdp2, **UNEVEN),
}

if __name__ == "__main__":
    ranks.join()
    ranks.serve(PROGRAMS)
