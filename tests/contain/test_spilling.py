"""A reference run keeps its activations on disk."""

import errno
import tempfile

import pytest
import torch
from torch.fx import symbolic_trace
from torch.multiprocessing.reductions import StorageWeakRef

from torchweld.verify import graph_run
from torchweld.verify.graph_check import GraphCheck
from torchweld.verify.spilling import activations_on_disk


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.t(), lambda y: y[1:, ::2], lambda y: y.expand(2, -1, -1)])
def test_an_activation_is_freed_and_comes_back_the_same(view, is_full, monkeypatch):
    def refuse(**options):
        raise OSError(errno.ENOSPC, "full")

    if is_full:
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    x = torch.randn(1024, 512, requires_grad=True)
    with activations_on_disk([x]):
        memory = StorageWeakRef((y := x * x).untyped_storage())
        loss = view(y).sin().sum()
        del y
        assert memory.expired() != is_full
        (got,) = torch.autograd.grad(loss, x)
    assert torch.equal(got, torch.autograd.grad(view(x * x).sin().sum(), x)[0])


@pytest.mark.parametrize("refuses_hooks", [False, True])
def test_the_wide_reference_has_its_gradients(refuses_hooks, monkeypatch):
    uses = []
    monkeypatch.setattr(graph_run, "activations_on_disk", lambda given: uses.append(1) or activations_on_disk(given))
    graph = symbolic_trace(lambda x: ((x * 3).sin(),))
    if refuses_hooks:
        with graph.graph.inserting_before(output := next(reversed(graph.graph.nodes))):
            output.args = ((graph.graph.call_function(through_a_transform, output.args[0]),),)
        graph.recompile()
    reference = GraphCheck(graph, [torch.randn(1024, 512, requires_grad=True)])._reference
    assert uses and reference["output 0"].dtype is torch.float64 and "the gradient of x" in reference


def through_a_transform(y):
    return y + torch.func.grad(torch.sum)(y.detach())
