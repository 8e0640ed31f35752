"""hoist: what does not depend on the graph's tensors runs before it, on every call, and enters as an input."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined, Value
from torchweld.host.tensors import flatten
from torchweld.observe.rehearsal import rehearse
from torchweld.observe.snapshot import Snapshot
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Obstacle, Repair, in_backward, where
from torchweld.repairs.twins import entry_for, mentions_tensors, pieces_round

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_NOT_FOR = (Cause.DATA_DEPENDENT_BRANCH, Cause.DATA_DEPENDENT_SHAPE, Cause.DISTRIBUTED)


class Hoist(Repair):
    name = "hoist"

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        if obstacle.cause not in _NOT_FOR and not obstacle.is_deliberate:
            for definition, frame, candidate in pieces_round(obstacle, depth=3, innermost=True):
                if not mentions_tensors(frame, candidate):
                    yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        recipes = [cursor.recipe(value) for value in inputs]
        given = [recipe(cursor.scope) for recipe in recipes]
        if cursor.changes(Snapshot(given).ids()):
            raise Declined("it reads state that the call has changed before")
        rehearsal = rehearse(piece, given, foreign=False, keep_draws=True)
        if cursor.changes(rehearsal.reached.ids()) or cursor.changes(rehearsal.namespaces):
            raise Declined("it reads state that the call has changed before")
        if rehearsal.streams and (cursor.in_subgraph or in_backward(cursor)):
            raise Declined("it draws random numbers where they may be drawn again")
        if cursor.draws_from(rehearsal.streams) or set(rehearsal.streams) & self.attempt.sealed_streams:
            raise Declined("it would draw random numbers ahead of earlier draws")
        if any(isinstance(leaf, torch.Tensor) and leaf.grad_fn for leaf in flatten(rehearsal.result)[0]):
            raise Declined("its result is part of the computation of gradients")
        if any(cursor.writes_to(tensor) for tensor, _ in rehearsal.reached.tensors):
            raise Declined("it can read a tensor that the graph has changed")
        self.attempt.streams.update(rehearsal.streams)
        self.attempt.hoisted.append(lambda scope: piece(*[recipe(scope) for recipe in recipes]))
        frame, message = self.explain(cursor, entry, "Dynamo cannot trace this code")
        self.attempt.record(entry, frame, message, "runs it before the graph on every call, and passes its result in")
        self.attempt.witness("hoist", entry, cursor, result=type(rehearsal.result), draws=bool(rehearsal.streams))
        return cursor.hoisted_input(rehearsal.result)

    def context(self, cursor: Cursor, manager: Value) -> Value | None:
        if not isinstance(cursor.peek(manager), _LOCKS) or in_backward(cursor):
            return None
        frame, site = where(cursor)
        if not self.attempt.may(self.name, site):
            return None
        lock = cursor.pinned(manager)
        if lock not in self.attempt.locks:
            self.attempt.locks.append(lock)
        entry = Entry.of(self.name, Cause.UNTRACEABLE_PYTHON, site, lock=True)
        self.attempt.record(entry, frame, "a lock cannot be taken inside a graph", "holds the lock round the graph")
        self.attempt.witness("lock", entry, cursor)
        return cursor.call(contextlib.nullcontext, True)
