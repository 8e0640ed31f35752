import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, assert_same, native_copy, seed, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld.api import summarize
from torchweld.wrappers import program_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(8)
        self.drop, self.last = nn.Dropout(0.3), nn.Linear(8, 4)

    def forward(self, x):
        h = self.drop(self.norm(self.first(x)).relu())
        if h.isfinite().all():
            h = h * 2
        return self.last(h)


def test_gradients_accumulate_through_dropout_and_batch_norm():
    compiled = agree(Net, tensors((6, 4), (7, 4), (9, 4), requires_grad=True), train=True, backend="aot_eager")
    assert_one_graph(compiled)


def test_several_forwards_before_one_backward():
    def gradients(wrap):
        seed(0)
        net = Net()
        compiled = wrap(net)
        sum(compiled(x).square().sum() for (x,) in tensors((6, 4), (7, 4), rounds=3)).backward()
        return [parameter.grad for parameter in net.parameters()], list(net.buffers())

    assert_same(gradients(lambda net: torchweld.compile(net, backend="aot_eager")), gradients(lambda net: net))


def test_autocast_with_optimizer_steps():
    def train(wrap):
        seed(0)
        net = Net()
        compiled, optimizer = wrap(net), torch.optim.SGD(net.parameters(), 0.1)
        for (x,) in tensors((6, 4), rounds=5):
            with torch.autocast("cpu", torch.bfloat16):
                output = compiled(x)
            output.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return compiled, output, list(net.parameters())

    compiled, *got = train(lambda net: torchweld.compile(net, backend="aot_eager"))
    torch.testing.assert_close(got, list(train(lambda net: net)[1:]), rtol=2e-2, atol=2e-2)
    assert_one_graph(compiled)


def test_gradient_hooks_fire_once():
    net, fired = Net(), []
    net.first.weight.register_hook(lambda gradient: fired.append(1))
    compiled = torchweld.compile(net, backend="aot_eager")
    for count, (x,) in enumerate(tensors((6, 4), (7, 4)), 1):
        compiled(x).sum().backward()
        assert len(fired) == count


class Flips(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        h = self.linear(x).tanh()
        return h.sin() * h if x.sum() > 0 else h.exp()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_round_the_compiled_block(reentrant):
    """The block is checked, trusted and missed between a forward and its recomputation."""
    blocks = []

    def outer(block):
        return lambda x: checkpoint(lambda y: block(block(y) - 0.6), x, use_reentrant=reentrant)

    def gradients(wrap):
        seed(0)
        block = Flips()
        blocks.append(wrap(block))
        for (x,) in tensors((3, 4), (5, 4), rounds=4, requires_grad=True):
            outer(blocks[-1])(x).sum().backward()
        return [parameter.grad for parameter in block.parameters()]

    assert_same(gradients(lambda block: torchweld.compile(block, backend="aot_eager")), gradients(lambda block: block))
    assert summarize(blocks[0]).eager_calls < summarize(blocks[0]).calls


def test_checkpoint_inside_the_program():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Flips()

        def forward(self, x):
            return checkpoint(self.block, x * 2, use_reentrant=False).cos()

    calls = [(sign * x.abs(),) for sign in (1, 1, -1, 1, 1) for (x,) in tensors((3, 4))]
    compiled = agree(Outer, calls, train=True, backend="aot_eager")
    assert_one_graph(compiled)
    assert summarize(compiled).misses


class NativeBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return native_copy(x * 3)

    @staticmethod
    def backward(ctx, gradient):
        return native_copy(gradient) * 3


def test_autograd_function_round_native_calls():
    def make():
        return lambda x: NativeBothWays.apply(x.sin()).square()

    calls = tensors((3, 4), (5, 4), (6, 4), requires_grad=True)
    assert_one_graph(agree(make, calls, train=True, backend="aot_eager"))


def test_inference_mode():
    net = Net().eval()
    compiled = torchweld.compile(net, backend="aot_eager")
    with torch.inference_mode():
        for (x,) in tensors((3, 4), rounds=4):
            assert_same(compiled(x), net(x))
    assert_one_graph(compiled)


def test_a_head_that_the_loss_ignores_gets_no_gradient():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.used, self.ignored = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, x):
            h = self.trunk(x).tanh()
            return self.used(h).sin(), self.ignored(h).cos()

    model = TwoHeads()
    compiled = torchweld.compile(model, backend="aot_eager")
    for heads in (1, 1, 1, 2, 1):
        gradients = []
        for function in (compiled, model):
            model.zero_grad()
            sum(output.sum() for output in function(torch.ones(3, 4))[:heads]).backward()
            gradients.append([parameter.grad for parameter in model.parameters()])
        assert_same(*gradients)
    assert_one_graph(compiled)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_draws_only_with_dropout(dropout):
    def program(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    compiled = agree(lambda: program, tensors((1, 2, 4, 8), rounds=3, requires_grad=True), train=True)
    assert [variant.traced.graph.effects.draws for variant in program_of(compiled).variants()] == [bool(dropout)]


@pytest.mark.parametrize("train", [True, False])
def test_lazy_modules_are_set_up_by_the_first_call(train):
    def make():
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Tanh()).train(train)

    assert_one_graph(agree(make, tensors((5, 4), rounds=4), train=train))


class FromData(nn.modules.lazy.LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.scale.materialize(x.shape[-1:])
        self.scale.data.copy_(x.mean(0))

    def forward(self, x):
        return x * self.scale


class Heads(nn.ModuleList):
    def forward(self, x, which):
        return self[which](nn.functional.dropout(x.tanh())).sin() + torch.rand(())


class HeadsByData(nn.ModuleList):
    def forward(self, x, which):
        x = x.tanh()
        return self[1](x).sin() if x.new_tensor(which) > 0 else self[0](x).cos()


@pytest.mark.parametrize("chooser", [Heads, HeadsByData])
@pytest.mark.parametrize("layer", [lambda: nn.LazyLinear(3), FromData], ids=["drawn", "from data"])
def test_a_lazy_module_that_is_first_reached_late_is_set_up_by_eager(chooser, layer):
    calls = [(x, number // 5) for number, (x,) in enumerate(tensors((5, 4), rounds=15))]
    compiled = agree(lambda: chooser([layer() for _ in range(3)]), calls, train=True, backend="aot_eager")
    assert_one_graph(compiled)


@pytest.mark.parametrize("base", ["weight", "activation"])
def test_a_view_made_without_gradients_gives_its_base_none(base):
    def make(wrap):
        weight = torch.nn.Parameter(torch.ones(2, 2))

        def program(x):
            y = (x @ weight).sin().cos().tanh() * 2
            with torch.no_grad():
                view = (weight if base == "weight" else y).t()
            return y.sum(), view

        compiled = wrap(program)

        def step(number, is_late):
            weight.grad = None
            loss, view = compiled(torch.ones(2, 2))
            (loss + 2 * view.sum() * is_late).backward()
            return weight.grad, view.grad_fn is None

        return step

    agree_over_time(make, calls=9, late=6)
