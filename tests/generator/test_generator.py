"""The generator's own soundness: its programs are valid, and its comparison sees what it claims to."""

import itertools
import os
import random
import sys

import numpy as np
import pytest
import torch

from generator.changes import FOR_ANY_PROGRAM, FOR_TRAINING, LOW
from generator.programs import Line, Program
from generator.running import compare, observe_eager
from generator.search import distinct_programs, shrink
from generator.statements import BLOCKS, KINDS

STATEMENTS = {statement.name: statement for statements in KINDS.values() for statement in statements}
# What a slip in a statement's text would raise.
SLIPS = ("NameError", "UnboundLocalError", "AttributeError", "KeyError", "RuntimeError")


def short_program(statement, change, training=False, block=None):
    return Program((Line(statement, block),), change, training, calls=6, changed_at=1, is_undone=True)


def assert_valid(program):
    raised = [seen["exception"] for seen in observe_eager(program.name, program.source)]
    assert raised[0] is None and raised[-1] is None, program.source
    assert not any(error.startswith(SLIPS) for error in filter(None, raised)), program.source


@pytest.mark.parametrize("kind", KINDS)
def test_each_statement_runs_in_eager_with_each_of_its_changes(kind):
    for statement in KINDS[kind]:
        modes = (False, True) if statement.training is None else (statement.training,)
        for change, training in itertools.product(statement.changes or [LOW], modes):
            assert_valid(short_program(statement, change, training))


def test_each_block_and_each_general_change_runs_in_eager():
    for block, change in itertools.product(BLOCKS, FOR_ANY_PROGRAM + FOR_TRAINING):
        assert_valid(short_program(STATEMENTS["print"], change, training=True, block=block))


def spin(program, result):
    while True:
        pass


FAULTS = {
    "result.out.values": lambda program, result: result["out"].data.mul_(1.001),
    "result.b.strides": lambda program, result: result.update(b=result["b"].t().contiguous().t()),
    "exception": lambda program, result: 1 / 0,
    "output": lambda program, result: print(),
    "output is Printed(text='INFO": lambda program, result: program.log.info("again"),
    "output is Printed(text='warning": lambda program, result: program.warnings.warn("again", program.ProgramWarning),
    "model.gain.values": lambda program, result: program.net.gain.data.add_(0.001),
    "model.gain.grad": lambda program, result: setattr(program.net.gain, "grad", torch.ones(4)),
    "model.gain.requires_grad": lambda program, result: program.net.gain.requires_grad_(False),
    "state.dict counter": lambda program, result: program.tally.update(calls=0),
    "random stream.torch": lambda program, result: torch.rand(1),
    "random stream.NumPy": lambda program, result: np.random.rand(),
    "random stream.Python": lambda program, result: random.random(),
    "no answer": spin,
}


def faulty_from_the_fifth_call(fault):
    def compiler(entry, backend):
        calls = itertools.count()

        def compiled(*args):
            assert os.environ["TORCHWELD_STRICT"] == "1"
            result = entry(*args)
            if next(calls) >= 4:
                fault(sys.modules[entry.__module__], result)
            return result

        return compiled

    return compiler


@pytest.mark.parametrize("place", FAULTS)
def test_a_late_fault_is_seen(place):
    program = short_program(STATEMENTS["dict counter"], LOW, training=True)
    verdict = compare(program.name, program.source, None, faulty_from_the_fifth_call(FAULTS[place]), 1)
    assert verdict.difference.startswith(f"call 4: {place}")


def test_eager_equals_itself():
    for _, program in itertools.islice(distinct_programs(seed=1), 30):
        assert compare(program.name, program.source, None, lambda entry, backend: entry).difference is None


def test_a_failure_shrinks_to_its_statement():
    batch, program = next((batch, program) for batch, program in distinct_programs(seed=0) if len(program.lines) == 3)
    culprit = program.lines[1].statement
    simplest = shrink(0, batch, program, lambda candidate: culprit in candidate.parts, seconds=60)
    assert (simplest.parts, simplest.calls, simplest.form) == ([culprit], 30, "function")
