"""defer: output is emitted after the graph, in order, with the values as they were."""

import ast
import collections
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined
from torchweld.host.places import Frame
from torchweld.host.values import DEFERRED, HOISTED, Value
from torchweld.observe.snapshot import Snapshot
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Attempt, Obstacle, Repair, in_backward, where
from torchweld.repairs.stages import Lookup, Stage, StagedCall
from torchweld.repairs.twins import entry_for, pieces_round
from torchweld.source.pieces import EXPRESSION

_LEVELS = ("debug", "info", "warning", "warn", "error", "critical", "log")
_FUNCTIONS = {id(function) for function in (print, warnings.warn, *(getattr(logging, name, print) for name in _LEVELS))}
_STREAM_METHODS = ("write", "writelines", "flush")
_BAR_METHODS = ("update", "refresh", "set_description", "set_description_str", "set_postfix", "set_postfix_str")
_NAMES = {*_LEVELS, *_STREAM_METHODS, *_BAR_METHODS}
_LOGGERS = (logging.Logger, logging.LoggerAdapter)
_READING = {
    *("str", "repr", "format", "join", "int", "float", "bool", "round", "len", "list", "tuple", "dict", "type"),
    *("item", "tolist", "numpy", "detach", "cpu", "size", "numel", "dim", "flatten", "unique", "argmax", "argmin"),
    *("min", "max", "sum", "abs", "mean", "std", "var", "median", "norm", "any", "all", "isnan", "isinf", "isfinite"),
}
_CALLERS_SHOWN = 4
"""Loggers and warnings may name a frame this far up."""


@dataclass(frozen=True)
class Emitter:
    """A deferred effect. Both functions take the call's scope, then the target, arguments and keywords."""

    emit: Callable[..., None]
    reaches: Callable[..., Any]
    """What the effect changes."""
    can_be_undone: bool = False
    """Only then does a trial emit it."""


class Emission(Stage):
    """Emits what the graph has listed, in order."""

    def __init__(self) -> None:
        self.emitters: list[Emitter] = []

    def commit(self, call: StagedCall) -> None:
        for index, *effect in call.scope[DEFERRED]:
            self.emitters[index].emit(call.scope, *effect)

    def rehearse(self, call: StagedCall) -> None:
        for emitter, effect in self._listed(call, can_be_undone=True):
            emitter.emit(call.scope, *effect)

    def writes(self, call: StagedCall) -> Iterable[Any]:
        return [emitter.reaches(call.scope, *effect) for emitter, effect in self._listed(call, can_be_undone=True)]

    def emits_to(self, call: StagedCall) -> Iterable[Any]:
        return [emitter.reaches(call.scope, *effect) for emitter, effect in self._listed(call, can_be_undone=False)]

    def _listed(self, call: StagedCall, can_be_undone: bool) -> list[tuple[Emitter, list[Any]]]:
        listed = [(self.emitters[index], effect) for index, *effect in call.scope[DEFERRED]]
        return [(emitter, effect) for emitter, effect in listed if emitter.can_be_undone == can_be_undone]


