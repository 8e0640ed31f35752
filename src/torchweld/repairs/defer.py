"""defer: output is emitted after the graph, in order, with the values as they were."""

import io
import logging
import warnings
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined, Value
from torchweld.host.places import Frame
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Attempt, Repair, in_backward, where

_LEVELS = ("debug", "info", "warning", "warn", "error", "critical", "log")
_FUNCTIONS = {id(function) for function in (print, warnings.warn, *(getattr(logging, name, print) for name in _LEVELS))}
_STREAM_METHODS = ("write", "writelines", "flush")
_BAR_METHODS = ("update", "refresh", "set_description", "set_description_str", "set_postfix", "set_postfix_str")
_NAMES = {*_LEVELS, *_STREAM_METHODS, *_BAR_METHODS}
_CALLERS_SHOWN = 4
"""Loggers and warnings may name a frame this far up."""


class Defer(Repair):
    name = "defer"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._shown: set[int] = set()

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if id(function) in _FUNCTIONS and self._may(cursor):
            return self._defer(callee, None, function.__name__, True, cursor, args, kwargs)
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if name not in _NAMES and name.partition("_")[0] not in _LEVELS:
            return None
        target = cursor.peek(receiver)
        is_logger = isinstance(target, (logging.Logger, logging.LoggerAdapter)) and name.partition("_")[0] in _LEVELS
        is_stream = name in _STREAM_METHODS and _is_stream(target)
        is_bar = name in (*_BAR_METHODS, "write") and all(hasattr(type(target), method) for method in _BAR_METHODS)
        if (is_logger or is_stream or is_bar) and self._may(cursor):
            label = f"{type(target).__name__}.{name}"
            return cursor.callback(partial(self._defer, receiver, name, label, is_logger or name == "flush"))
        return None

    def _may(self, cursor: Cursor) -> bool:
        return self.attempt.may(self.name, where(cursor)[1]) and not in_backward(cursor)

    def _defer(
        self,
        target: Value,
        method: str | None,
        label: str,
        returns_none: bool,
        cursor: Cursor,
        args: list[Value],
        kwargs: dict[str, Value],
    ) -> Value:
        if not returns_none and not cursor.result_is_unused:
            raise Declined(f"the result of {label} is used")
        values = tuple(self._as_it_is_now(cursor, value) for value in args)
        keywords = {name: self._as_it_is_now(cursor, value) for name, value in kwargs.items()}
        cursor.emit_later(len(self.attempt.emitters), target, values, keywords)
        self.attempt.emitters.append(_emitter(cursor.frames()[-_CALLERS_SHOWN:], method))
        frame, site = where(cursor)
        entry = Entry.of(self.name, Cause.SIDE_EFFECT, site)
        self.attempt.record(entry, frame, f"{label} cannot run inside a graph", "emits it after the graph, in order")
        self.attempt.witness("output", entry, cursor, target=cursor.peek(target), method=method)
        return cursor.wrap(None)

    def _as_it_is_now(self, cursor: Cursor, value: Value) -> Value:
        kind, copy = cursor.kind(value), partial(self._as_it_is_now, cursor)
        if kind == "tensor":
            return cursor.method(value, "clone")
        if kind == "array":
            return cursor.method(cursor.method(cursor.as_tensor(value), "clone"), "numpy")
        if kind == "text":
            return cursor.map_text(value, copy)
        if kind == "dict":
            return cursor.wrap({key: copy(item) for key, item in cursor.items(value).items()})
        if kind in ("list", "tuple"):
            return cursor.call(value.python_type(), tuple(map(copy, cursor.items(value))))
        if kind == "object":
            self._shown.add(id(cursor.peek(value)))
        return value

    def finish(self, cursor: Cursor) -> None:
        if self._shown and cursor.changes(self._shown):
            self.attempt.memory.refused.add((self.name, None))
            raise Declined("an object is changed in the same call that prints it")


def _is_stream(target: Any) -> bool:
    if isinstance(target, io.IOBase):
        return True
    # Wrappers of files, such as a temporary file or a notebook's output.
    return not isinstance(target, type) and all(hasattr(target, name) for name in ("write", "flush", "fileno"))


def _relay(callee: Any, args: Any, kwargs: Any) -> Any: return callee(*args, **kwargs)  # fmt: skip


def _emitter(frames: tuple[Frame, ...], method: str | None) -> Callable[..., None]:
    """Calls through frames that look like the program's, so that records and warnings name its lines."""
    relays = [
        FunctionType(
            _relay.__code__.replace(co_filename=frame.file, co_firstlineno=frame.line, co_name=frame.code.co_name),
            frame.namespace,
        )
        for frame in reversed(frames)
    ]

    def emit(target: Any, args: Any, kwargs: Any) -> None:
        callee = getattr(target, method) if method else target
        for relay in relays:
            callee, args, kwargs = relay, (callee, args, kwargs), {}
        callee(*args, **kwargs)

    return emit
