"""Numbers that are read from tensors, or that change between calls, behave as Python's do."""

import math

import pytest
import torch
from harness import assert_same, compiled_answers, repairs_of

import torchweld

NAN, INF = math.nan, math.inf
USUAL = (0.9, 0.95, 0.8, 0.85, 0.99)
UNUSUAL = (0.3, 0.1, 0.0, -0.0, -2.5, 2.5, NAN, INF, -INF, 1e30, 0.9)


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError, AssertionError, IndexError, RuntimeError, TypeError) as error:
        return type(error).__name__


def follows_eager(program, usual, unusual, backend="aot_eager", whole=True, **options):
    compiled = torchweld.compile(program, backend=backend, **options)
    for args in usual:
        assert_same(compiled(*args), program(*args))
    if whole:
        assert compiled_answers(compiled) and "fence" not in repairs_of(compiled), str(torchweld.report(compiled))
    for args in unusual:
        for _ in range(3):
            assert_same([outcome(compiled, *args)], [outcome(program, *args)])
    return compiled


def scalars(values, **options):
    return [(torch.ones(3), torch.tensor(value, **options)) for value in values]


def guarded_reciprocal(number):
    try:
        return 1 / number
    except ZeroDivisionError as error:
        return len(str(error))


def guarded_log(number):
    try:
        return math.log(number)
    except ValueError:
        return -1


def halvings(number):
    count = 0
    while 0.25 < number < 100:
        number, count = number / 2, count + 1
    return count


def asserted(number):
    assert number > 0.2
    return number


TESTS = {
    "below": lambda v: v < 0.3,
    "not above": lambda v: not v > 0.3,
    "between": lambda v: 0.3 <= v < 1,
    "whole part": lambda v: int(v * 10) < 3,
    "rounded": lambda v: round(v) == 1,
    "truth": lambda v: v,
    "default": lambda v: (v or 2.0) > 1,
    "itself": lambda v: v != v,
    "absorbed": lambda v: (v + 1e16) - 1e16 == v,
    "times zero": lambda v: v * 0 == 0,
    "among": lambda v: v in (0.0, 2.5),
    "least": lambda v: min(v, 0.5) < 0.5,
    "is nan": lambda v: math.isnan(v) or math.isinf(v),
}


@pytest.mark.parametrize("test", TESTS)
def test_a_branch_on_a_float_is_tested(test):
    def program(x, score):
        return x.sin() * 2 if TESTS[test](score.item()) else x.cos() - 1

    follows_eager(program, scalars(USUAL), scalars(UNUSUAL))


