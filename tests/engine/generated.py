"""Small random programs that mix control flow, mutation, aliasing, randomness, effects and native calls.

``python tests/engine/generated.py FIRST COUNT`` runs many of them; see ``--help``.
"""

import argparse
import contextlib
import io
import linecache
import random
import sys
import types
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from harness import assert_same, seed

from torchweld.engine.api import weld
from torchweld.engine.settings import Settings
from torchweld.host.backends import Backend

HEADER = """\
import itertools, random, threading
import numpy as np
import scipy.special
import torch
from harness import native_copy

LOCK, NUMBERS, STATE = threading.Lock(), itertools.count(), {"calls": 0, "last": None}
TABLE = [3, 1, 4, 1, 5]

@torch.compiler.disable
def plain(x):
    return x + 0.5

class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.step = 0

    def forward(self, x, y):
        a, b, c = x * 1, y + 1, x - y
"""
SIMPLE = [
    "{v} = ({u} * {w}).tanh()",
    "{v} = {u}.sin() + {w}",
    "{v} = self.linear({u})",
    "{v} = {u} + 0.1 * self.norm({w} + x.cumsum(0)).tanh()",
    "{v} = {u}.flip(0)",
    "{v} = {u}",
    "{v} = {u}.view(-1, 4) if {u}.is_contiguous() else {u}",
    "{v}.mul_(0.5)",
    "{v}[0] = {u}[-1] * 2",
    "x.add_(0.25)",
    "self.total += {u}.mean(0)",
    "{v} = {u} + self.total.tanh()",
    "self.step += 1",
    "{v} = {u} + TABLE[self.step % 5]",
    "STATE['calls'] += 1",
    "STATE['last'] = {u} * 2",
    "with LOCK: STATE['calls'] += 2",
    "{v} = {u} + torch.rand_like({u})",
    "{v} = torch.nn.functional.dropout({u}, 0.5)",
    "{v} = {u} + random.random()",
    "{v} = {u} + float(np.random.rand())",
    "{v} = {u} + next(NUMBERS) % 2",
    "print('step', self.step, {u}.shape[0])",
    "print(({u} > 0.123).sum())",
    "{v} = native_copy({u})",
    "{v} = torch.from_numpy(scipy.special.erf({u}.numpy()))",
    "{v} = plain({u})",
    "{v} = {u} + {w}[{w} > 0.123].sum().tanh()",
    "{v} = {u} * int(({w}[0] > 0.123).sum())",
    "if {u}.abs().max() > 6.123: raise ValueError('too large')",
    "if {u}[0, 0] > 1.234: return {w}, {u}",
]
UNDEFINED = "backward raises"
"""Eager refuses to differentiate through a saved tensor that was overwritten. A compiled graph need not."""
COMPOUND = ["if {u}.sum() > 0.123:", "if self.step % 2:", "for _ in range(2):", "if torch.rand([]) < 0.5:", "try:"]


def statements(chance, count, depth):
    lines = []
    for _ in range(count):
        names = {hole: chance.choice("abc") for hole in "uvw"}
        if depth < 2 and chance.random() < 0.25:
            head = chance.choice(COMPOUND).format(**names)
            lines += [head, *(f"    {line}" for line in statements(chance, chance.randint(1, 3), depth + 1))]
            if head == "try:" or (head.startswith("if") and chance.random() < 0.4):
                lines += ["except ValueError:" if head == "try:" else "else:"]
                lines += [f"    {line}" for line in statements(chance, 1, 2)]
        elif chance.random() < 0.04:
            lines += ["while {v}.abs().max() > 1.123:".format(**names), "    {v} = {v} * 0.6".format(**names)]
        else:
            lines.append(chance.choice(SIMPLE).format(**names))
    return lines


def source(number):
    chance = random.Random(number)
    lines = [*statements(chance, chance.randint(3, 7), 0), "return a + c, b"]
    return HEADER + "".join(f"        {line}\n" for line in lines)


def load(name, text):
    module = sys.modules[name] = types.ModuleType(name)
    linecache.cache[f"{name}.py"] = len(text), None, text.splitlines(keepends=True), f"{name}.py"
    exec(compile(text, f"{name}.py", "exec"), vars(module))
    seed(0)
    return module, module.Program()


def gradients_of(result, module, program):
    """What a call stores is detached, as a training loop would, so that the next backward stops there."""
    program.zero_grad()
    try:
        sum(t.square().sum() for t in result if isinstance(t, torch.Tensor) and t.requires_grad).backward()
        gradients = [parameter.grad for parameter in program.parameters()]
    except AttributeError:
        gradients = "nothing to differentiate"
    except RuntimeError:
        gradients = UNDEFINED
    program.total = program.total.detach()
    return gradients


def everything_of_a_call(function, module, program, number, train=False):
    seed(number)
    rows = (3, 3, 3, 5, 3, 6, 5, 3, 6, 3)[number % 10]
    x, y = torch.randn(rows, 4), torch.randn(rows, 4)
    with contextlib.redirect_stdout(io.StringIO()) as printed, torch.set_grad_enabled(train):
        try:
            result = function(x, y)
        except (ValueError, RuntimeError) as error:
            result = type(error).__name__, str(error)
    memory = [t.untyped_storage().data_ptr() for t in (x, y, *result) if isinstance(t, torch.Tensor)]
    state = module.STATE, program.step, repr(module.NUMBERS), list(program.buffers())
    streams = torch.rand(1), module.np.random.rand(), random.random()
    aliases = [memory.index(address) for address in memory]
    gradients = gradients_of(result, module, program) if train else None
    return result, x, y, aliases, printed.getvalue(), state, streams, gradients


def compare(number, backend="aot_eager", calls=10, train=False, without=()):
    """Raises where torchweld and eager part. Returns the compiled program."""
    text = source(number)
    reference, candidate = load(f"eager_{number}", text), load(f"welded_{number}", text)
    compiled = weld(candidate[1], Settings(Backend(backend), without=frozenset(without)))
    try:
        for call in range(calls):
            got = everything_of_a_call(compiled, *candidate, 10 * number + call, train)
            want = everything_of_a_call(reference[1], *reference, 10 * number + call, train)
            assert_same(*((got[:-1], want[:-1]) if want[-1] is UNDEFINED else (got, want)))
    except Exception as error:
        raise AssertionError(f"program {number}, call {call}: {error!r:.300}\n{text.removeprefix(HEADER)}") from error
    finally:
        del sys.modules[f"eager_{number}"], sys.modules[f"welded_{number}"]
    return compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--calls", type=int, default=10, help="with 30, assumptions are given up and restructured")
    parser.add_argument("--train", action="store_true", help="compare gradients too")
    parser.add_argument("--without", action="append", default=[], metavar="REPAIR", help="leave its work to the others")
    options, failures = vars(parser.parse_args()), 0
    first, count = options.pop("first"), options.pop("count")
    for number in range(first, first + count):
        try:
            compare(number, **options)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{count} programs, {failures} differ from eager")
    sys.exit(bool(failures))
