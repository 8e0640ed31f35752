"""Results have eager's strides, so that a later ``view`` works, whatever layout the backend prefers."""

import pytest
import torch
from harness import assert_one_graph, assert_same, compiled_answers, repairs_of
from torch import nn
from torch.fx import symbolic_trace

import torchweld
from torchweld.verify.graph_check import Aspect, check_graph
from torchweld.verify.strides import Strides


def prefers_its_own_layout(graph, inputs):
    """Like a compiler, it keeps only the layouts that the graph spells out."""
    output = graph.graph.find_nodes(op="output")[0]
    with graph.graph.inserting_before(output):
        for result in output.all_input_nodes:
            if result.target in (torch.sin, torch.narrow, torch.broadcast_to):
                output.replace_input_with(result, graph.graph.call_function(reversed_in_memory, (result,)))
    graph.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def reversed_in_memory(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


PROGRAMS = {
    "contiguous": lambda x: torch.sin(x * 2),
    "permuted": lambda x: torch.sin(x.transpose(0, 1) * 2),
    "gaps": lambda x: torch.narrow(x * 2, 2, 1, 2),
    "repeats": lambda x: torch.broadcast_to(x.sum(1, keepdim=True), x.shape),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_another_layout_is_mended_inside_the_graph(name, dynamic):
    compiled = torchweld.compile(PROGRAMS[name], backend=prefers_its_own_layout, dynamic=dynamic)
    for rows in (2, 2, 2, 5, 5, 5, 6, 6, 6):
        x = torch.randn(rows, 3, 4, requires_grad=True)
        got, want = compiled(x), PROGRAMS[name](x)
        assert_same([got, torch.autograd.grad(got.sum(), x)], [want, torch.autograd.grad(want.sum(), x)])
        assert got.stride() in (want.stride(), *[Strides.of(want).packed().strides] * dynamic)
    assert_one_graph(compiled)
    assert "contain" not in repairs_of(compiled)


def test_the_check_sees_strides_and_offsets():
    x = torch.zeros(3, 4)
    graph = symbolic_trace(lambda x: (x + 1, x[:, :2]))
    assert check_graph(graph, lambda x: (reversed_in_memory(x + 1), x[:, :2]), [x]).aspect is Aspect.STRIDES
    assert check_graph(graph, lambda x: (x + 1, x[:, 1:3]), [x]).aspect is Aspect.STRIDES
    assert check_graph(graph, graph.forward, [x]).failure is None


def unlike_eager(x, images):
    """Decompositions and meta kernels that lay their results out otherwise than eager's kernels."""
    turned = x.transpose(0, 2)
    return (
        nn.functional.softmax(turned, 1),
        nn.functional.layer_norm(turned, turned.shape[-1:]),
        turned.roll(1, 0),
        turned.flip(0),
        turned.tril(),
        turned.cumsum(0),
        turned.masked_fill(turned > 0, 1),
        nn.functional.pad(turned, (1, 1)),
        nn.functional.pad(turned, (1, 1), mode="reflect"),
        nn.functional.group_norm(images, 2),
        nn.functional.interpolate(images, scale_factor=2),
        nn.functional.pixel_shuffle(images, 2),
        nn.functional.conv2d(images.contiguous(), torch.ones(4, 4, 1, 1)),
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_real_backends(backend):
    compiled = torchweld.compile(unlike_eager, backend=backend)
    for _ in range(4):
        inputs = torch.randn(2, 3, 4), torch.randn(2, 3, 3, 4).permute(0, 3, 1, 2)
        got, want = compiled(*inputs), unlike_eager(*inputs)
        assert_same(got, want)
        assert [tensor.stride() for tensor in got] == [tensor.stride() for tensor in want]
    assert_one_graph(compiled)
    assert "contain" not in repairs_of(compiled)


def test_python_after_a_fence_can_view_a_regions_result():
    @torch.compiler.disable
    def flat(tensor):
        return (row for row in tensor.view(-1, 2))

    def program(x):
        hidden = torch.sin((x + 1) * 2)
        return next(flat(hidden)) + 1

    compiled = torchweld.compile(program, backend=prefers_its_own_layout)
    for _ in range(6):
        x = torch.randn(2, 3, 4)
        assert_same(compiled(x), program(x))
    assert compiled_answers(compiled)
