"""A number from the Python between fences that decides how many layers run, as in quantizer dropout."""

from typing import Any

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import branches

_MOST_COMPARISONS = 2


class Depths:
    """Each depth would be a variant of the whole loop. With its test fenced, one region serves every turn."""

    def __init__(self) -> None:
        self._comparisons: dict[Any, set[Any]] = {}

    def relies_on(self, cursor: Cursor, expression: Any) -> None:
        symbols = getattr(expression, "free_symbols", ())
        if (
            len(symbols) != 1
            or not expression.is_Relational
            or not branches.is_steered_by_an_argument(cursor, *symbols)
        ):
            return
        seen = self._comparisons.setdefault((cursor.frames(with_variables=False), *symbols), set())
        seen.add(expression)
        if len(seen) > _MOST_COMPARISONS:
            raise Declined("a changing number decides how many turns a loop takes", Cause.DATA_DEPENDENT_BRANCH)
