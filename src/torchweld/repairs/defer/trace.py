"""defer while tracing: it lists each output with copies of its values, and what the call must leave alone for it."""

import ast
import collections
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import messages
from torchweld.host.dynamo.symbolic_text import symbolic_text_for
from torchweld.host.dynamo.values import PREPARED, Recipe, Scope, Value
from torchweld.host.eager.printed_tensors import PRINT_OPTS
from torchweld.host.eager.tensors import may_draw, may_write_in_place
from torchweld.plan.entry import Entry
from torchweld.purity.functions import CACHED
from torchweld.repairs.contract import Attempt, Obstacle, Repair, TraceRequest, in_backward, where
from torchweld.repairs.defer import outlets
from torchweld.repairs.defer.copies import Build, Message, MessageCopier, is_immutable
from torchweld.repairs.defer.once import outlet_behind
from torchweld.repairs.defer.reporting_calls import ReportingCall, is_reading_function, only_reports, path_of
from torchweld.repairs.defer.stage import Emission, Emitter, through
from torchweld.repairs.shared.call_names import (
    OUTPUT_METHODS,
)
from torchweld.repairs.shared.handlers import Handling, handling
from torchweld.repairs.shared.stand_ins import entry_for, pieces_round
from torchweld.runtime.stages import Lookup
from torchweld.source.pieces import EXPRESSION

_CALLERS_SHOWN = 6
"""Loggers and warnings may name a frame this far up."""
_SETTINGS = {"stdout", "stderr", "showwarning", "formatwarning", "print"}
_OF_THE_MOMENT = ("exc_info", "stack_info")
_WRITES_AFTER_ERROR = "it raises on some values, and eager would then not make the call's other writes and draws"


@dataclass
class _Effect:
    """One deferred call, and what the rest of the trace must leave alone for it."""

    entry: Entry
    targets: list[tuple[Any, Recipe]] = field(default_factory=list)
    """The lists, streams, bars and loggers that it changes, and how a later call finds its own."""
    follows: set[str] = field(default_factory=set)
    """The names of the globals and attributes that it reads when it is emitted."""
    is_append: bool = False
    may_raise: bool = False
    """Some values make it raise, and nothing before the graph can tell which."""


