"""One compiled form of a region: its guards, what runs before and after its graph, and its standing."""

import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import torch

from torchweld.contain import CompiledGraph
from torchweld.engine.graph_call import Failed, GraphCall, Unchecked, Unfit
from torchweld.host.tracer import Captured
from torchweld.host.values import Scope
from torchweld.observe.snapshot import Snapshot, undo
from torchweld.observe.streams import RandomState
from torchweld.plan.entry import Entry
from torchweld.repairs.assume import FIRST_STATUS
from torchweld.repairs.base import Attempt, Miss
from torchweld.verify.call_check import CallCheck


class NoAnswer(Enum):
    UNFIT = "the guards fail, and nothing has run"
    UNCHECKED = "the variant fits, but must be checked on this call first"
    MISSED = "the graph ran, an assumption failed, and all has been taken back"


UNFIT, UNCHECKED, MISSED = NoAnswer


class Variant:
    def __init__(self, captured: Captured, attempt: Attempt, graph: GraphCall, compiled: CompiledGraph) -> None:
        self.captured, self.graph, self.compiled = captured, graph, compiled
        self._fits, self._run = captured.fits, captured.run
        self._hoisted, self._locks, self._emitters = attempt.hoisted, attempt.locks, attempt.emitters
        self._fresh = attempt.fresh
        self._branches, self._guesses = attempt.branches, attempt.guesses
        self.findings = attempt.acts
        self.deeds = attempt.deeds
        self.runs_only_once = attempt.runs_only_once
        self.asked_if_compiling = attempt.asked_if_compiling
        self._early_streams, self._generators = tuple(attempt.streams), attempt.generators
        streams = {*attempt.sealed_streams, *["random"] * captured.draws_python_random}
        self._streams = tuple(streams | {"torch"} if graph.draws else streams)
        self._is_bare = not (self._hoisted or self._locks or self._emitters or self._streams)
        self.trusted = False
        self.checks = 0
        self.doubts = 0
        """Checks that only lazy set-up in eager could explain."""
        self.owners: set[tuple[int, ...]] | None = None
        """In a region that layers share: the modules that it has been checked with."""
        self.last_miss: Miss | None = None
        self.emitted_to: list[Any] = []

    @property
    def assumptions(self) -> set[Entry]:
        return {*self._branches, *self._guesses.values()}

    def blame(self, miss: Miss) -> Entry | None:
        """The entry whose assumption or rule failed. None where the graph raised for another reason."""
        if miss.status:
            return self._branches[FIRST_STATUS - miss.status]
        if not isinstance(miss, Failed):
            return miss.entry
        text = str(miss.error)
        named = [self._guesses[name] for name in re.findall(r"\bz?uf?\d+\b", text) if name in self._guesses]
        is_assertion = re.search(r"\bz?uf?\d+\b|[Aa]ssert|Expected cond", text)
        return next(iter(named or (self._guesses.values() if is_assertion else ())), None)

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, check: CallCheck | None = None) -> Any:
        scope = {"fn": fn, "args": args, "kwargs": kwargs, "hoisted": None, "deferred": None}
        if self._is_bare and check is None:
            if not self._fits(scope):
                return UNFIT
            if self.owners is not None and owners_of(fn, args) not in self.owners:
                return UNCHECKED
            try:
                return self._run(fn, args, kwargs, None, None)
            except (Miss, Unchecked, Unfit) as signal:
                return self._no_answer(signal)

        put_back = self._before_draws(scope, check) if self._early_streams or self._generators else None
        held: list[Any] = []
        try:
            is_ready = self._prepare(scope, held)
            if check is not None:
                check.takes_over(held)
            result = self._guarded(scope, check) if is_ready else UNFIT
        finally:
            for lock in reversed(held):
                lock.release()
        if type(result) is NoAnswer:
            if put_back is not None:
                put_back()
        elif check is None:
            for index, target, values, keywords in scope["deferred"]:
                self._emitters[index].emit(scope, target, values, keywords)
        else:
            self._emit_in_trial(scope, check)
        return result

    def _emit_in_trial(self, scope: Scope, check: CallCheck) -> None:
        self.emitted_to = []
        for index, *effect in scope["deferred"]:
            emitter = self._emitters[index]
            if emitter.can_be_undone:
                check.will_change([emitter.reaches(scope, *effect)])
                emitter.emit(scope, *effect)
            else:
                self.emitted_to.append(emitter.reaches(scope, *effect))

    def _before_draws(self, scope: Scope, check: CallCheck | None = None) -> Callable[[], None]:
        """Hoisted code draws before the guards are asked. The result takes its draws back."""
        generators = []
        for find in self._generators:
            with suppress(Exception):
                generators.append(find(scope))
        streams, own = RandomState(self._early_streams), Snapshot(generators)
        if check is not None:
            check.will_change(generators)

        def put_back() -> None:
            streams.restore()
            undo(own.changes())

        return put_back

    def _prepare(self, scope: Scope, held: list[Any]) -> bool:
        scope["hoisted"], scope["deferred"] = [], []
        try:
            for recipe in self._hoisted:
                scope["hoisted"].append(recipe(scope))
        except Exception:
            # The guards have not been asked yet, so this may be another kind of call. If not, eager raises it.
            return False
        for lock in self._locks:
            # Waiting for one lock while holding another could deadlock where the program does not.
            if not (lock.acquire(blocking=False) or (not held and lock.acquire(timeout=1))):
                return False
            held.append(lock)
        return True

    def _guarded(self, scope: Scope, check: CallCheck | None) -> Any:
        if not self._fits(scope):
            return UNFIT
        if check is not None:
            check.has_made(scope["hoisted"][position] for position in self._fresh)
            check.will_change(find(scope) for find in self.captured.changed_objects)
        elif self.owners is not None and owners_of(scope["fn"], scope["args"]) not in self.owners:
            return UNCHECKED
        streams = RandomState(self._streams)
        try:
            return self._run(*scope.values())
        except (Miss, Unchecked, Unfit) as signal:
            streams.restore()
            return self._no_answer(signal)

    def _no_answer(self, signal: Exception) -> NoAnswer:
        if not isinstance(signal, Miss):
            return UNCHECKED if isinstance(signal, Unchecked) else UNFIT
        # The traceback would keep the call's tensors alive.
        self.last_miss = signal.with_traceback(None)
        signal.__context__ = None
        if isinstance(signal, Failed):
            signal.error.with_traceback(None)
        return MISSED

    def why_not(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
        """The guard that a call fails."""
        scope: Scope = {"fn": fn, "args": args, "kwargs": kwargs}
        put_back, held = self._before_draws(scope), list[Any]()
        try:
            return self.captured.why_not(scope) if self._prepare(scope, held) else None
        finally:
            put_back()
            for lock in held:
                lock.release()

    def trial(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> "CallCheck | NoAnswer":
        check = CallCheck([fn, args, kwargs])
        self.graph.trial = check
        try:
            result = check.trial(lambda: self.call(fn, args, kwargs, check))
        finally:
            self.graph.trial = None
        return result if type(result) is NoAnswer else check


def owners_of(fn: Any, args: Any) -> tuple[int, ...]:
    """Dynamo can miss a guard on which layer it was given, so each layer is checked by itself."""
    return tuple([id(value) for value in (fn, *args) if isinstance(value, torch.nn.Module)])
