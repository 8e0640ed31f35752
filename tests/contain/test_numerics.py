import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from torchweld.verify.numerics import tensor_difference

NAN, INF = float("nan"), float("inf")


class Tagged(torch.Tensor):
    pass


def ramp(dtype=torch.float32):
    return torch.linspace(-3, 3, 64).to(dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda values: values,
        lambda values: values.bfloat16(),
        lambda values: values.to(torch.float8_e4m3fn),
        lambda values: values > 0,
        lambda values: values.long(),
        lambda values: torch.complex(torch.ones(64), values).conj(),
        lambda values: values.view(8, 8).to_sparse(),
        lambda values: values.as_subclass(Tagged),
        lambda values: TwoTensor(torch.ones(64), values),
        lambda values: values.expand(3, 64),
    ],
)
def test_every_kind_of_tensor_is_compared(make):
    assert tensor_difference(make(ramp()), make(ramp())) is None
    assert "differs at" in tensor_difference(make(-ramp()), make(ramp()))


@pytest.mark.parametrize("tensor", [torch.empty(0, 3), torch.empty(4, device="meta"), torch.tensor([NAN, INF, -INF])])
def test_odd_tensors_equal_themselves(tensor):
    assert tensor_difference(tensor.clone(), tensor) is None


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (torch.ones(3), "has shape [3], eager has [2]"),
        (torch.ones(2).double(), "has dtype float64, eager has float32"),
        (torch.ones(2, device="meta"), "has device meta, eager has cpu"),
        (torch.tensor([1, NAN]), "NaNs or infinities at 1 of 2 places (nan where eager has 1)"),
        (torch.tensor([1, 1.5]), "differs at 1 of 2 places (1.5 where eager has 1)"),
    ],
)
def test_the_difference_is_put_in_words(got, words):
    assert words in tensor_difference(got, torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_one_rounding_error_passes_and_a_tenth_does_not(dtype):
    want = ramp(dtype)
    assert tensor_difference(want * (1 + torch.finfo(dtype).eps), want) is None
    assert tensor_difference(want * 1.1, want)


def test_a_mask_does_not_excuse_errors_beside_it():
    want = torch.cat([torch.full((200,), torch.finfo().min), ramp()])
    assert tensor_difference(torch.cat([want[:200], ramp() + 0.01]), want)


def test_small_values_are_held_to_their_own_scale():
    assert tensor_difference(ramp() * 2e-9, ramp() * 1e-9)


def test_the_reference_excuses_only_as_much_error_as_eager_has():
    exact, noise = ramp(torch.float64), torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    want = exact.float() + 0.01 * noise[0]
    assert tensor_difference(exact.float() + 0.01 * noise[1], want)
    assert tensor_difference(exact.float() + 0.01 * noise[1], want, reference=exact) is None
    assert tensor_difference(exact.float() + 0.2 * noise[2], want, reference=exact)


def test_overflow_in_eager_alone_is_rounding_but_a_new_nan_is_not():
    exact, want = torch.tensor([1.0, 6e4]).double(), torch.tensor([1.0, INF]).half()
    assert tensor_difference(exact.half(), want, reference=exact) is None
    assert tensor_difference(torch.tensor([NAN, 6e4]).half(), want, reference=exact)
    assert tensor_difference(torch.tensor([2.0, 6e4]).half(), want, reference=exact)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e25])
def test_float32_is_held_to_its_tolerance_at_every_size(size):
    want = torch.full((64,), size)

    def with_one(value):
        return torch.cat([want[1:], torch.tensor([value])])

    # The tolerance applies to the value plus the typical value, which are equal here.
    assert tensor_difference(with_one(size * (1 + 1.99e-4)), want) is None
    for wrong in (size * (1 + 2.01e-4), INF, NAN):
        assert tensor_difference(with_one(wrong), want) and tensor_difference(want, with_one(wrong))
