"""Every repair is held to the same laws, on a program that it answers and on one that it must decline.

The programs of each two repairs are also joined into one. A new repair needs only its entry in ``LAWS``.
"""

import ctypes
import inspect
import io
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import harness
import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, compile_without, native_copy, observe, repairs_of, tensors
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld.api import summarize
from torchweld.repairs import REPAIRS


def body(x):
    return (x * 2).sin() + x.cos()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4)

    def forward(self, x):
        return body(self.cell(x)[0])


class CountsUnderCheckpoint(nn.Module):
    """Eager counts twice a step, as the recomputation counts too."""

    def __init__(self):
        super().__init__()
        self.linear, self.count = nn.Linear(4, 4), 0

    def block(self, x):
        self.count += 1
        return body(self.linear(x))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False), self.count


def prints():
    def program(x):
        y = body(x)
        print("half way", y.shape)
        return body(y)

    return program


def uses_what_write_returns():
    stream = io.StringIO()
    return lambda x: body(x) * stream.write("four")


def inspects():
    return lambda x: body(x) * len(inspect.getsourcelines(body)[0])


def reads_a_clock():
    def program(x):
        start = time.monotonic()
        y = body(x)
        return body(y), time.monotonic() >= start

    return program


class Tagged(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Doubling(nn.Parameter):
    """Its behaviour is not a plain tensor's, and cannot be traced."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return doubled(result) if func is torch.matmul else result


@torch.compiler.disable
def doubled(x):
    return x * 2


def with_weight(kind):
    weight = torch.Tensor._make_subclass(kind, torch.randn(4, 4), False)
    return lambda x: body(torch.matmul(body(x), weight))


def seeds():
    def program(x):
        y = body(x)
        torch.manual_seed(3)
        return body(y) + torch.rand_like(y)

    return program


def seeds_after_a_draw():
    def program(x):
        y = body(x) + torch.rand_like(x)
        torch.manual_seed(3)
        return body(y) + torch.rand_like(y)

    return program


def halves_until_small():
    def program(x):
        x = x * 30
        while x.abs().max() > 1:
            x = x / 2
        return body(x)

    return program


def writes_after_the_loop():
    def program(x):
        y = kept = x * 0.01
        while y.abs().max() > 1:
            y = y / 2
        y.add_(1)
        return body(kept)

    return program


def branches():
    return lambda x: body(x) if x.abs().sum() > 0 else -x


class BranchesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 if gradient.sum() > 3 else gradient


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 2

    def forward(self, x):
        self.step += 1
        return body(x) + self.step


def advances_an_iterator():
    numbers = (n * n for n in itertools.count())

    def program(x):
        y = body(x)
        y = y + next(numbers) % 2
        return body(y)

    return program


def descends(hook=None):
    weight = nn.Parameter(torch.randn(4, 4))
    if hook is not None:
        weight.register_hook(hook)

    def program(x):
        with torch.enable_grad():
            body(x.detach() @ weight).mean().backward()
        return body(x) + weight.grad.sum(0)

    return program


@dataclass
class Law:
    answers: Callable
    declines: Callable
    train_declines: bool = False
    decline_options: dict = field(default_factory=dict)
    still_compiles: bool = True
    """Whether compiled code answers any of the few calls of the program that is declined."""
    also_off: tuple = ()
    """Other repairs that would answer the same program."""


LAWS = {
    "configure": Law(Recurrent, CountsUnderCheckpoint, train_declines=True),
    "defer": Law(prints, uses_what_write_returns),
    "hoist": Law(inspects, reads_a_clock, also_off=("seal",)),
    "unwrap": Law(lambda: with_weight(Tagged), lambda: with_weight(Doubling)),
    "reseed": Law(seeds, seeds_after_a_draw),
    "restructure": Law(halves_until_small, writes_after_the_loop, also_off=("assume", "seal")),
    "assume": Law(
        branches,
        lambda: lambda x: body(BranchesInBackward.apply(body(x))),
        train_declines=True,
        also_off=("seal", "restructure"),
    ),
    "generalize": Law(Steps, Steps, decline_options={"dynamic": False}, still_compiles=False),
    "seal": Law(lambda: lambda x: body(native_copy(body(x))), lambda: lambda x: body(x) + native_with_state(x)),
    "fence": Law(advances_an_iterator, lambda: body),
}
NEWER = {"backprop": Law(descends, lambda: descends(torch.neg))}
if torch.__version__ >= "2.13":
    LAWS = NEWER | LAWS


def native_with_state(x):
    out = torch.empty_like(x)
    copy_and_count(out, x)
    return out


def copy_and_count(out, x):
    harness.LIBC.memcpy(
        ctypes.c_void_p(out.data_ptr()), ctypes.c_void_p(x.data_ptr()), CALLS.append(1) or 4 * x.numel()
    )


CALLS = []
CALLS_OF = tensors((3, 4), rounds=6)
each_repair = pytest.mark.parametrize("name", LAWS)


def test_every_repair_has_its_laws():
    assert {repair.name for repair in REPAIRS} == {*LAWS, *NEWER}


@each_repair
def test_removes_its_cause_and_equals_eager(name):
    compiled = agree(LAWS[name].answers, CALLS_OF)
    summary = summarize(compiled)
    finding = next(finding for finding in summary.findings if finding.repair == name)
    assert (
        finding.file.startswith(os.path.dirname(harness.__file__))
        and finding.line
        and finding.message
        and finding.action
    )
    if name == "fence":
        assert summary.graphs_per_call == 2
    else:
        assert_one_graph(compiled)
        assert summary.variants <= 2 and finding.evidence


@each_repair
def test_changes_nothing_the_second_time(name, tmp_path):
    plan = tmp_path / "plan.toml"
    searched = summarize(agree(LAWS[name].answers, CALLS_OF, plan=plan))
    written = plan.read_bytes()
    replayed = summarize(agree(LAWS[name].answers, CALLS_OF, plan=plan))
    assert plan.read_bytes() == written and name.encode() in written
    assert replayed.graphs_per_call == searched.graphs_per_call
    # Each trace ends in a variant or in a region too small to compile: nothing is searched for.
    assert replayed.traces == replayed.variants + sum(region.state == "eager" for region in replayed.regions)


@pytest.mark.parametrize("name", [name for name in LAWS if name not in ("fence", "unwrap")])
def test_can_be_undone(name):
    """Once a program has been repaired, a fresh compile without the repair meets the cause again."""
    agree(LAWS[name].answers, CALLS_OF)
    off = (name, *LAWS[name].also_off)
    compiled = agree(
        LAWS[name].answers,
        CALLS_OF,
        compiler=lambda program: compile_without(program, *off),
        runs_compiled=name != "generalize",
    )
    assert name not in repairs_of(compiled)
    assert "fence" in repairs_of(compiled) or summarize(compiled).variants > 3


@each_repair
def test_declines_where_it_must(name):
    law = LAWS[name]
    calls = tensors((3, 4), (1, 2, 4), rounds=3, requires_grad=True) if law.train_declines else CALLS_OF
    compiled = agree(
        law.declines, calls, train=law.train_declines, runs_compiled=law.still_compiles, **law.decline_options
    )
    assert name not in repairs_of(compiled), str(torchweld.report(compiled))


class Joined(nn.Module):
    """The second program waits for the first one's result. Zeros reach both."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first(), second()

    def forward(self, x):
        result = self.first(x)
        return result, self.second(x * (result[0] if isinstance(result, tuple) else result))


def agree_joined(first, second, misses=0, train=False, **options):
    """Compares what is printed too. The last ``misses`` calls bring zeros, which turn a branch the other way."""

    def make(wrap):
        module = Joined(first, second)
        program = wrap(module)

        def step(number, is_late):
            x = torch.zeros(3, 4) if is_late else CALLS_OF[number][0].clone()
            seen = observe(program, module, (x.requires_grad_(train),), number, train)
            return tree_map_only(torch.Tensor, torch.Tensor.detach, seen)

        return step

    return agree_over_time(make, calls=len(CALLS_OF) + misses, late=len(CALLS_OF), **options)


each_pair = pytest.mark.parametrize(("first", "second"), list(itertools.combinations(LAWS, 2)))


def assert_both_act(compiled, *names):
    """A fence that a plan replays has no finding, so it is told by the split."""
    assert set(names) - {"fence"} <= repairs_of(compiled), str(torchweld.report(compiled))
    if "fence" in names:
        assert any(region.state == "split" for region in summarize(compiled).regions)
    else:
        assert_one_graph(compiled)


@each_pair
def test_a_pair_removes_both_causes_and_equals_eager(first, second):
    """The later repair's program runs first here, and last in the next test."""
    assert_both_act(agree_joined(LAWS[second].answers, LAWS[first].answers, misses=1), first, second)


@each_pair
def test_a_pair_changes_nothing_the_second_time(first, second, tmp_path):
    plan = tmp_path / "plan.toml"
    programs = LAWS[first].answers, LAWS[second].answers
    assert_both_act(agree_joined(*programs, plan=plan, backend="eager"), first, second)
    written = plan.read_bytes()
    assert_both_act(agree_joined(*programs, plan=plan, backend="eager"), first, second)
    assert plan.read_bytes() == written


NEIGHBOURS = set(itertools.pairwise([*LAWS, next(iter(LAWS))]))
"""Each repair acts once and declines once in these pairs. The other pairs run with the slow tests."""


@pytest.mark.parametrize(
    ("acts", "declines"),
    [
        pytest.param(*pair, marks=() if pair in NEIGHBOURS else pytest.mark.stacks)
        for pair in itertools.permutations(LAWS, 2)
    ],
)
def test_one_of_a_pair_declines(acts, declines):
    law = LAWS[declines]
    agree_joined(LAWS[acts].answers, law.declines, train=law.train_declines, backend="eager", **law.decline_options)