class Defer(Repair):
    name = "defer"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._emission = Emission()
        self._shown: set[int] = set()
        self._globals: set[str] = set()
        self._histories: dict[tuple[Entry, int], Any] = {}

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if id(function) in _FUNCTIONS and self._may(cursor):
            return self._defer(callee, None, function.__name__, True, cursor, args, kwargs)
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if name == "append":
            return self._appending(cursor, receiver)
        if not _may_emit(name) or not _emits(target := cursor.peek(receiver), name) or not self._may(cursor):
            return None
        returns_none = isinstance(target, _LOGGERS) or name == "flush"
        return cursor.callback(partial(self._defer, receiver, name, f"{type(target).__name__}.{name}", returns_none))

    def _appending(self, cursor: Cursor, receiver: Value) -> Value | None:
        """Dynamo guards on the length of a list that it appends to, so a history would compile anew on every call."""
        history = cursor.peek(receiver)
        if type(history) not in (list, collections.deque) or not history or not cursor.is_unread(history):
            return None
        if cursor.in_subgraph or not self._may(cursor):
            return None
        find, kind, position = cursor.recipe(receiver), type(history), len(cursor.scope[HOISTED])
        self.attempt.stages.append(Lookup(lambda scope: _exactly(kind, find(scope))))
        cursor.scope[HOISTED].append(history)
        emitter = Emitter(
            lambda scope, _, values, __: scope[HOISTED][position].append(*values),
            lambda scope, *_: scope[HOISTED][position],
            can_be_undone=True,
        )

        def append(cursor: Cursor, args: list[Value], kwargs: dict[str, Value]) -> Value:
            frame, site = where(cursor)
            entry = Entry.of(self.name, Cause.RECOMPILE_PYTHON_VALUE, site, append=True)
            self._histories[entry, id(history)] = history
            self.attempt.record(entry, frame, "a list grows on every call", "appends to it after the graph")
            return self._emit_later(cursor, emitter, None, tuple(args), {})

        return cursor.callback(append)

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        """Where it is the message that does not trace, that is put together after the graph too."""
        for definition, _, candidate in pieces_round(obstacle, depth=1):
            call = candidate.nodes[0]
            if candidate.cut.form == EXPRESSION and isinstance(call, ast.Call) and _only_reports(call):
                yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        used = piece.__code__.co_names
        named = [piece.__globals__.get(name, piece.__builtins__.get(name)) for name in used]  # type: ignore[attr-defined]
        named += [vars(found).get(name) for found in named if isinstance(found, ModuleType) for name in used]
        known = [*named, *map(cursor.peek, inputs)]
        if not any(id(found) in _FUNCTIONS or any(_emits(found, name) for name in used) for found in known):
            raise Declined("it is not a print, a log or a write")
        if not self._may(cursor) or not cursor.result_is_unused or any(isinstance(n, torch.Tensor) for n in named):
            raise Declined("it cannot wait until the graph has ended")
        self._shown.update(Snapshot(named).ids())
        self._globals.update(used)
        values = tuple(self._as_it_is_now(cursor, value) for value in inputs)
        emit = _through(cursor.frames()[-_CALLERS_SHOWN:-1])
        emitter = Emitter(lambda _, __, given, ___: emit(piece, given, {}), lambda _, __, given, ___: (named, given))
        frame, message = self.explain(cursor, entry, "a message is put together from tensors")
        self.attempt.record(entry, frame, message, "puts the message together and emits it after the graph, in order")
        return self._emit_later(cursor, emitter, None, values, {})

    def _emit_later(self, cursor: Cursor, emitter: Emitter, *effect: Any) -> Value:
        if not self._emission.emitters:
            self.attempt.stages.append(self._emission)
        cursor.emit_later(len(self._emission.emitters), *effect)
        self._emission.emitters.append(emitter)
        return cursor.wrap(None)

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
        emit = _through(cursor.frames()[-_CALLERS_SHOWN:])
        emitter = Emitter(
            lambda _, found, given, named: emit(getattr(found, method) if method else found, given, named),
            lambda _, found, __, named: (found, named.get("file")),
        )
        frame, site = where(cursor)
        entry = Entry.of(self.name, Cause.SIDE_EFFECT, site)
        self.attempt.record(entry, frame, f"{label} cannot run inside a graph", "emits it after the graph, in order")
        self.attempt.witness("output", entry, cursor, target=cursor.peek(target), method=method)
        return self._emit_later(cursor, emitter, target, values, keywords)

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
        if (self._shown and cursor.changes(self._shown)) or (self._globals and cursor.rebinds(self._globals)):
            self.attempt.memory.refused.add((self.name, None))
            raise Declined("an object is changed in the same call that prints it")
        for (entry, key), history in self._histories.items():
            if not cursor.is_unread(history) or key in self.attempt.read_outside:
                raise self.attempt.refuse(entry, "the call also reads the list that it appends to")


def _exactly(kind: type, found: Any) -> Any:
    if type(found) is not kind:
        raise TypeError(f"expected a {kind.__name__}")
    return found


def _may_emit(method: str) -> bool:
    return method in _NAMES or method.partition("_")[0] in _LEVELS


def _emits(target: Any, method: str) -> bool:
    if isinstance(target, _LOGGERS):
        return method.partition("_")[0] in _LEVELS
    is_bar = method in (*_BAR_METHODS, "write") and all(hasattr(type(target), name) for name in _BAR_METHODS)
    return is_bar or (method in _STREAM_METHODS and _is_stream(target))


def _only_reports(call: ast.Call) -> bool:
    """A call that may emit, whose arguments call nothing that could draw, write or change state."""
    outer, *inner = (
        getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        for node in ast.walk(call)
        if isinstance(node, ast.Call)
    )
    return (outer == "print" or _may_emit(outer)) and _READING.issuperset(inner)


def _is_stream(target: Any) -> bool:
    if isinstance(target, io.IOBase):
        return True
    # Wrappers of files, such as a temporary file or a notebook's output.
    return not isinstance(target, type) and all(hasattr(target, name) for name in ("write", "flush", "fileno"))


# Each is one line, which is given the number of the program's.
def _call(callee: Any, args: Any, kwargs: Any, _: Any = None) -> Any: return callee(*args, **kwargs)  # fmt: skip


def _relay(callee: Any, args: Any, kwargs: Any, inner: Any) -> Any: return inner(callee, args, kwargs)  # fmt: skip


def _through(frames: tuple[Frame, ...]) -> Callable[..., None]:
    """Calls through frames that look like the program's, so that records and warnings name its lines."""
    emit: Callable[..., None] = _call
    for frame in reversed(frames):
        code = (_call if emit is _call else _relay).__code__
        code = code.replace(co_filename=frame.file, co_firstlineno=frame.line, co_name=frame.code.co_name)
        emit = FunctionType(code, frame.namespace, argdefs=(emit,))
    return emit
