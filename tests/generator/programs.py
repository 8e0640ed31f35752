"""The strategy that draws a program, and the source that it stands for."""

import functools
import hashlib
import itertools
from dataclasses import dataclass
from string import Template
from textwrap import indent

from hypothesis import strategies as st

from generator import changes
from generator.statements import BLOCKS, KINDS
from generator.statements.statement import Statement

SCALARS = ("level", "(level * 1.005)", "(level + level * a.detach().mean().tanh() / 200)")
FORMS = ("function", "module", "helper")

_MODULE = Template("""\
import contextlib, logging, math, random, sys, types, warnings
import numpy as np
import torch
from torch import nn

class ProgramWarning(UserWarning):
    pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(4) / 2), nn.Parameter(torch.rand(4) + 0.5)
$method
net, log, cleanup, every_call = Net(), logging.getLogger('generated'), contextlib.ExitStack(), []
feed = types.SimpleNamespace(rows=3, level=None, layout=torch.clone, grad=$training, before_backward=lambda: None)
data = torch.Generator().manual_seed(1)
$setup
$function
entry, CALLS = $entry, $calls

def prepare(call):
    global handle
$change
    net.weight.grad = net.gain.grad = None
    for action in every_call:
        action()
    level = (0.55, 0.85, 0.65, 0.95)[call % 4] if feed.level is None else feed.level
    return feed.layout(torch.randn(feed.rows, 4, generator=data)), torch.tensor(level)

def finish(result):
    if result['out'].requires_grad:
        feed.before_backward()
$afterwards
        (result['out'].sum() + result['b'].sum()).backward()

def state():
    return {$state}
""")
# Three operators at each end, so that there is something to compile on both sides of a fence.
_OPENING = "a = (x * $net.weight).tanh()\nb = x * $net.gain"
_OUT = "(a * b).sin() + a"


@dataclass(frozen=True)
class Line:
    statement: Statement
    block: Statement | None = None
    read: str = "a"
    assigned: str = "a"
    scalar: str = SCALARS[0]

    @property
    def parts(self):
        return [self.statement, self.block] if self.block else [self.statement]

    @property
    def text(self):
        text = self.statement.body
        if self.block:
            text = "\n".join(
                indent(text, line.removesuffix("$body")) if line.endswith("$body") else line
                for line in self.block.body.splitlines()
            )
        return Template(text).safe_substitute(u=self.read, v=self.assigned, s=self.scalar)


@dataclass(frozen=True)
class Program:
    lines: tuple[Line, ...]
    change: changes.Change
    training: bool = False
    form: str = FORMS[0]
    calls: int = 30
    changed_at: int = 10
    is_undone: bool = False
    is_functionalized: bool = False

    @property
    def parts(self):
        return list(dict.fromkeys(part for line in self.lines for part in line.parts))

    @property
    def cheapest_backend(self):
        needed = self.is_functionalized or any(part.needs_functionalization for part in self.parts)
        return "aot_eager" if needed else "eager"

    @property
    def name(self):
        """The same for programs that differ only in their schedule, which do not count as distinct."""
        essence = self._body(), self.change.apply, self.training, self.form
        return hashlib.sha256(repr(essence).encode()).hexdigest()[:12]

    @property
    def source(self):
        method, function, entry = self._definitions()
        returned = [part for part in self.parts if part.afterwards]
        return _MODULE.substitute(
            method=method,
            function=function,
            entry=entry,
            training=self.training,
            calls=self.calls,
            setup="\n".join(part.setup for part in self.parts if part.setup),
            change=indent(self._change(), " " * 4),
            afterwards=indent("\n".join(map(_use_of_result, returned)), " " * 8),
            state=", ".join(f"{part.name!r}: ({part.state})" for part in self.parts if part.state),
        )

    def _body(self):
        results = "".join(f", {part.returns!r}: {part.returns}" for part in self.parts if part.returns)
        return "\n".join([_OPENING, *(line.text for line in self.lines), f"return {{'out': {_OUT}, 'b': b{results}}}"])

    def _definitions(self):
        body = indent(Template(self._body()).substitute(net="self" if self.form == "module" else "net"), " " * 4)
        if self.form == "module":
            return indent(f"\ndef forward(self, x, level):\n{body}\n", " " * 4), "", "net"
        function = f"\ndef step(x, level):\n{body}\n"
        if self.form == "helper":
            return "", f"{function}\ndef outer(x, level):\n    return step(x.flip(0), level)\n", "outer"
        return "", function, "step"

    def _change(self):
        text = f"if call == {self.changed_at}:\n    {self.change.apply}"
        if self.change.undo and (self.is_undone or self.change.is_brief):
            text += f"\nif call == {self.changed_at + 3}:\n    {self.change.undo}"
        return text


def _use_of_result(part):
    return f"if ({part.returns} := result.get({part.returns!r})) is not None:\n{indent(part.afterwards, ' ' * 4)}"


@functools.cache
def _one_in(number):
    return st.sampled_from([False] * (number - 1) + [True])


def _by_cost(statements):
    return st.sampled_from([statement for statement in statements for _ in range(1 if statement.is_costly else 2)])


_KINDS = st.sampled_from([_by_cost(statements) for statements in KINDS.values()])
_BLOCKS = _by_cost(BLOCKS)
_HOLES = st.sampled_from(list(itertools.product("ab", "ab", SCALARS)))
_LINE_COUNTS = st.sampled_from([1, 1, 1, 2, 2, 2, 2, 2, 2, 3])
_FORMS = st.sampled_from([*FORMS[:2] * 3, FORMS[2]])


@st.composite
def programs(draw):
    lines, training = {}, None
    for _ in range(draw(_LINE_COUNTS)):
        statement = draw(draw(_KINDS))
        # A result must be assigned on every path.
        block = draw(_BLOCKS) if draw(_one_in(4)) and not statement.returns else None
        training = statement.training if training is None else training
        if statement.training in (None, training):
            lines[statement] = Line(statement, block, *draw(_HOLES))
    if training is None:
        training = draw(_one_in(5))

    aimed = [change for line in lines.values() for part in line.parts for change in part.changes]
    general = [*changes.FOR_ANY_PROGRAM, *changes.FOR_TRAINING * training]
    choices = aimed if aimed and not draw(_one_in(8)) else general
    calls = draw(st.integers(101, 130) if draw(_one_in(10)) else st.integers(30, 40))
    return Program(
        tuple(lines.values()),
        choices[draw(st.integers(0, len(choices) - 1))],
        training,
        form=draw(_FORMS),
        calls=calls,
        # The calls that remain are enough to compile and check again.
        changed_at=draw(st.integers(10, calls - 15)),
        is_undone=draw(_one_in(3)),
        is_functionalized=draw(_one_in(4 if training else 16)),
    )
