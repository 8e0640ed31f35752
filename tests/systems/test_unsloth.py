"""Unsloth: its RoPE Triton kernel in its autograd.Function, with the heads of Llama 3.2 1B."""

import importlib
import sys
from importlib.util import find_spec, module_from_spec
from unittest.mock import MagicMock

import pytest
import torch
from systems.contest import TORCH, contest, in_eager, train_step

import torchweld

pytestmark = pytest.mark.skipif(
    not (find_spec("unsloth") and find_spec("triton")), reason="needs unsloth and triton; `make systems` installs them"
)
QUERY_HEADS, KEY_HEADS, HEAD_WIDTH = 32, 8, 64
LENGTHS = [2, 2, 3, 4, 3, 5, 4]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    from systems.triton_on_cpu import interpreted

    # A compile worker would not have the stub of the driver.
    with interpreted(), torch._inductor.config.patch(compile_threads=1), pytest.MonkeyPatch.context() as patches:
        # Unsloth makes a folder in the working directory when it is imported.
        patches.chdir(tmp_path_factory.mktemp("unsloth"))
        if TORCH < (2, 6):
            # These packages ask for a GPU when they are imported. The kernel's own file does not.
            for package in ("unsloth", "unsloth.kernels"):
                sys.modules[package] = module_from_spec(find_spec(package))
            sys.modules["bitsandbytes"] = MagicMock(__version__="0.44.1")
        yield importlib.import_module("unsloth.kernels.rope_embedding").Fast_RoPE_Embedding


class Projections(torch.nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.rotate = rotate
        self.query = torch.nn.Linear(8, QUERY_HEADS * HEAD_WIDTH, bias=False)
        self.key = torch.nn.Linear(8, KEY_HEADS * HEAD_WIDTH, bias=False)
        angles = torch.outer(torch.arange(8.0), 0.8 ** torch.arange(HEAD_WIDTH / 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        heads = (projection(x).unflatten(-1, (-1, HEAD_WIDTH)) for projection in (self.query, self.key))
        return [self.rotate(each, self.cos, self.sin) for each in heads]


def plain_rotation(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[: x.shape[1], None] + torch.cat([-second, first], -1) * sin[: x.shape[1], None]


def training(rotate, lengths=LENGTHS, whole=True, **options):
    """``whole`` is False to compile the rotation alone, which then meets two numbers of heads."""

    def program(compile):
        model = (
            compile(Projections(rotate), **options)
            if whole
            else Projections(compile(lambda x, *tables: rotate(x.clone(), *tables), **options))
        )
        for length in lengths:
            query, key = model(torch.randn(1, length, 8))
            yield query.detach(), key.detach(), train_step(model, query.sin().sum() + key.sin().sum())

    return program


@pytest.fixture(scope="module")
def rotate(kernel):
    return lambda x, cos, sin: kernel.apply(x, cos, sin)


def test_the_interpreted_kernel_rotates(rotate):
    torch.testing.assert_close(in_eager(training(rotate, [3])), in_eager(training(plain_rotation, [3])))


def test_what_torch_compile_does(rotate):
    program = training(rotate, [2, 3])
    outcome = contest(torch.compile, program, in_eager(program), backend="inductor")
    if TORCH < (2, 6):
        # The number of heads has become a symbol.
        assert "BooleanAtom not allowed" in outcome.error
    else:
        outcome.assert_equals_eager()


def test_the_launch_stays_traced_in_one_graph(rotate):
    program = training(rotate, fullgraph=True)
    outcome = contest(torchweld.compile, program, in_eager(program), backend="inductor")
    outcome.assert_equals_eager()
    assert not {"seal", "contain"} & outcome.repairs.keys(), outcome.repairs
    assert (outcome.graphs_in_last_step, outcome.reports[0]["variants"]) == (1, 2)


def test_each_number_of_heads_gets_a_variant(rotate):
    program = training(rotate, [2] * 4, whole=False, fullgraph=True)
    outcome = contest(torchweld.compile, program, in_eager(program), backend="inductor")
    outcome.assert_equals_eager()
    assert not {"seal", "contain"} & outcome.repairs.keys(), outcome.repairs
    assert (outcome.graphs_in_last_step, outcome.reports[0]["variants"]) == (2, 2)


def ramps(compile):
    from systems.row_kernel import add_ramp

    function = compile(add_ramp, fullgraph=True, dynamic=True)
    for shape in [(2, 3), (4, 3), (2, 6), (4, 6), (5, 3), (5, 3)]:
        x = torch.randn(shape)
        yield function(x), x


@pytest.mark.usefixtures("kernel")
def test_a_size_that_reaches_a_constexpr_is_specialized():
    expected = in_eager(ramps)
    if TORCH < (2, 6):
        assert "NameError: name 's" in contest(torch.compile, ramps, expected, backend="inductor").error
    outcome = contest(torchweld.compile, ramps, expected, backend="inductor")
    outcome.assert_equals_eager()
    assert not {"seal", "contain"} & outcome.repairs.keys(), outcome.repairs
    assert (outcome.graphs_in_last_step, outcome.reports[0]["variants"]) == (1, 2)
