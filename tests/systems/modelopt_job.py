"""One rank of a job that trains a Flux which ModelOpt has sparsified or quantized."""

import io
import os
from functools import partial
from unittest.mock import patch

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import modelopt.torch.sparsity as mts
import torch
import torch.distributed as dist
from systems.contest import TORCH, train_step
from systems.flux import batch, flux
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from systems import ranks

STEPS = 6
CPU = torch.device("cpu")


def sparse_flux():
    saved = io.BytesIO()
    mto.save(mts.sparsify(flux(), "sparse_magnitude"), saved)
    saved.seek(0)
    return mto.restore(flux(), saved)


def quantized_flux():
    return mtq.quantize(flux(), mtq.INT8_DEFAULT_CFG, lambda model: model(**batch(0)))


def blocks_of(model):
    return [*model.transformer_blocks, *model.single_transformer_blocks]


def unsharded(model, compile):
    return compile(model)


def fsdp1(model, compile, use_orig_params):
    policy = ModuleWrapPolicy(map(type, blocks_of(model)))
    return compile(
        FullyShardedDataParallel(model, device_id=CPU, auto_wrap_policy=policy, use_orig_params=use_orig_params)
    )


def fsdp2(model, compile):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*blocks_of(model), model]:
        fully_shard(unit, mesh=mesh)
    return compile(model)


def accelerated(model, compile):
    """``prepare`` wraps the model in FSDP and then calls ``torch.compile`` itself."""
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.utils import DynamoBackend, TorchDynamoPlugin

    accelerator = Accelerator(cpu=True)
    # accelerate offers FSDP only on accelerators, though its code for it runs on a CPU.
    accelerator.state.distributed_type, accelerator.state.device = DistributedType.FSDP, CPU
    with patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        policy = ModuleWrapPolicy(map(type, blocks_of(model)))
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy=policy, sync_module_states=False
        )
    accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend=DynamoBackend.AOT_EAGER)
    compiler = torch.compile

    def compile_once(target, **options):
        with patch.object(torch, "compile", compiler):
            return compile(target)

    with patch.object(torch, "compile", compile_once):
        return accelerator.prepare(model)


def training(build, distribute, compile):
    original = build()
    masked = [module for module in original.modules() if getattr(module, "_weight_mask", None) is not None]
    assert bool(masked) == (build is sparse_flux)
    model = distribute(original, compile)
    for step in range(STEPS):
        if masked and step == STEPS - 2:
            for module in masked[::2]:
                module._weight_mask.logical_not_()
            for module in masked[1::2]:
                module._weight_mask = ~module._weight_mask
        image = model(**batch(2 * step + dist.get_rank())).sample
        yield image.detach(), train_step(model, image.square().mean())


def inference(build, compile):
    model = compile(build())
    for step in range(STEPS):
        with torch.no_grad():
            image = model(**batch(step)).sample
        yield image


PROGRAMS = {
    "sparse": partial(training, sparse_flux, unsharded),
    # ModelOpt 0.21's quantized attention has no backward, in eager either.
    "quantized": partial(inference, quantized_flux) if TORCH < (2, 6) else partial(training, quantized_flux, unsharded),
    "fsdp1": partial(training, sparse_flux, partial(fsdp1, use_orig_params=False)),
    "fsdp1-original-parameters": partial(training, sparse_flux, partial(fsdp1, use_orig_params=True)),
    "fsdp2": partial(training, sparse_flux, fsdp2),
    "accelerate": partial(training, sparse_flux, accelerated),
}

if __name__ == "__main__":
    ranks.join()
    ranks.serve(PROGRAMS)
