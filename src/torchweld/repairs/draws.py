"""Random numbers that Python draws, and the branches that they steer."""

import random
import sys
from collections.abc import Callable
from typing import Any

from torchweld.host.cursor import Cursor, Declined
from torchweld.host.values import Value
from torchweld.observe.snapshot import Snapshot, undo
from torchweld.observe.streams import random_streams_kept

_NOT_DRAWS = ("seed", "shuffle", "getstate", "setstate", "get_state", "set_state")
_REDRAWS = 48
_MOST_TOSSES = 2
"""Each doubles the number of variants."""


class ByChance(Declined):
    """Random draws pick among more paths than are worth compiling."""


def is_global_draw(function: Any) -> bool:
    """One of the functions of ``random`` or ``numpy.random``, which are methods of a hidden generator."""
    name = getattr(function, "__name__", None) if callable(function) else None
    if not isinstance(name, str) or name in _NOT_DRAWS or not hasattr(function, "__self__"):
        return False
    return any(vars(module).get(name) is function for module in (random, sys.modules.get("numpy.random", random)))


class Chance:
    """Knows what other values each drawn number could have had."""

    def __init__(self) -> None:
        self._redraws: dict[Any, Callable[[], Any]] = {}
        self._samples: dict[Any, list[Any]] = {}
        self._tosses: set[Any] = set()

    def add(self, cursor: Cursor, value: Value, redraw: Callable[[], Any], generators: list[Any]) -> None:
        def samples() -> list[Any]:
            own = Snapshot(generators)
            try:
                with random_streams_kept():
                    return [redraw() for _ in range(_REDRAWS)]
            finally:
                undo(own.changes())

        if cursor.kind(value) == "symbol":
            self._redraws[cursor.example(value).node.expr] = samples

    def relies_on(self, expression: Any) -> None:
        symbols = self._redraws.keys() & getattr(expression, "free_symbols", set())
        if not symbols or expression in self._tosses:
            return
        for symbol in symbols - self._samples.keys():
            self._samples[symbol] = self._redraws[symbol]()
        others = (expression.subs({s: self._samples[s][turn] for s in symbols}) for turn in range(_REDRAWS))
        outcomes = {outcome for outcome in others if not outcome.free_symbols}
        if len(outcomes) > 1:
            self._tosses.add(expression)
        if len(self._tosses) > _MOST_TOSSES or len(outcomes) > 2**_MOST_TOSSES:
            raise ByChance("random draws decide which way Python goes")
