"""hoist while tracing: what moves ahead of the graph, and how its result comes back in."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import MethodType
from typing import Any

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import provenance
from torchweld.host.dynamo.places import is_infrastructure, is_installed
from torchweld.host.dynamo.values import Value
from torchweld.plan.entry import Entry
from torchweld.purity.functions import CACHED
from torchweld.repairs.contract import Attempt, Obstacle, Repair, in_backward, where
from torchweld.repairs.hoist import shuffles
from torchweld.repairs.hoist.draws import DrawnNumbers, is_left_to_dynamo, uses_a_generator
from torchweld.repairs.hoist.stage import HeldLock
from torchweld.repairs.shared import context_variables
from torchweld.repairs.shared.moving import Moved, move
from torchweld.repairs.shared.stand_ins import entry_for, mentions_tensors, pieces_round
from torchweld.runtime.stages import Lookup
from torchweld.source.pieces import STATEMENTS

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MOST_LENGTHS = 4
_NOT_FOR = (Cause.DATA_DEPENDENT_BRANCH, Cause.DATA_DEPENDENT_SHAPE, Cause.DISTRIBUTED)


class Hoist(Repair):
    name = "hoist"
    failure = "it cannot run ahead of the graph"
    answers_like_sites = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._drawn = DrawnNumbers()
        self._locks: list[Any] = []

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        if obstacle.cause not in _NOT_FOR and not obstacle.is_deliberate:
            for definition, frame, candidate in pieces_round(obstacle, depth=3, innermost=True):
                if not mentions_tensors(frame, candidate):
                    yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        if entry.get("form") != STATEMENTS and not entry.get("draw") and cursor.result_is_unused:
            raise Declined("its result is dropped, so it is there for its effect")
        moved, found = move(self.attempt, cursor, piece, inputs)
        is_drawn = bool(moved.streams)
        fallback = "Python draws a random number" if is_drawn else "Dynamo cannot trace this code"
        frame, message = self.explain(cursor, entry, fallback)
        self.attempt.record(entry, frame, message, "runs it before the graph on every call, and passes its result in")
        self.attempt.note_for_patch("hoist", entry, cursor, result=type(found), draws=is_drawn)
        if is_drawn and entry.get("new_list") and shuffles.are_few_integers(found):
            return self._drawn_integers(cursor, entry, moved, found)
        result = cursor.prepared_input(found, varying=is_drawn)
        if is_drawn:
            self._drawn.add(cursor, result, partial(moved.redrawn, cursor.scope))
        return result

    def _drawn_integers(self, cursor: Cursor, entry: Entry, moved: Moved, found: list[int]) -> Value:
        lengths = self.learnt.setdefault(entry, set())
        lengths.add(len(found))
        if len(lengths) > _MOST_LENGTHS:
            raise self.attempt.decline(entry, "each length of the drawn list would be a variant", Extent.SITE)
        items = shuffles.spread(cursor, self.attempt.stages, found)
        redraw = cache(partial(moved.redrawn, cursor.scope))
        for position, item in enumerate(items):
            self._drawn.add(cursor, item, partial(_redrawn_item, redraw, position))
        return cursor.wrap(items)

    def _shuffle(self, cursor: Cursor, piece: Callable[..., Any], by: Value, given: list[Value]) -> Value:
        """The call's own list is refilled in the trace, from a copy that is shuffled before the graph."""
        is_own_list = len(given) == 1 and cursor.kind(given[0]) == "list" and not cursor.is_from_outside(given[0])
        items = cursor.items(given[0]) if is_own_list else []
        are_integers = all(cursor.is_symbol(item) or cursor.type_of(item) is int for item in items)
        if not (0 < len(items) <= shuffles.MOST_INTEGERS and are_integers):
            raise Declined("Python shuffles what is no short list of integers that the call has made")
        order = self._draw(cursor, piece, [by, given[0]], "shuffle")
        cursor.method(given[0], "clear")
        cursor.method(given[0], "extend", order)
        return cursor.wrap(None)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """Hoisting every draw keeps them in order, which Dynamo's own replay of some of them would not."""
        if cursor.is_method(callee) and provenance.is_outside_generator(cursor, receiver := cursor.receiver(callee)):
            if cursor.name_of(callee) == "shuffle" and not kwargs:
                return self._shuffle(cursor, shuffles.shuffled_by, receiver, args)
            name = cursor.wrap(cursor.name_of(callee))
            return self._draw(
                cursor, _call_method, [receiver, *_parts(cursor, name, args, kwargs)], cursor.name_of(callee)
            )
        if _is_the_users(cursor.wrapper_of(callee)):
            return self._cached(cursor, callee, args, kwargs)
        function = cursor.peek(callee)
        if function is os.getenv:
            # Dynamo guards nothing that this function reads.
            return cursor.prepared_input(move(self.attempt, cursor, _call, _parts(cursor, callee, args, kwargs))[1])
        if not uses_a_generator(function):
            return None
        if function.__name__ == "shuffle" and not kwargs:
            return self._shuffle(cursor, shuffles.shuffled, callee, args)
        try:
            return self._draw(cursor, _call, _parts(cursor, callee, args, kwargs), function.__name__)
        except Declined:
            if is_left_to_dynamo(function):
                return None
            raise

    def _draw(self, cursor: Cursor, piece: Callable[..., Any], inputs: list[Value], name: str | None) -> Value:
        """``name``: that of the generator's method."""
        site = where(cursor)[1]
        if cursor.in_subgraph or not self.attempt.may(self.name, site):
            raise Declined("Python draws a random number")
        entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, draw=True)
        if name in shuffles.MAKING_A_LIST:
            entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, draw=True, new_list=True)
        return self.replace_piece(cursor, entry, piece, inputs)

    def _cached(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """Dynamo would trace the function as if it had no cache, and so compute anew what eager remembers."""
        frame, site = where(cursor)
        message = "a cached function is called"
        if not self.attempt.may(self.name, site):
            raise Declined(message)
        found = move(self.attempt, cursor, _call, _parts(cursor, callee, args, kwargs))[1]
        entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, cached=True)
        self.attempt.record(entry, frame, message, "asks its cache before the graph, on every call")
        return cursor.prepared_input(found)

    def relies_on(self, cursor: Cursor, expression: Any) -> None:
        self._drawn.relies_on(expression)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if _is_unguarded(owner := cursor.peek(receiver), name) and name not in cursor.assigned_names(owner):
            return self._look_up(cursor, receiver, name)
        if name not in ("set", "get", "reset") or not self.attempt.may(self.name):
            return None
        method = context_variables.method_of(self.attempt, cursor, receiver, name)
        if method is not None and name == "set":
            frame, site = where(cursor)
            entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, variable=True)
            self.attempt.record(entry, frame, "a context variable is set", "follows its value while tracing")
        return method

    def _look_up(self, cursor: Cursor, owner: Value, name: str) -> Value | None:
        try:
            find = cursor.recipe(owner)
        except Declined:
            return None
        self.attempt.stages.append(Lookup(lambda scope: vars(find(scope))[name]))
        return cursor.prepared_input(vars(cursor.peek(owner))[name])

    def runs_graph(self, cursor: Cursor) -> None:
        """A search takes the graph's writes back without the lock, which would undo those of other threads."""
        if self._locks and cursor.written_inputs():
            raise self._leave_the_lock("the call writes to a tensor that the lock may protect")

    def _leave_the_lock(self, why: str) -> Declined:
        entry = next(entry for entry in self.attempt.findings if entry.get("lock"))
        return self.attempt.decline(entry, why, Extent.SITE)

    def finish(self, cursor: Cursor) -> None:
        self.runs_graph(cursor)
        if self._locks and any(stage.commits for stage in self.attempt.stages):
            raise self._leave_the_lock("deferred code would run without the lock")
        if any(self.attempt.variables_set.values()):
            entry = next(entry for entry in self.attempt.findings if entry.get("variable"))
            raise self.attempt.decline(entry, "a context variable stays set after the call", Extent.REGION)

    def context(self, cursor: Cursor, manager: Value) -> Value | None:
        if not isinstance(cursor.peek(manager), _LOCKS) or in_backward(cursor):
            return None
        frame, site = where(cursor)
        if not self.attempt.may(self.name, site):
            return None
        lock = cursor.pinned(manager)
        if lock not in self._locks:
            self._locks.append(lock)
            self.attempt.stages.append(HeldLock(lock))
        entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, lock=True)
        self.attempt.record(entry, frame, "a lock cannot be taken inside a graph", "holds the lock round the graph")
        self.attempt.note_for_patch("lock", entry, cursor)
        return cursor.call(contextlib.nullcontext, True)


def _redrawn_item(redraw: Callable[[int], list[Any]], position: int, times: int) -> list[int]:
    return [drawn[position % len(drawn)] if drawn else 0 for drawn in redraw(times)]


def _is_unguarded(owner: Any, name: str) -> bool:
    """Dynamo's guards on a dict stop early where it is empty, and so never reach its attributes."""
    return issubclass(type(owner), dict) and not dict.__len__(owner) and name in getattr(owner, "__dict__", ())


def _is_the_users(cached: Any) -> bool:
    """A library's cached helpers are written to be traced, and asking each of them would slow every call."""
    cached = cached.__func__ if type(cached) is MethodType else cached
    if type(cached) is not CACHED:
        return False
    code = getattr(getattr(cached, "__wrapped__", None), "__code__", None)
    return code is not None and not is_installed(code.co_filename) and not is_infrastructure(code.co_filename)


def _parts(cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> list[Value]:
    return [callee, cursor.wrap(tuple(args)), cursor.wrap(kwargs)]


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_method(receiver: Any, name: str, args: Any, kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)
