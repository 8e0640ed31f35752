"""Which names an object has, and which objects are one, may change after a variant is trusted."""

import argparse
import copy
import functools
import types

import pytest
import torch
from harness import agree_over_time, compiled_answers
from torch import nn

import torchweld

X = torch.arange(1.0, 4.0)


class Plain:
    pass


class Slotted:
    __slots__ = ("extra", "known")


class WithMethod:
    def run(self):
        pass


class WithFallback:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return 0


def attempt(owner):
    try:
        return owner.extra
    except AttributeError:
        return 0


def attempt_by_name(owner):
    try:
        return getattr(owner, "extra")  # noqa: B009
    except AttributeError:
        return 0


def attempt_by_key(owner):
    try:
        return vars(owner)["extra"]
    except KeyError:
        return 0


QUESTIONS = {
    "in vars": lambda owner: "extra" in vars(owner),
    "in __dict__": lambda owner: "extra" in owner.__dict__,
    "get": lambda owner: owner.__dict__.get("extra", 0),
    "keys": lambda owner: "extra" in vars(owner).keys(),  # noqa: SIM118
    "len": lambda owner: len(vars(owner)) % 2,
    "attribute": attempt,
    "getattr": attempt_by_name,
    "item": attempt_by_key,
}
OWNERS = {
    "plain": Plain,
    "namespace": argparse.Namespace,
    "simple": types.SimpleNamespace,
    "module": nn.Tanh,
    "class": lambda: type("Options", (), {}),
}
NAMES = {f"{kind}, {how}": (make, ask) for kind, make in OWNERS.items() for how, ask in QUESTIONS.items()} | {
    "in a namespace": (argparse.Namespace, lambda owner: "extra" in owner),
    "unpacked": (Plain, lambda owner: dict(**vars(owner)).get("extra", 0)),
    "a copy": (Plain, lambda owner: getattr(copy.copy(owner), "extra", 0)),
    "a slot": (Slotted, attempt),
    "a fallback": (WithFallback, attempt),
    "a tensor": (lambda: torch.ones(1), attempt),
    "a partial": (lambda: functools.partial(len), lambda owner: hasattr(owner, "extra")),
    "dir of a class": (OWNERS["class"], lambda owner: "extra" in dir(owner)),
    "dir of a function": (lambda: lambda: 0, lambda owner: "extra" in dir(owner)),
}


def follows(ask, change):
    """``change(None)`` makes the state that ``ask`` is given, and ``change(state)`` alters it."""

    def make(compile):
        state = change(None)

        @compile
        def program(x):
            x = x.sin().cos().exp()
            answer = ask(state)
            return x.tanh().sin() * (2 if answer else 3)

        def step(number, late):
            if number == 4:
                change(state)
            return program(X)

        return step

    return agree_over_time(make, calls=8, late=4, backend="eager")


@pytest.mark.parametrize("comes", [True, False], ids=["comes", "goes"])
@pytest.mark.parametrize(("make", "ask"), NAMES.values(), ids=NAMES)
def test_an_attribute_that(make, ask, comes):
    def change(owner):
        if is_first := owner is None:
            owner = make()
            owner.known = 1
        if is_first != comes:
            owner.extra = 1
        elif not is_first:
            del owner.extra
        return owner

    follows(ask, change)


def test_a_buffer_that_comes():
    def change(owner):
        return nn.Tanh() if owner is None else owner.register_buffer("extra", X)

    follows(lambda owner: torch.is_tensor(attempt(owner)), change)