class Defer(Repair):
    name = "defer"
    failure = "it cannot wait until after the graph"
    may_cost_time = False

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._emission = Emission()
        self._copier = MessageCopier()
        self._effects: list[_Effect] = []
        self._changed_later: dict[int, _Effect] = {}
        self._cached: set[CodeType] = set()
        self._sets_print_options = False

    @classmethod
    def while_tracing(cls, request: TraceRequest) -> AbstractContextManager[None]:
        return symbolic_text_for(outlets.is_output_function)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        name = cursor.name_of(callee)
        if outlets.is_output_function(function) and self._may(cursor):
            return self._defer_function(cursor, cursor.pinned(callee), args, kwargs)
        if isinstance(cached := cursor.wrapper_of(callee), CACHED):
            return self._defer_cached(cursor, callee, cached, args, kwargs)
        if (
            name == "format"
            and (function is str.format or messages.is_method_of_text(cursor, callee))
            and self._may(cursor)
        ):
            # Dynamo formats after the graph, when a tensor or a list may have changed.
            args[:] = [self._copier.copy(cursor, value) for value in args]
            kwargs.update({key: self._copier.copy(cursor, value) for key, value in kwargs.items()})
        self._sets_print_options |= name in ("set_printoptions", "printoptions")
        if self._changed_later and not isinstance(function, FunctionType) and name not in ("isinstance", None):
            for value in args:
                self._require_unchanged(cursor, value)
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if name == "append" and (appending := self._appending(cursor, receiver)) is not None:
            return appending
        if name in OUTPUT_METHODS and outlets.emits(cursor.peek(receiver), name) and self._may(cursor):
            return cursor.callback(functools.partial(self._defer_method, receiver, name))
        if self._changed_later:
            self._require_unchanged(cursor, receiver)
        return None

    def _require_unchanged(self, cursor: Cursor, value: Value) -> None:
        found = cursor.peek(value)
        if (effect := self._changed_later.get(id(found))) and not isinstance(found, outlets.LOGGERS):
            raise self._decline(effect, f"the call goes on to read the {type(found).__name__}")

    def _decline(self, effect: _Effect, why: str) -> Declined:
        return self.attempt.decline(effect.entry, why, Extent.SITE)

    def _may(self, cursor: Cursor) -> bool:
        return self.attempt.may(self.name, where(cursor)[1]) and not in_backward(cursor)

    def _appending(self, cursor: Cursor, receiver: Value) -> Value | None:
        """Dynamo guards on the length of a list that it appends to, so a history would compile anew on every call."""
        history = cursor.peek(receiver)
        if type(history) not in (list, collections.deque) or not history or not messages.is_unread(cursor, history):
            return None
        if cursor.in_subgraph or not self._may(cursor):
            return None

        def append(cursor: Cursor, args: list[Value], kwargs: dict[str, Value]) -> Value:
            frame, site = where(cursor)
            effect = _Effect(Entry.of(self.name, Cause.RECOMPILE_PYTHON_VALUE, site, append=True), is_append=True)
            if len(args) != 1 or kwargs or cursor.in_subgraph or cursor.in_backward:
                raise self._decline(effect, "the append cannot wait until the graph has ended")
            find = self._target(cursor, effect, history, cursor.recipe(receiver))
            self.attempt.record(effect.entry, frame, "a list grows on every call", "appends to it after the graph")
            return self._emit_later(cursor, effect, lambda scope, leaves: find(scope).append(*leaves), args)

        return cursor.callback(append)

    def _defer_function(self, cursor: Cursor, function: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
        effect = self._output_here(cursor)
        kwargs = dict(kwargs)
        stream = None
        file = kwargs.pop("file", None) if function is print else None
        if file is not None and cursor.kind(file) != "constant":
            stream = self._stream(cursor, effect, cursor.peek(file), cursor.recipe(file))
        elif function is warnings.warn:
            given = {**dict(zip(("message", "category"), args, strict=False)), **kwargs}
            known = {key: cursor.peek(value.realize()) for key, value in given.items()}
            self._warning(cursor, effect, known.get("message"), known.get("category") or UserWarning)
        else:
            self._standard_outlet(cursor, effect, function)
        self._record(cursor, effect, function.__name__, function, None)
        return self._defer(cursor, effect, lambda _: function, args, kwargs, stream)

    def _defer_method(
        self, receiver: Value, method: str, cursor: Cursor, args: list[Value], kwargs: dict[str, Value]
    ) -> Value:
        effect = self._output_here(cursor)
        target = cursor.peek(receiver)
        label = f"{type(target).__name__}.{method}"
        if not (isinstance(target, outlets.LOGGERS) or method == "flush" or cursor.result_is_unused):
            raise Declined(f"the result of {label} is used")
        find = self._outlet(cursor, effect, target, cursor.recipe(receiver))
        self._record(cursor, effect, label, target, method)
        return self._defer(cursor, effect, lambda scope: getattr(find(scope), method), args, kwargs)

    def _defer_cached(
        self, cursor: Cursor, callee: Value, cached: Any, args: list[Value], kwargs: dict[str, Value]
    ) -> Value | None:
        """Dynamo traces through ``functools.cache``, which is how a program says a thing only once."""
        if code := getattr(cached.__wrapped__, "__code__", None):
            self._cached.add(code)
        first = cursor.peek(args[0]) if args else None
        outlet = outlet_behind(cached.__wrapped__, first) if cursor.result_is_unused else None
        if outlet is None or not self._may(cursor) or any(map(cursor.is_tensor, [*args, *kwargs.values()])):
            return None
        effect = self._output_here(cursor)
        function = cursor.pinned(callee)
        self._record(cursor, effect, cached.__name__, cached, None)
        if outlet is warnings.warn:
            self._warning(cursor, effect, None, None)
        elif outlets.is_output_function(outlet):
            self._standard_outlet(cursor, effect, outlet)
        elif outlet is first:
            find = self._outlet(cursor, effect, first, cursor.recipe(args[0]))
            return self._defer(cursor, effect, lambda scope: functools.partial(cached, find(scope)), args[1:], kwargs)
        else:
            self._outlet(cursor, effect, outlet, lambda _: outlet)
        return self._defer(cursor, effect, lambda _: function, args, kwargs)

    def _defer(
        self,
        cursor: Cursor,
        effect: _Effect,
        callee: Recipe,
        args: list[Value],
        kwargs: dict[str, Value],
        file: Recipe | None = None,
    ) -> Value:
        for name in _OF_THE_MOMENT:
            if name in kwargs and (cursor.kind(kwargs[name]) != "constant" or cursor.peek(kwargs[name])):
                raise Declined(f"{name} reads the exception or the stack of the moment")
        message = Message(cursor, self._copier)
        positional, named = [message.take(value) for value in args], {k: message.take(v) for k, v in kwargs.items()}
        call = through(cursor.frames(with_variables=False)[-_CALLERS_SHOWN:])

        def emit(scope: Scope, leaves: Sequence[Any]) -> None:
            keywords = {name: build(leaves) for name, build in named.items()}
            if file is not None:
                keywords["file"] = file(scope)
            call(callee(scope), [build(leaves) for build in positional], keywords)

        return self._emit_message(cursor, effect, emit, message)

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        """Where the message itself does not trace, it too is put together after the graph."""
        for definition, _, candidate in pieces_round(obstacle, depth=1):
            call = candidate.nodes[0]
            if candidate.cut.form == EXPRESSION and isinstance(call, ast.Call) and only_reports(call):
                yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        source = ReportingCall(cursor, entry, inputs)
        effect = self._output_here(cursor, entry)
        if not self._may(cursor) or not cursor.result_is_unused:
            raise Declined("it cannot wait until the graph has ended")
        if any(keyword.arg in _OF_THE_MOMENT for keyword in source.call.keywords):
            raise Declined("it reads the exception or the stack of the moment")
        if handling(cursor) is Handling.CATCHES:
            raise Declined("the call could catch an error in its message")
        finds = self._outlets_of_piece(cursor, effect, source)
        message = Message(cursor, self._copier)
        builds: list[Build | None] = [None if id(value) in finds else message.take(value) for value in inputs]
        given = [(build, finds.get(id(value))) for build, value in zip(builds, inputs, strict=True)]
        effect.may_raise |= source.depends_on_values() or any(
            map(partial(messages.has_size_from_data, cursor), message.tensors)
        )
        call = through(cursor.frames(with_variables=False)[-_CALLERS_SHOWN:-1])

        def emit(scope: Scope, leaves: Sequence[Any]) -> None:
            call(piece, [build(leaves) if build else find and find(scope) for build, find in given], {})

        frame, words = self.explain(cursor, entry, "a message is put together from tensors")
        self.attempt.record(entry, frame, words, "puts the message together and emits it after the graph, in order")
        return self._emit_message(cursor, effect, emit, message)

    def _outlets_of_piece(self, cursor: Cursor, effect: _Effect, source: ReportingCall) -> dict[int, Recipe]:
        """Checks where a piece emits to and the globals that it reads. Returns the outlets among its inputs, by id."""
        call = source.call
        finds = dict[int, Recipe]()
        settled = list[ast.AST]()

        def outlet_at(node: ast.AST, register: Callable[..., Recipe]) -> None:
            settled.append(node)
            if (value := source.input_at(node)) is None:
                register(cursor, effect, *source.global_at(node))
            else:
                finds[id(value)] = register(cursor, effect, cursor.peek(value), cursor.recipe(value))

        def peek(node: ast.AST) -> Any:
            return source.global_at(node)[0] if (value := source.input_at(node)) is None else cursor.peek(value)

        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if isinstance(call.func, ast.Attribute) and outlets.emits(peek(call.func.value), call.func.attr):
            outlet_at(call.func.value, self._outlet)
        elif not outlets.is_output_function(function := peek(call.func)):
            raise Declined("it is not a print, a log or a write")
        elif function is warnings.warn:
            category = keywords.get("category") or next(iter(call.args[1:]), None)
            self._warning(cursor, effect, None, peek(category) if category else UserWarning)
        elif function is print and "file" in keywords:
            outlet_at(keywords["file"], self._stream)
        else:
            self._standard_outlet(cursor, effect, function)
        for node in source.globals_in(call):
            effect.follows.update(path_of(node) or ())
            if node not in settled:
                self._require_fixed(node, *source.global_at(node))
        return finds

    def _require_fixed(self, node: ast.AST, found: Any, read: Recipe) -> None:
        kind = type(found)
        if outlets.is_output_function(found) or is_reading_function(found) or kind is ModuleType:
            self._emission.conditions.append(lambda scope: read(scope) is found)
        elif is_immutable(found):
            self._emission.conditions.append(lambda scope: type(now := read(scope)) is kind and is_immutable(now))
        else:
            raise Declined(f"it shows {ast.unparse(node)}, which may change before the graph has ended")

    def _output_here(self, cursor: Cursor, entry: Entry | None = None) -> _Effect:
        if any(frame.code in self._cached for frame in cursor.frames(with_variables=False)):
            raise Declined("it stands in a cached function, which eager does not run again")
        if any(self.attempt.variables_set.values()):
            raise Declined("a context variable is set round it, which a handler may read")
        return _Effect(entry or Entry.of(self.name, Cause.SIDE_EFFECT, where(cursor)[1]), follows=set(_SETTINGS))

    def _record(self, cursor: Cursor, effect: _Effect, label: str, target: Any, method: str | None) -> None:
        message = f"{label} cannot run inside a graph"
        self.attempt.record(effect.entry, where(cursor)[0], message, "emits it after the graph, in order")
        self.attempt.note_for_patch("output", effect.entry, cursor, target=target, method=method)

    def _target(self, cursor: Cursor, effect: _Effect, found: Any, read: Recipe) -> Recipe:
        """Each call finds its own object before the graph, which may rebind the name that leads to it."""
        kind = type(found)
        position = len(cursor.scope[PREPARED])
        self.attempt.stages.append(Lookup(read))
        cursor.scope[PREPARED].append(found)
        self._emission.conditions.append(lambda scope: type(scope[PREPARED][position]) is kind)
        effect.targets.append((found, find := lambda scope: scope[PREPARED][position]))
        return find

    def _outlet(self, cursor: Cursor, effect: _Effect, found: Any, read: Recipe) -> Recipe:
        find = self._target(cursor, effect, found, read)
        if isinstance(found, outlets.LOGGERS):
            # A logger's handlers catch their own errors.
            effect.may_raise |= outlets.has_filters(found)
        else:
            self._require_open(cursor, effect, find)
        return find

    def _stream(self, cursor: Cursor, effect: _Effect, found: Any, read: Recipe) -> Recipe:
        if not (outlets.is_stream(found) or found is sys.stdout or found is sys.stderr):
            raise Declined(f"it prints to a {type(found).__name__}, which is no file")
        return self._outlet(cursor, effect, found, read)

    def _standard_outlet(self, cursor: Cursor, effect: _Effect, function: Any) -> None:
        if function is print:
            effect.targets.append((sys.stdout, _standard_output))
            self._require_open(cursor, effect, _standard_output)
        else:
            effect.targets.append((logging.root, lambda _: logging.root))
            effect.may_raise |= outlets.has_filters(logging.root)

    def _require_open(self, cursor: Cursor, effect: _Effect, find: Recipe) -> None:
        if handling(cursor) is Handling.CATCHES:
            raise Declined("the call could catch an error of the stream")
        self._require(effect, lambda scope: outlets.is_open(find(scope)))

    def _warning(self, cursor: Cursor, effect: _Effect, text: Any, category: Any) -> None:
        if messages.catches_warnings(cursor):
            raise Declined("the call catches its own warnings")
        known = category if isinstance(category, type) else None
        filters = outlets.WarningFilters(text if type(text) is str else None, known)
        self._require(effect, lambda _: filters.let_it_pass())

    def _require(self, effect: _Effect, holds: Callable[[Scope], bool]) -> None:
        """Where the output would raise, the variant does not fit, and the next search leaves the line to Python."""
        refused = self.attempt.request.memory.refused
        place = (self.name, effect.entry.site)

        def condition(scope: Scope) -> bool:
            if holds(scope):
                return True
            refused.add(place)
            return False

        self._emission.conditions.append(condition)

    def _require_that_outlets_can_wait(self, can_wait: Callable[[Any, Scope], bool]) -> None:
        """One condition for all effects, since layers share a logger, and a walk of its handlers takes time."""
        refused = self.attempt.request.memory.refused
        outputs = [effect for effect in self._effects if not effect.is_append]
        used = [((self.name, effect.entry.site), find) for effect in outputs for _, find in effect.targets]

        def condition(scope: Scope) -> bool:
            passed: dict[int, Any] = {}
            for place, find in used:
                target = find(scope)
                if id(target) not in passed and not can_wait(target, scope):
                    refused.add(place)
                    return False
                passed[id(target)] = target
            return True

        if used:
            self._emission.conditions.append(condition)

    def _emit_message(self, cursor: Cursor, effect: _Effect, emit: Callable[..., None], message: Message) -> Value:
        if effect.may_raise and handling(cursor) is not Handling.NONE:
            raise Declined("it raises on some values, and the call would then run a handler")
        if self.attempt.subclasses and any(map(partial(messages.is_prepared, cursor), message.tensors)):
            raise Declined("it may show a tensor subclass that is traced as a plain tensor")
        return self._emit_later(cursor, effect, emit, message.leaves)

    def _emit_later(self, cursor: Cursor, effect: _Effect, emit: Callable[..., None], leaves: list[Value]) -> Value:
        messages.emit_later(cursor, len(self._effects), *leaves)
        self._effects.append(effect)
        self._emission.emitters.append(Emitter(emit, tuple(find for _, find in effect.targets), effect.is_append))
        for target, _ in effect.targets:
            for part in outlets.parts_of(target):
                self._changed_later.setdefault(id(part), effect)
                self.attempt.written_later.add(id(part))
        return cursor.wrap(None)

    def finish(self, cursor: Cursor) -> None:
        if not self._effects:
            return
        changed = {id(found) for found, _ in cursor.changed_objects()}
        sets_options = self._sets_print_options or not changed.isdisjoint((id(PRINT_OPTS), id(warnings.filters)))
        writes = bool(changed), bool(cursor.written_inputs())
        reads = [read for _, read in cursor.objects_read(outlets.CONTAINERS, but_for_tables=True)]

        def can_wait(target: Any, scope: Scope) -> bool:
            return outlets.can_wait(target, *writes, lambda: {id(read(scope)) for read in reads})

        for effect in self._effects:
            parts = [part for target, _ in effect.targets for part in outlets.parts_of(target)]
            if any(self._is_read(cursor, part) for part in parts):
                raise self._decline(effect, "the call also reads what this changes")
            if effect.is_append:
                continue
            if sets_options or messages.rebinds(cursor, effect.follows) or not changed.isdisjoint(map(id, parts)):
                raise self._decline(effect, "the call changes a stream, a setting or a name that it uses")
            if effect.may_raise and (changed or cursor.python_draws() or self.attempt.take_backs):
                raise self._decline(effect, _WRITES_AFTER_ERROR)
            if not all(can_wait(target, cursor.scope) for target, _ in effect.targets):
                raise self._decline(effect, "a handler or a stream of the program's may share state with the call")
        self._require_that_outlets_can_wait(can_wait)
        self._keep_apart(cursor)
        self.attempt.stages.append(self._emission)

    def _is_read(self, cursor: Cursor, part: Any) -> bool:
        """An object's attributes are watched as they are read. Dynamo tracks each container that it looks into."""
        if isinstance(part, outlets.LOGGERS):
            return False
        is_looked_into = type(part) in outlets.CONTAINERS and not messages.is_unread(cursor, part)
        return is_looked_into or id(part) in self.attempt.read_outside

    def _keep_apart(self, cursor: Cursor) -> None:
        """On a later call, a list or a bar that the graph reads may be the very one that is changed after it."""
        every = (pair for effect in self._effects for pair in effect.targets)
        targets = [(found, find) for found, find in every if not isinstance(found, outlets.LOGGERS)]
        kinds = {type(found) for found, _ in targets}
        finds = list(dict.fromkeys(find for _, find in targets))
        others = [read for found, read in cursor.objects_read(kinds) if id(found) not in self._changed_later]
        if others:
            self._emission.conditions.append(
                lambda scope: {id(find(scope)) for find in finds}.isdisjoint([id(read(scope)) for read in others])
            )

    def prepare(self, graph: GraphModule) -> None:
        effect = next((effect for effect in self._effects if effect.may_raise), None)
        if effect and (may_write_in_place(graph) or may_draw(graph) or self.attempt.opaque_streams):
            raise self._decline(effect, _WRITES_AFTER_ERROR)


def _standard_output(_: Scope) -> Any:
    return sys.stdout