ON_FLOATS = {
    "reciprocal": guarded_reciprocal,
    "uncaught": lambda v: 2 / v,
    "floordiv": lambda v: (1 // v, v // 0.1, 7 % v, v % -0.4, divmod(v, 2)),
    "extremes": lambda v: (max(0.5, v), max(v, 0.5), min(0.5, v), min([v, 0.5, 2.0])),
    "mixed extremes": lambda v: max(1, v),
    "whole": lambda v: (int(v), round(v), math.floor(v), math.ceil(v)),
    "decimals": lambda v: round(v, 2),
    "root": math.sqrt,
    "log": guarded_log,
    "exp": lambda v: math.exp(v * 400),
    "sine": math.sin,
    "power": lambda v: v**0.5,
    "negative power": lambda v: v**-2,
    "exponent": lambda v: 10 ** (v * 200),
    "truths": lambda v: ((v > 0) + (v > 1), (v > 0) * 2.5, -(v > 0), int(v > 0), v > 0),
    "loop": halvings,
    "assertion": asserted,
}


@pytest.mark.parametrize("operation", ON_FLOATS)
def test_arithmetic_on_a_float_is_pythons(operation):
    if operation.startswith("exp") and torch.__version__ < "2.6":
        pytest.skip("this release returns a float through float32")

    def program(x, number):
        return x.sin() + 1, ON_FLOATS[operation](number.item())

    follows_eager(program, scalars(USUAL), scalars(UNUSUAL), whole=operation != "loop")


ON_INTEGERS = {
    "divisor": lambda n: (7 // n, 7 % n, 7 / n),
    "dividend": lambda n: (n // 2, n % 3, n // -2, n % -3, n / 2),
    "caught": guarded_reciprocal,
    "exponent": lambda n: 2**n,
    "negative power": lambda n: n**-1,
    "overflow": lambda n: (n * 6364136223846793 + 1) % 1000,
    "cube": lambda n: n * n * n > 0,
    "extremes": lambda n: (max(n, 2), max(n, 2.5)),
    "halved": lambda n: int(n * 0.5),
}


@pytest.mark.parametrize("operation", ON_INTEGERS)
def test_arithmetic_on_an_integer_is_pythons(operation):
    def program(x, number):
        # Of an argument itself Dynamo would read the integer before the graph.
        return x.sin() + 1, ON_INTEGERS[operation](int(number.sum()))

    follows_eager(program, scalars((3, 4, 5, 6, 7)), scalars((0, -1, -7, 70, 1000, 4)))


CHANGING = {
    "reciprocal": guarded_reciprocal,
    "root": math.sqrt,
    "floordiv": lambda v: 1 // v,
    "power": lambda v: v**-0.5,
    "exponent": lambda v: 1e-40 * 10.0 ** (v * 40 if type(v) is int else v * 200),
    "mixed extremes": lambda v: max(1, v),
}


@pytest.mark.parametrize(
    "values", [(USUAL, (0.0, -2.5, 2.5, 0.1)), ((1, 2, 3, 4, 5), (0, -1, 9))], ids=["float", "int"]
)
@pytest.mark.parametrize("operation", CHANGING)
def test_arithmetic_on_a_changing_number_is_pythons(operation, values):
    def program(x, number):
        return (x.long() + 1) * CHANGING[operation](number)

    calls = ([(torch.ones(3), value) for value in part] for part in values)
    follows_eager(program, *calls, whole=torch.__version__ >= "2.7")


def test_arithmetic_on_sizes_assumes_nothing():
    def program(x):
        return x[: int(len(x) // 2.0)] * len(x) ** -0.5 / math.sqrt(len(x)) + 1 / len(x)

    compiled = follows_eager(program, [(torch.ones(size),) for size in range(6, 14)], [], dynamic=True)
    assert not repairs_of(compiled) - {"generalize"}


def test_a_number_keeps_the_value_that_its_tensor_had():
    def program(x, total):
        total = total * 1
        number = total.item()
        total.zero_()
        return x * (1 / number) + total if number > 0.5 else x - 1

    follows_eager(program, scalars(USUAL), scalars(UNUSUAL))


def test_listed_numbers_are_compared_with_sizes_and_changing_floats():
    def program(x, limit):
        low, high = x[:2].tolist()
        return x.sin() if high / len(x) > limit and low < high else x.cos()

    calls = [(torch.arange(float(size)), limit) for size, limit in zip(range(3, 9), (*USUAL, 0.7), strict=True)]
    follows_eager(program, calls, [(torch.arange(4.0), 0.1), (torch.arange(20.0), 0.1), (-torch.arange(4.0), -1.0)])


def test_inductor_computes_in_double_precision():
    def program(x, score, count):
        v, n = score.item(), count.sum().item()
        y = x.double() * ((v + 1e-9) - v) * 1e9 + max(0.5, v) + n % 3 + 7 // n + v % 0.25
        return (y.sin() if v <= 0.3 else y.cos()), v / 3, int(v * 10)

    def calls(*pairs):
        return [(torch.ones(3), torch.tensor(v), torch.tensor(n)) for v, n in pairs]

    usual = calls((0.9, 2), (0.8, 3), (0.7, -4), (0.3, -7), (0.6, 5))
    follows_eager(program, usual, calls((0.9, 0), (NAN, 1), (0.29, 1)), backend="inductor")


def test_a_plateau_is_noticed():
    def rates(wrap):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)

        def step(x):
            loss = x.square().sum() + 1
            scheduler.step(loss)
            return loss

        step = wrap(step)
        losses = (9, 8, 7, 6, 5, 4, 3, 3, 3, 3, 2, 2, 2, 2)
        return [(step(torch.ones(2) * loss), optimizer.param_groups[0]["lr"])[1] for loss in losses], step

    got, compiled = rates(lambda step: torchweld.compile(step, backend="aot_eager"))
    assert got == rates(lambda step: step)[0] and compiled_answers(compiled)
