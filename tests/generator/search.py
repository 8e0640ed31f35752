"""Drawing a seed's programs, and shrinking one of them.

Hypothesis mixes the constants of imported source into what it draws. A seed names the same programs for every version
of torchweld only in a process that has not imported it.
"""

import contextlib
import itertools
import time

import hypothesis
from hypothesis import HealthCheck, Phase

from generator.programs import programs

_BATCH = 250


class _Differs(Exception):
    pass


def _explore(seed, batch, visit):
    @hypothesis.seed(f"{seed}/{batch}")
    @hypothesis.settings(
        max_examples=_BATCH,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs())
    def explore(program):
        visit(program)

    explore()


def distinct_programs(seed):
    """Yields pairs of a batch's number and a program of it, without end."""
    names = set()
    for batch in itertools.count():
        drawn, mixes = [], set()
        _explore(seed, batch, drawn.append)
        for program in drawn:
            # Hypothesis follows a program with small mutations of it, which would find little more.
            mix = frozenset(line.statement.name for line in program.lines)
            if program.name not in names and mix not in mixes:
                names.add(program.name)
                mixes.add(mix)
                yield batch, program


def shrink(seed, batch, program, differs, seconds):
    """The simplest program that Hypothesis reaches from ``program`` in that time, for which ``differs`` holds."""
    known, deadline = {program: True}, time.monotonic() + seconds
    simplest = None

    def visit(candidate):
        nonlocal simplest
        # The batch is drawn again, and nothing runs until it comes to the program.
        if candidate not in known and simplest is not None and time.monotonic() < deadline:
            known[candidate] = differs(candidate)
        if known.get(candidate):
            simplest = candidate
            raise _Differs

    with contextlib.suppress(_Differs):
        _explore(seed, batch, visit)
    return simplest
