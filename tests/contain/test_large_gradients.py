"""The threshold for a large model is lowered, so that these are quick."""

import pytest
import torch
from harness import agree, assert_one_graph, tensors
from torch import nn
from torch.fx import symbolic_trace
from torch.multiprocessing.reductions import StorageWeakRef

import torchweld
from torchweld.verify import gradient_sums
from torchweld.verify.graph_check import check_graph


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gradient_sums, "LARGE_BYTES", 1)


def layer(x, weight):
    return ((x @ weight).tanh(),)


def verdict(change, dtype=torch.float32, size=257):
    def compiled(x, weight):
        weight = weight * 1
        weight.register_hook(lambda gradient: change(gradient.clone()))
        return layer(x, weight)

    x, weight = torch.randn(8, size, dtype=dtype), (torch.randn(size, size, dtype=dtype) / 16).requires_grad_()
    return check_graph(symbolic_trace(layer), compiled, (x, weight))


def at_one_place(change):
    def changed(gradient):
        gradient[-1, -1] = change(gradient[-1, -1])
        return gradient

    return changed


@pytest.mark.parametrize(
    "change",
    [
        lambda gradient: gradient * 1.002,
        lambda gradient: gradient.t(),
        lambda gradient: gradient.roll(1, 1),
        lambda gradient: gradient.triu(),
        at_one_place(lambda value: value + 0.02),
        at_one_place(lambda value: torch.nan),
    ],
    ids=["scaled", "transposed", "shifted", "half missing", "one value", "one NaN"],
)
def test_the_sums_show_a_wrong_gradient(change):
    assert "the gradient of weight" in verdict(change).failure


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_rounding_passes_and_the_report_says_how(dtype):
    passed = verdict(lambda gradient: gradient * (1 + torch.finfo(dtype).eps), dtype)
    assert passed.failure is None
    assert "gradients, the large ones as sums of 32 values" in passed.checked


def test_the_float64_reference_is_folded_alike():
    def cancelling(x, weight):
        return ((x + 1e4) @ weight - 1e4 * weight.sum(0),)

    inputs = torch.randn(8, 256), torch.randn(256, 256, requires_grad=True)
    assert check_graph(symbolic_trace(cancelling), lambda x, weight: (x @ weight,), inputs).failure is None


def test_a_gradient_is_freed_before_the_next_is_computed():
    weights = {number: torch.randn(256, 256, requires_grad=True) for number in range(3)}
    seen, alive = [], []

    def look(gradient):
        alive.append(sum(not storage.expired() for storage in seen))
        seen.append(StorageWeakRef(gradient.untyped_storage()))

    for weight in weights.values():
        weight.register_hook(look)
    with gradient_sums.folded(weights) as sums:
        torch.autograd.grad((torch.randn(256) @ weights[0] @ weights[1] @ weights[2]).sum(), list(weights.values()))
    assert alive == [0, 0, 0]
    assert [len(part) for part in sums.values()] == [256 * 256 // 32] * 3


@pytest.mark.parametrize(("gradients_wait", "backwards"), [(False, 2), (True, 1)])
def test_backward_is_not_checked_again_beside_waiting_gradients(gradients_wait, backwards):
    ran = []

    def backend(graph, inputs):
        def run(*given):
            outputs = graph(*given)
            outputs[0].register_hook(ran.append)
            return outputs

        return run

    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    compiled = torchweld.compile(model, backend=backend)
    for (x,) in tensors((4, 256)):
        compiled(x).sum().backward()
        if not gradients_wait:
            model.zero_grad()
    assert len(ran) == backwards
    assert "gradients, the large ones as sums" in " ".join(str(torchweld.report(compiled)).split())


def test_training_equals_eager():
    def make():
        return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))

    assert_one_graph(agree(make, tensors((4, 256), rounds=4), train=True, backend="aot_eager"))
