"""Promise 5: a repaired program is timed against eager on the user's own calls, and gives way where it loses."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

STEADY_CALLS_FIRST = 64
_SAMPLES = 7
_MOST_CALLS = 200
_MARGIN = 1.1


def sizes_of(args: Any, kwargs: Any) -> tuple[Any, ...]:
    return tuple([value.shape for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)])


def now() -> float:
    """The time once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Race:
    """Lets eager and the compiled program take turns at the calls of one size. Either gives the same answer."""

    def __init__(self, sizes: tuple[Any, ...], clock: Callable[[], float] = now) -> None:
        self.sizes, self._clock = sizes, clock
        self._eager: list[float] = []
        self._compiled: list[float] = []
        self._calls = 0

    def run(self, sizes: tuple[Any, ...], eager: Callable[[], Any], compiled: Callable[[], Any]) -> Any:
        self._calls += 1
        # Backward runs after the call has returned, so forward alone would mislead.
        if sizes != self.sizes or torch.is_grad_enabled():
            return compiled()
        samples, answer = (self._eager, eager) if len(self._eager) < len(self._compiled) else (self._compiled, compiled)
        start = self._clock()
        result = answer()
        samples.append(self._clock() - start)
        return result

    @property
    def is_over(self) -> bool:
        return len(self._eager) >= _SAMPLES or self._calls >= _MOST_CALLS

    def slowdown(self) -> float | None:
        """How much longer than eager the compiled calls take, where the best and the median times both say so."""
        if len(self._eager) < _SAMPLES:
            return None
        least = min(summary(self._compiled) / summary(self._eager) for summary in (min, statistics.median))
        return least if least > _MARGIN else None
