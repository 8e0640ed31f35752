"""What the translations share."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.values import Value
from torchweld.plan.entry import Entry
from torchweld.repairs.contract import Attempt, Obstacle, where


class Translation(Listener):
    """One with ``errors`` waits until a trace has met one, so that where it declines, that line is fenced."""

    name: ClassVar[str]
    cause: ClassVar[Cause] = Cause.UNSUPPORTED_OP
    errors: ClassVar[str | None] = None
    """A pattern for the errors that it may cure."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.is_on = self.errors is None or self.entry() in attempt.request.entries

    @property
    def learnt(self) -> dict[Any, Any]:
        """Notes that last from one trace of the region to the next."""
        return self.attempt.request.memory.learnt.setdefault(f"restructure: {self.name}", {})

    @classmethod
    def entry(cls) -> Entry:
        return Entry.of("restructure", cls.cause, translation=cls.name)

    @classmethod
    def may_answer(cls, obstacle: Obstacle) -> bool:
        return cls.errors is not None and bool(re.search(cls.errors, obstacle.detail))

    def record(self, cursor: Cursor, message: str, action: str) -> None:
        self.attempt.record(self.entry(), where(cursor)[0], message, action)

    def decline(self, why: str) -> Declined:
        return self.attempt.decline(self.entry(), why)

    def form(self, cursor: Cursor, function: Callable[..., object], *args: object, **kwargs: Value) -> Value:
        """Trace one of the dense forms."""
        try:
            return cursor.call(function, *args, **kwargs)
        except Declined as reason:
            raise self.decline(str(reason)) from None

    def prepare(self, graph: GraphModule) -> None:
        """Look at the finished graph."""


def by_name(names: tuple[str, ...], args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value] | None:
    """A call's arguments. None unless they fit these parameters."""
    given = dict(zip(names, args, strict=False))
    fits = len(args) <= len(names) and kwargs.keys() <= set(names) - given.keys()
    return {**given, **kwargs} if fits else None
