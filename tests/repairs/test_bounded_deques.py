"""Dynamo forgets the maxlen of a deque that exists before the call."""

import collections

import pytest
import torch
from harness import compiled_answers

import torchweld


def append(window, value):
    window.append(value)


def append_left(window, value):
    window.appendleft(value)


def extend(window, value):
    window.extend([value])


def append_after_a_read(window, value):
    if len(window) < 3:
        window.append(value)


def add_in_place(window, value):
    window += [value]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch 2.5 drops changes to a deque; see docs/limits.md")
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("grow", [append, append_left, extend, append_after_a_read, add_in_place])
def test_a_full_window_drops_its_oldest_item(grow, start):
    def make():
        window = collections.deque([torch.ones(())] * start, maxlen=2)

        def program(x, level):
            y = (x.sin() * 2 + 1).cos()
            grow(window, level * 1)
            return ((y + window[0] + window[-1]).sin() * 2).cos()

        return program, window

    (eager, expected), (program, window) = make(), make()
    compiled = torchweld.compile(program, backend="aot_eager")
    for call in range(16):
        # Like items hide the fault from the checks of the first calls.
        x, level = torch.rand(3), torch.tensor(1.0 if call < 8 else call / 4)
        torch.testing.assert_close(compiled(x, level), eager(x, level))
        assert list(window) == list(expected)
    assert compiled_answers(compiled)
