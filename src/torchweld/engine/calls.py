"""One call of a region, and the ways in which it can be answered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchweld.engine.variant import MISSED, NoAnswer, Variant

SPLIT = "split"
"""In a route: the split function answered. Where a route ends without an answer, eager did."""


@dataclass
class Call:
    fn: Callable[..., Any]
    args: Any
    kwargs: Any
    route: list[Any] = field(default_factory=list)
    """Whatever has run for this call, for a checkpoint's recomputation to repeat."""
    missed: list[Variant] = field(default_factory=list)

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.fn, self.args, self.kwargs

    def eager(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def through(self, variant: Variant) -> Any:
        self.route.append(variant)
        result = variant.call(*self.parts)
        if type(result) is NoAnswer and result is not MISSED:
            self.route.pop()
        return result