COMPARISONS = {
    "is": lambda state: state.chosen is state.second,
    "is not": lambda state: state.second is not state.chosen,
    "equals": lambda state: state.chosen == state.second,
    "in a list": lambda state: state.second in [state.chosen],
    "in a set": lambda state: state.second in {state.chosen},
    "get": lambda state: {state.chosen: 1}.get(state.second),
    "in a table": lambda state: state.table.get(state.chosen),
    "in a stored list": lambda state: state.chosen in state.listed,
    "count": lambda state: [state.chosen].count(state.second),
}
OBJECTS = {
    "plain": Plain,
    "module": nn.Tanh,
    "object": object,
    "function": lambda: lambda: 0,
    "partial": lambda: functools.partial(len),
    "method": lambda: WithMethod().run,
    "class": lambda: type("Kind", (), {}),
}
IDENTITIES = {f"{kind}, {how}": (make, ask) for kind, make in OBJECTS.items() for how, ask in COMPARISONS.items()} | {
    "list, is": (lambda: [1], COMPARISONS["is"]),
    "tensor, in a table": (lambda: torch.ones(1), COMPARISONS["in a table"]),
}


@pytest.mark.parametrize("joins", [True, False], ids=["join", "part"])
@pytest.mark.parametrize(("make", "ask"), IDENTITIES.values(), ids=IDENTITIES)
def test_two_objects_that(make, ask, joins):
    def change(state):
        if is_first := state is None:
            state = types.SimpleNamespace(first=make(), second=make())
            state.listed = [state.second]
            state.table = dict.fromkeys(state.listed if state.second.__hash__ else (), 1)
        state.chosen = state.first if is_first == joins else state.second
        return state

    follows(ask, change)


@pytest.mark.parametrize("kind", [nn.Sigmoid, type("Doubling", (nn.Module,), {"forward": lambda self, x: x * 2})])
def test_a_class_that_is_reached_through_a_closure(kind):
    def change(state):
        state = state or types.SimpleNamespace(kind=None)
        state.kind = kind if state.kind else Plain
        return state

    follows(lambda state: issubclass(state.kind, nn.Module), change)


def test_other_names_and_other_objects_cost_no_variant():
    state = types.SimpleNamespace(chosen=Plain(), second=Plain())
    compiled = torchweld.compile(
        lambda x: x * (("extra" in vars(state.chosen)) + (state.chosen is state.second) + 2), backend="eager"
    )
    for number in range(8):
        state.chosen = Plain()
        setattr(state.chosen, f"name{number}", 1)
        assert torch.equal(compiled(X), X * 2)
    assert compiled_answers(compiled) == 6


def test_a_tensor_that_becomes_a_buffer():
    def make(compile):
        compiled = compile(lambda x: x.sin() * (2 if isinstance(x, nn.Buffer) else 3))
        return lambda number, is_late: compiled(nn.Buffer(X) if is_late else X)

    agree_over_time(make)


SWAPS = {
    "method": (torch.Tensor.sin, torch.Tensor.cos, lambda held, x: held(x)),
    "operator": (torch.Tensor.__add__, torch.Tensor.__mul__, lambda held, x: held(x, x + 1)),
    "bound operator": ((3).__add__, (3).__mul__, lambda held, x: x * held(4)),
    "subclass": (nn.Parameter, torch.Tensor, lambda held, x: x * 2 if isinstance(x, held) else x * 3),
    "own subclass": (*(type(name, (torch.Tensor,), {}) for name in "AB"), lambda held, x: x * ord(held.__name__)),
}


@pytest.mark.parametrize(("first", "second", "use"), SWAPS.values(), ids=SWAPS)
def test_a_swapped(first, second, use):
    def make(compile):
        state = types.SimpleNamespace()
        compiled = compile(lambda x: use(state.held, x.exp()).sin())

        def step(number, is_late):
            state.held = second if is_late else first
            return compiled(X)

        return step

    agree_over_time(make, backend="eager")


def test_names_keep_their_order():
    owner = Plain()
    owner.first, owner.second = 1, 2

    def program(x):
        owner.second = 3
        return x.sin() * 2, list(dict(vars(owner)))

    compiled = torchweld.compile(program, backend="eager")
    assert [compiled(X)[1] for _ in range(4)] == [["first", "second"]] * 4 and compiled_answers(compiled)
