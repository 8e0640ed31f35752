"""A graph that raises or misses inside a block leaves torch's switches as eager does."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchweld


def under_dual_level(work, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(work(forward_ad.make_dual(x, x.cos()))).tangent


def under_determinism(work, x):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return work(x)
    finally:
        torch.use_deterministic_algorithms(before)


def under_precision(work, x):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        return work(x)
    finally:
        torch.set_float32_matmul_precision(before)


def under(block):
    def run(work, x):
        with block():
            return work(x)

    return run


BLOCKS = {
    "vmap": lambda work, x: torch.vmap(work)(x.expand(2, 4)),
    "grad": lambda work, x: torch.func.grad(lambda y: work(y).sum())(x),
    "jvp": lambda work, x: torch.func.jvp(work, (x,), (x.cos(),))[1],
    "dual level": under_dual_level,
    "attention kernel": under(lambda: sdpa_kernel(SDPBackend.MATH)),
    "autocast": under(lambda: torch.autocast("cpu", cache_enabled=False)),
    "determinism": under_determinism,
    "matmul precision": under_precision,
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
}


def switches():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach), forward_ad.dual_level():
        made = torch.ones(1).sin()
    torch.autocast_increment_nesting()
    return {
        "tensor": repr(made),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "autocast blocks": torch.autocast_decrement_nesting(),
        "precision": torch.get_float32_matmul_precision(),
        "attention": torch.backends.cuda.flash_sdp_enabled(),
    }


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("stop", ["error", "miss"])
@pytest.mark.parametrize("bad_call", [1, 6])
@pytest.mark.parametrize("block", BLOCKS)
def test_the_switches_are_put_back(block, bad_call, stop, backend):
    def step(x, index):
        if stop == "miss" and index.max() >= 4:
            return x * 2
        return BLOCKS[block](lambda y: y.index_select(0, index).sin(), x)

    # Only then do these switches stay in the graph.
    fullgraph = block in ("determinism", "matmul precision")
    compiled, before = torchweld.compile(step, backend=backend, fullgraph=fullgraph), switches()
    for call in range(12):
        x, index = torch.randn(4), torch.tensor([0, 9 if call == bad_call else 2])
        raises = call == bad_call and stop == "error"
        with pytest.raises((IndexError, RuntimeError), match="out of") if raises else contextlib.nullcontext():
            got, want = compiled(x, index), step(x, index)
            torch.testing.assert_close(got, want)
            assert call != bad_call or not got.is_inference()
        assert switches() == before
    (program,) = torchweld.report(compiled).to_dict()["programs"]
    assert program["calls"] - program["eager_calls"] >= 3


def test_a_failed_assertion_in_inference_mode_leaves_the_thread_as_it_was():
    def step(x):
        with torch.inference_mode():
            doubled = x * 2
            assert doubled.max() < 5, "too big"
            return doubled + 1

    compiled, before = torchweld.compile(step, backend="eager"), switches()
    for call in range(8):
        with pytest.raises(AssertionError, match="too big") if call == 4 else contextlib.nullcontext():
            assert torch.equal(compiled(torch.full((3,), 9.0 if call == 4 else 1.0)), torch.full((3,), 3.0))
        assert switches() == before
    (program,) = torchweld.report(compiled).to_dict()["programs"]
    assert program["eager_calls"] < program["calls"]
