"""torch's process-wide switches, set by the call or by its caller, act as in eager."""

import contextlib

import pytest
import torch
from harness import agree_over_time, repairs_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import torchweld

cuda = torch.backends.cuda
# How to read and set each, its default and another value.
SWITCHES = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float32, torch.float64),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", "high"),
    "tf32": (lambda: cuda.matmul.allow_tf32, lambda on: setattr(cuda.matmul, "allow_tf32", on), False, True),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, False, True),
    "flash": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp, True, False),
}


@pytest.fixture(params=SWITCHES)
def switch(request):
    _, write, usual, _ = found = SWITCHES[request.param]
    yield found
    write(usual)


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_switch_that_the_call_sets_holds_for_what_follows(switch, goes_back):
    read, write, usual, other = switch

    def program(x):
        y = (x.sin() + torch.ones(3)).cos()
        write(other)
        z = (y.sin() + torch.ones(3)).cos()
        if goes_back:
            write(usual)
        return y, z, (x.cos() + torch.ones(3)).sin()

    def make(wrap):
        run = wrap(program)

        def step(number, late):
            write(other if late else usual)
            return run(torch.full((3,), float(number), dtype=torch.float32)), str(read())

        return step

    assert "fence" in repairs_of(agree_over_time(make))


def test_fullgraph_refuses_to_drop_a_default_dtype():
    def program(x):
        torch.set_default_dtype(torch.float32)
        return x.sin() + torch.ones(3)

    with pytest.raises(Exception, match="set_default_dtype sets a switch"):
        torchweld.compile(program, backend="aot_eager", fullgraph=True)(torch.ones(3))


def attend(x):
    return scaled_dot_product_attention(x, x.sin(), x) * 2


def attend_with_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x)


def kernels_run(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        result = call()
    return result, any("flash_attention" in event.name for event in recording.events())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_callers_choice_of_attention_kernel_is_obeyed(backend):
    x = torch.randn(1, 2, 4, 8)
    compiled = torchweld.compile(attend, backend=backend)
    for allowed in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(allowed):
            for _ in range(6):
                compiled(x)
            before = torchweld.report(compiled).to_dict()["programs"][0]["eager_calls"]
            result, used_flash = kernels_run(lambda: compiled(x))
            torch.testing.assert_close(result, attend(x))
        assert used_flash == (allowed is SDPBackend.FLASH_ATTENTION)
        assert torchweld.report(compiled).to_dict()["programs"][0]["eager_calls"] == before


@pytest.mark.parametrize("program", [attend_with_math, lambda x: attend(x) + cuda.math_sdp_enabled()])
def test_a_call_sees_and_leaves_the_callers_attention_kernels(program):
    def make(wrap):
        run = wrap(program)

        def step(number, late):
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if late else contextlib.nullcontext():
                return run(torch.full((1, 2, 4, 8), number / 16)), cuda.math_sdp_enabled()

        return step

    agree_over_time(make, backend="eager")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_leaves_no_block_open(reentrant):
    def program(x):
        return checkpoint(attend_with_math, x.cos(), use_reentrant=reentrant) * 2

    def make(wrap):
        run = wrap(program)

        def step(number, late):
            x = torch.full((1, 2, 4, 8), number / 16, requires_grad=True)
            # A gradient of gradients is replayed.
            run(x).sum().backward(create_graph=late and not reentrant)
            return x.grad.detach(), cuda.flash_sdp_enabled()

        return step

    agree_over_time(make)


@pytest.mark.parametrize("switch", ["determinism"], indirect=True)
@pytest.mark.parametrize("inside", [False, True])
def test_a_backward_may_be_deterministic_where_its_forward_was_not(switch, inside):
    def backward(loss, deterministic):
        torch.use_deterministic_algorithms(deterministic)
        loss.backward()
        torch.use_deterministic_algorithms(False)

    def program(x):
        loss = (x.sin() * x).cos().sum()
        if inside:
            backward(loss, True)
        return loss

    def make(wrap):
        run = wrap(program)

        def step(number, late):
            loss = run(x := torch.full((3,), number / 16, requires_grad=True))
            if not inside:
                backward(loss, late)
            return loss.detach(), x.grad

        return step

    agree_over_time(make)
