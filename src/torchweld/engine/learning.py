"""What a region does with a call that no trusted variant serves: observe, search, check, or give way."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchweld.causes import Cause, Finding, classify_guard
from torchweld.engine.context import Context
from torchweld.engine.graph_call import Failed
from torchweld.engine.search import Blocked, Outcome, Search
from torchweld.engine.variant import MISSED, NoAnswer, Variant, owners_of
from torchweld.errors import WeldError
from torchweld.host.modes import is_symbolic_tracing, stance
from torchweld.host.places import readable_path
from torchweld.host.tracer import can_trace, quiet
from torchweld.observe.snapshot import Snapshot, redo, undo
from torchweld.observe.streams import random_streams_kept
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Attempt, Obstacle
from torchweld.repairs.configure import EAGER_BRANCHES
from torchweld.verify.call_check import CHECKED, CallCheck, CannotTakeBack, Mismatch
from torchweld.verify.graph_check import Verdict, check_graph
from torchweld.verify.locate import Locator

_MOST_INCONCLUSIVE_CHECKS = 4
_MOST_VARIANTS_FOR_ONE_ASSUMPTION = 4
_MISSES_BEFORE_JUDGING, _TOLERABLE_MISS_RATE = 8, 0.25
_MOST_SETBACKS = 8
_MOST_DOUBTS = 2
_MOST_LAYERS = 128
_MOST_SET_UPS = 16


class _Turn:
    """Compiling touches process-wide state, so one thread learns while the others run eager."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Turn, "lock", threading.RLock()))


