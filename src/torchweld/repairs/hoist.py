"""hoist: what does not depend on the graph's tensors runs before it, on every call, and enters as an input."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined
from torchweld.host.tensors import flatten, storage_key
from torchweld.host.values import HOISTED, Recipe, Value
from torchweld.observe.rehearsal import Rehearsal, rehearse
from torchweld.observe.snapshot import Snapshot, is_generator, undo
from torchweld.observe.streams import RandomState
from torchweld.plan.entry import Entry
from torchweld.repairs import context_variables
from torchweld.repairs.base import Attempt, Obstacle, Repair, in_backward, where
from torchweld.repairs.draws import Chance, is_global_draw
from torchweld.repairs.stages import Stage, StagedCall
from torchweld.repairs.twins import entry_for, mentions_tensors, pieces_round

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_STAYS_SET = "a context variable stays set after the call"
_NOT_FOR = (Cause.DATA_DEPENDENT_BRANCH, Cause.DATA_DEPENDENT_SHAPE, Cause.DISTRIBUTED)


class HeldLock(Stage):
    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def enter(self, call: StagedCall) -> bool:
        # Waiting for one lock while holding another could deadlock where the program does not.
        if not (self._lock.acquire(blocking=False) or (not call.releases and self._lock.acquire(timeout=1))):
            return False
        call.releases.append(self._lock.release)
        return True


class Hoisted(Stage):
    def __init__(self, piece: Any, recipes: list[Recipe], streams: tuple[str, ...], position: int, fresh: bool) -> None:
        self._piece, self._recipes = piece, recipes
        self._streams, self._position, self._fresh = streams, position, fresh

    def enter(self, call: StagedCall) -> bool:
        given = [recipe(call.scope) for recipe in self._recipes]
        own = Snapshot(filter(is_generator, given))
        call.take_backs += [RandomState(self._streams).restore, lambda: undo(own.changes())]
        call.scope[HOISTED].append(self._piece(*given))
        return True

    def made(self, call: StagedCall) -> list[Any]:
        return [call.scope[HOISTED][self._position]] if self._fresh else []


class Hoist(Repair):
    name = "hoist"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._chance = Chance()
        self._locks: list[Any] = []

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        if obstacle.cause not in _NOT_FOR and not obstacle.is_deliberate:
            for definition, frame, candidate in pieces_round(obstacle, depth=3, innermost=True):
                if not mentions_tensors(frame, candidate):
                    yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        context_variables.require_none_set(self.attempt)
        recipes = [cursor.recipe(value) for value in inputs]
        given = [recipe(cursor.scope) for recipe in recipes]
        if cursor.changes(Snapshot(given).ids()):
            raise Declined("it reads state that the call has changed before")
        generators = [value for value in given if is_generator(value)]
        rehearsal = rehearse(piece, given, foreign=False, generators=generators, keep_draws=True)
        self.attempt.take_backs.append(lambda: undo(rehearsal.drawn))
        self._vet(cursor, rehearsal)
        self.attempt.read_outside.update(rehearsal.reached.ids())
        is_drawn = bool(rehearsal.streams or rehearsal.drawn)
        old_memory = {storage_key(tensor) for tensor, _ in rehearsal.reached.tensors}
        fresh = bool(rehearsal.operators) and old_memory.isdisjoint(map(storage_key, _tensors_of(rehearsal.result)))
        self.attempt.stages.append(Hoisted(piece, recipes, rehearsal.streams, len(cursor.scope[HOISTED]), fresh))
        fallback = "Python draws a random number" if is_drawn else "Dynamo cannot trace this code"
        frame, message = self.explain(cursor, entry, fallback)
        self.attempt.record(entry, frame, message, "runs it before the graph on every call, and passes its result in")
        self.attempt.witness("hoist", entry, cursor, result=type(rehearsal.result), draws=is_drawn)
        result = cursor.hoisted_input(rehearsal.result, varying=is_drawn)
        if is_drawn:
            self._chance.add(cursor, result, lambda: piece(*given), generators)
        return result

    def _vet(self, cursor: Cursor, rehearsal: Rehearsal) -> None:
        if cursor.changes(rehearsal.reached.ids()) or cursor.changes(rehearsal.namespaces):
            raise Declined("it reads state that the call has changed before")
        if (rehearsal.streams or rehearsal.drawn) and cursor.in_subgraph:
            raise Declined("it draws random numbers where they may be drawn again")
        if cursor.draws_from(rehearsal.streams) or set(rehearsal.streams) & self.attempt.sealed_streams:
            raise Declined("it would draw random numbers ahead of earlier draws")
        if any(tensor.grad_fn for tensor in _tensors_of(rehearsal.result)):
            raise Declined("its result is part of the computation of gradients")
        if any(cursor.writes_to(tensor) for tensor, _ in rehearsal.reached.tensors):
            raise Declined("it can read a tensor that the graph has changed")

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """Hoisting every draw keeps them in order, which Dynamo's own replay of some of them would not."""
        function = cursor.peek(callee)
        if not is_global_draw(function) or cursor.in_subgraph or not self.attempt.may(self.name, where(cursor)[1]):
            return None
        entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, where(cursor)[1], draw=True)
        given, before = [cursor.wrap(tuple(args)), cursor.wrap(kwargs)], RandomState()
        try:
            return self.replace_piece(cursor, entry, lambda values, named: function(*values, **named), given)
        except Declined:
            before.restore()
            return None

    def relies_on(self, cursor: Cursor, expression: Any) -> None:
        self._chance.relies_on(expression)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if name not in ("set", "get", "reset") or not self.attempt.may(self.name):
            return None
        method = context_variables.method_of(self.attempt, cursor, receiver, name)
        if method is not None and name == "set":
            frame, site = where(cursor)
            entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, variable=True)
            self.attempt.record(entry, frame, "a context variable is set", "follows its value while tracing")
        return method

    def finish(self, cursor: Cursor) -> None:
        if any(self.attempt.variables_set.values()):
            self.attempt.memory.refused.add((self.name, None))
            self.attempt.declined = next(e for e in self.attempt.acts if e.get("variable")), _STAYS_SET
            raise Declined(_STAYS_SET)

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
        self.attempt.witness("lock", entry, cursor)
        return cursor.call(contextlib.nullcontext, True)


def _tensors_of(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(result)[0] if isinstance(leaf, torch.Tensor)]
