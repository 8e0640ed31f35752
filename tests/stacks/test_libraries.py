import pytest
import torch

pytestmark = pytest.mark.stacks


def assert_compiled(programs, share=0.9):
    assert programs
    for program in programs:
        assert program["graphs_per_call"] and program["compiled_share"] >= share, program
        assert program["eager_calls"] <= program["calls"] * 0.6, program


def within_bf16(got, want):
    torch.testing.assert_close(got, want, rtol=0.02, atol=2e-3)


def test_trainer(job):
    assert_compiled(job("trainer"))


def test_trainer_in_bf16(job):
    assert_compiled(job("trainer", "bf16", compare=within_bf16))


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate(job, ranks):
    assert_compiled(job("accelerated", ranks=ranks), share=0.8)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("compiled", ["module", "steps"])
def test_lightning(job, compiled, ranks):
    assert_compiled(job("lit", compiled, ranks=ranks), share=0.9 if compiled == "module" else 0.3)


def test_diffusers(job):
    assert_compiled(job("diffusion"))