class Learner:
    def __init__(self, region: Any, context: Context, fences: Any) -> None:
        self._region, self._context, self._fences, self._ledger = region, context, fences, context.ledger
        self._search = Search(context, region.name, region.is_root, self._retire)
        self.pending: list[Variant] = []
        self.has_searched = False
        self._misses: Counter[Entry] = Counter()
        self._relearnt: Counter[Entry] = Counter()
        self._setbacks = 0
        self._blocked_calls: list[int] = []
        self._suspect: Mismatch | None = None
        self._located: Obstacle | None = None
        self._last_check = self._raised = self._next_search = 0

    def is_spot_check_due(self) -> bool:
        return not self._context.frozen and self._region.calls - self._last_check >= self._context.spot_check_every

    def answer(
        self,
        fn: Any,
        args: Any,
        kwargs: Any,
        eager: Callable[[], Any],
        split: Callable[[], Any],
        due: Variant | None,
        missed: list[Variant],
    ) -> Any:
        lock = _Turn.lock
        if stance() == "fail_on_recompile" and self.has_searched and not (due or missed or self.pending):
            raise RuntimeError(f"Detected recompile of {self._region.name} when the stance is 'fail_on_recompile'")
        may_learn = can_trace() and not is_symbolic_tracing() and stance() != "eager_on_recompile"
        if not may_learn or not lock.acquire(blocking=False):
            return eager()
        try:
            call = (fn, args, kwargs)
            if not self._context.fullgraph and self._fences.recall(self._region, fn, args):
                outcome: Any = _USE_SPLIT
            else:
                outcome = self._learn(call, eager, due, missed)
        finally:
            lock.release()
        if outcome is _USE_EAGER:
            return eager()
        return split() if outcome is _USE_SPLIT else outcome

    def _learn(self, call: Any, eager: Callable[[], Any], due: Variant | None, missed: list[Variant]) -> Any:
        region, context = self._region, self._context
        spot = region.trusted if context.spot_check_every and self.is_spot_check_due() else []
        for variant in [*filter(None, [due]), *spot, *self.pending]:
            if (answer := self._check(variant, call, eager)) is MISSED:
                missed = [*missed, variant]
            elif type(answer) is not NoAnswer:
                return answer
        if context.frozen or region.is_settled or region.split is not None:
            return _USE_EAGER if region.split is None else _USE_SPLIT
        if not self.has_searched and context.calls == 1:
            return self._observe_first(call, eager)
        if self._suspect is not None:
            return self._locate(call, eager)
        if (raised := self._graph_raised(missed)) is not None:
            return self._after_a_graph_raised(raised, eager)
        if self._region.calls < self._next_search:
            return _USE_EAGER
        if not self._has_room(call, missed):
            return _USE_EAGER if region.split is None else _USE_SPLIT

        located, self._located = self._located, None
        outcome = self._run_search(call, located)
        if isinstance(outcome, Variant):
            answer = self._check(outcome, call, eager, just_compiled=True)
            if type(answer) is NoAnswer:
                self._retire(outcome)
                return self._setback(call, "a variant does not fit the very call that it was compiled for")
            return answer
        if not isinstance(outcome, Blocked):
            return _USE_EAGER
        # The program may be about to raise, or to set something up once. Eager shows which.
        if outcome.obstacle.cause is Cause.NOT_A_COMPILE_BUG or context.fullgraph or self._deserves_patience():
            # A program that raises on call after call must not be traced on each of them.
            self._raised += 1
            self._next_search = region.calls + 2 ** (self._raised - 1)
            answer = eager()
            self._raised = self._next_search = 0
            if not self._deserves_patience() or located:
                self._give_way(call, outcome)
            self._blocked_calls.append(self._region.calls)
            return answer
        self._give_way(call, outcome)
        return _USE_EAGER if region.split is None else _USE_SPLIT

    def _deserves_patience(self) -> bool:
        """Set-up that comes again, as for each new length, is followed by calls that need none."""
        blocked = self._blocked_calls
        is_lasting = self._region.calls - 1 in blocked or len(blocked) >= _MOST_SET_UPS
        return bool(self._region.trusted or self.pending) and not is_lasting

    def _observe_first(self, call: Any, eager: Callable[[], Any]) -> Any:
        """Eager answers first. Whatever the program sets up on first use then no longer stands in the trace."""
        arguments = Snapshot([value for value in (*call[1], *call[2].values()) if not callable(value)])
        answer = eager()
        changes = arguments.changes()
        undo(changes)
        try:
            outcome = self._run_search(call)
        finally:
            redo(changes)
        if isinstance(outcome, Blocked) and outcome.obstacle.cause is not Cause.NOT_A_COMPILE_BUG:
            self._give_way(call, outcome)
        return answer

    def _run_search(self, call: Any, obstacle: Obstacle | None = None) -> Outcome:
        self.has_searched = True
        self._context.learning_steps += 1
        outcome = self._search.run(call, obstacle, self._deserves_patience())
        if isinstance(outcome, Variant):
            self.pending.insert(0, outcome)
            if not self._region.is_root:
                outcome.owners = set()
            self._publish(outcome)
        elif not isinstance(outcome, Blocked):
            self._region.is_settled = not self._region.is_root or self._setbacks >= _MOST_SETBACKS
            self._setbacks += 1
        return outcome

    # Checks

    def _check(self, variant: Variant, call: Any, eager: Callable[[], Any], just_compiled: bool = False) -> Any:
        """Eager's answer, or why the variant does not serve this call."""
        context = self._context
        if not context.verify or variant.communicates:
            reason = "verify is off" if not context.verify else "a trial would communicate with other ranks"
            return self._use_unchecked(variant, call, reason)
        with quiet():
            try:
                check = variant.trial(*call)
            except CannotTakeBack as reason:
                check = reason  # type: ignore[assignment]
            if isinstance(check, CallCheck):
                with random_streams_kept():
                    verdict = self._check_graph(variant, check, call, just_compiled)
        if isinstance(check, CannotTakeBack):
            return self._use_unchecked(variant, call, str(check))
        if isinstance(check, NoAnswer):
            if check is MISSED:
                self.note_miss(variant)
            return check
        context.learning_steps += 1
        self._last_check = self._region.calls
        if verdict is not None and verdict.failure:
            # Compiled on these inputs, the fault shows to the search that contains it.
            self._retire(variant)
            self._search.distrust, self._setbacks = True, self._setbacks + 1
            return NoAnswer.UNFIT
        answer = eager()
        mismatch = check.compare(answer, variant.emitted_to)
        variant.emitted_to = []
        if mismatch is None:
            self._passed(variant, check, verdict, call)
        elif mismatch.may_be_lazy_setup and variant.doubts < _MOST_DOUBTS:
            variant.doubts += 1
        else:
            self._retire(variant, withdraw=True)
            if variant.asked_if_compiling and EAGER_BRANCHES not in variant.findings:
                self._ledger.carry([EAGER_BRANCHES])
            else:
                self._suspect = mismatch
        return answer

    def _check_graph(self, variant: Variant, check: CallCheck, call: Any, just_compiled: bool) -> Verdict | None:
        graph, compiled = variant.graph, variant.compiled
        assert graph is not None and compiled is not None
        if just_compiled or not check.inputs:
            return compiled.verdict
        is_only_a_new_layer = (
            variant.trusted and variant.owners is not None and owners_of(*call[:2]) not in variant.owners
        )
        if is_only_a_new_layer and not graph.needs_check(check.inputs):
            return None
        return check_graph(graph.graph, graph.compiled, check.inputs, eager_random=self._context.backend.eager_random)

    def _passed(self, variant: Variant, check: CallCheck, verdict: Verdict | None, call: Any) -> None:
        variant.checks += 1
        unchecked = verdict.unchecked if verdict else ()
        is_weak = verdict is not None and not verdict.conclusive and variant.checks < _MOST_INCONCLUSIVE_CHECKS
        if variant.graph is not None and check.inputs and verdict is not None:
            if not variant.graph.watch_zeros(check.inputs if is_weak else None) and is_weak:
                return
            variant.graph.checked(check.inputs, first=not variant.trusted)
        evidence = (CHECKED, *(verdict.checked if verdict else ()))
        self._ledger.checked.update(dict.fromkeys(evidence))
        self._ledger.unchecked.update(dict.fromkeys(unchecked))
        if variant.owners is not None:
            variant.owners.add(owners_of(*call[:2]))
        self._trust(variant, f"call {self._context.calls} agreed with eager")
        self._region.served(variant, *call[1:])

    def _use_unchecked(self, variant: Variant, call: Any, reason: str) -> Any:
        variant.owners = None
        answer = variant(*call)
        if answer is MISSED:
            self.note_miss(variant)
        elif type(answer) is not NoAnswer:
            self._ledger.unchecked[f"the whole call against eager, as {reason}"] = None
            self._trust(variant, None)
        return answer

    def _trust(self, variant: Variant, evidence: str | None) -> None:
        if variant.trusted:
            return
        variant.trusted = True
        self.pending = [other for other in self.pending if other is not variant]
        self._region.trusted = [variant, *self._region.trusted]
        for finding in self._publish(variant):
            finding.evidence = tuple(dict.fromkeys([*finding.evidence, *filter(None, [evidence])]))[:4]

    def _publish(self, variant: Variant) -> list[Finding]:
        ledger, compiled = self._ledger, variant.compiled
        assert compiled is not None
        ledger.accept(self._region.name, [*variant.findings, *compiled.entries])
        findings = [ledger.note_finding(entry, finding) for entry, finding in variant.findings.items()]
        findings += [ledger.note_finding((f.cause, f.file, f.line, f.repair), f) for f in compiled.findings]
        ledger.commit()
        return findings

    def _retire(self, variant: Variant, withdraw: bool = False) -> None:
        self.pending = [other for other in self.pending if other is not variant]
        self._region.trusted = [other for other in self._region.trusted if other is not variant]
        if withdraw:
            kept = {entry for other in (*self.pending, *self._region.trusted) for entry in other.findings}
            for entry in variant.findings.keys() - kept:
                self._ledger.withdraw(entry)

    def _locate(self, call: Any, eager: Callable[[], Any]) -> Any:
        """After a failed call check: find the first line at which the trace and eager part."""
        mismatch, self._suspect = self._suspect, None
        assert mismatch is not None
        self._context.learning_steps += 1
        self._setbacks += 1
        locator = Locator()
        self._search.survey(call, locator)
        answer, frames = locator.follow(eager)
        obstacle = Obstacle(Cause.WRONG_RESULT, f"traced, {mismatch.message}", frames)
        if frames and self._setbacks <= 2:
            self._located = obstacle
        else:
            self._give_way(call, Blocked(obstacle, Attempt([], self._search.memory)))
        return answer

    # Misses

    def note_miss(self, variant: Variant) -> None:
        self._context.misses += 1
        miss = variant.last_miss
        entry = variant.blame(miss) if miss else None
        if miss is None or entry is None:
            return
        self._misses[entry] += 1
        if miss.final:
            self._retire(variant)
            if self._misses[entry] > _MISSES_BEFORE_JUDGING:
                self._search.reject(entry)
        elif self._misses[entry] >= max(_MISSES_BEFORE_JUDGING, _TOLERABLE_MISS_RATE * self._region.calls):
            self._stop_assuming(entry, "it missed too often")

    def _stop_assuming(self, entry: Entry, why: str) -> None:
        self._search.memory.refused.add((entry.repair, entry.site))
        for variant in [*self.pending, *self._region.trusted]:
            if entry in variant.assumptions:
                self._retire(variant)
        finding = self._ledger.findings.get(entry)
        place = f"{finding.file}:{finding.line}" if finding else entry.site
        self._ledger.notes[f"the assumption at {place} was given up: {why}"] = None
        self._ledger.withdraw(entry)

    def _graph_raised(self, missed: list[Variant]) -> Variant | None:
        return next((v for v in missed if isinstance(v.last_miss, Failed) and v.blame(v.last_miss) is None), None)

    def _after_a_graph_raised(self, variant: Variant, eager: Callable[[], Any]) -> Any:
        """Usually eager now raises the user's own error. If it does not, the variant is at fault."""
        answer = eager()
        self._retire(variant)
        self._setbacks += 1
        return answer

    # Limits

    def _has_room(self, call: Any, missed: list[Variant]) -> bool:
        region = self._region
        # Layers that share a region may each need a variant of their own.
        layers = {owners for variant in region.trusted for owners in variant.owners or ()}
        most = self._context.most_variants + min(max(len(layers) - 1, 0), _MOST_LAYERS)
        blamed = {entry for v in missed if v.last_miss and not v.last_miss.final and (entry := v.blame(v.last_miss))}
        for entry in blamed:
            self._relearnt[entry] += 1
            is_full = len(self.pending) + len(region.trusted) >= most
            if self._relearnt[entry] >= _MOST_VARIANTS_FOR_ONE_ASSUMPTION or is_full:
                self._stop_assuming(entry, "the program takes too many paths")
        if self._setbacks >= _MOST_SETBACKS:
            self._setback(call, "its variants keep failing")
            return False
        if len(self.pending) + len(region.trusted) >= most and self.pending:
            # No later call has fitted it.
            self._retire(self.pending[-1])
        variants = [*self.pending, *region.trusted]
        if len(variants) < most:
            return True
        guard = readable_path(variants[0].why_not(*call) or "an assumption").partition("  #")[0].strip()
        message = f"{len(variants)} variants do not cover the calls; the latest fails on {guard}"
        finding = replace(self._fences.finding_for(call[0]), cause=classify_guard(guard), message=message)
        finding.action = "stops compiling; calls that fit no variant run eager"
        self._ledger.note_finding((region.name, "limit"), finding)
        region.is_settled = True
        return False

    def _setback(self, call: Any, message: str) -> Any:
        self._setbacks += 2
        if self._setbacks >= _MOST_SETBACKS // 2:
            obstacle = Obstacle(Cause.RECOMPILE_PYTHON_VALUE, message, ())
            self._give_way(call, Blocked(obstacle, Attempt([], self._search.memory)))
        return _USE_EAGER

    def _give_way(self, call: Any, blocked: Blocked) -> None:
        obstacle = blocked.obstacle
        if self._context.fullgraph:
            frame = obstacle.frame
            place = f"{frame.file}:{frame.line}: {frame.text}" if frame else self._region.name
            lines = [f"one graph is out of reach at {place}", f"{obstacle.cause}: {obstacle.message}", *blocked.reasons]
            raise WeldError("\n  ".join(dict.fromkeys(lines)))
        self._context.learning_steps += 1
        self._fences.put_up(self._region, call[0], blocked)
        self._ledger.commit()


_USE_EAGER, _USE_SPLIT = object(), object()
