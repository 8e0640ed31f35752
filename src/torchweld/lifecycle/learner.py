"""What a region does with a call that no variant serves: observe, search, check, or split."""

import gc
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from torchweld.cache.program_cache import ProgramCache
from torchweld.causes import Cause, classify_guard
from torchweld.causes.advice import RECOMPILES, WRONG_RESULT
from torchweld.errors import PlanError, WeldError
from torchweld.host.dynamo.places import users_frame
from torchweld.host.dynamo.tracer import (
    RecompileError,
    RecompileLimitError,
    can_trace,
    raises_at_recompile_limit,
    raises_on_recompile,
)
from torchweld.host.eager.backward import values_in_history
from torchweld.host.eager.devices import is_capturing, is_out_of_memory
from torchweld.host.eager.modes import is_symbolic_tracing, stance
from torchweld.host.eager.tensors import tensors_in
from torchweld.internal import is_strict
from torchweld.lifecycle.arrivals import Arrivals
from torchweld.lifecycle.calls import OpenCall
from torchweld.lifecycle.checking import Checker
from torchweld.lifecycle.differences import difference
from torchweld.lifecycle.keeping import Keeping
from torchweld.lifecycle.misses import Misses
from torchweld.lifecycle.states import RegionState, VariantState, may_move
from torchweld.lifecycle.variants import TrackedVariant, Variants
from torchweld.log import log
from torchweld.observe.copies import undo
from torchweld.observe.snapshot import Snapshot
from torchweld.observe.streams import RandomState
from torchweld.policy import POLICY
from torchweld.repairs import LAST_RESORT
from torchweld.repairs.contract import Obstacle, finding_at
from torchweld.runtime.calls import Answerer, Call
from torchweld.runtime.misses import Failed
from torchweld.runtime.region import UNANSWERED, Region, Route
from torchweld.runtime.variant import MISSED, NoAnswer
from torchweld.search.context import Context
from torchweld.search.names import Names
from torchweld.search.recompiles import GuardFinder, nearest_failure, without_place
from torchweld.search.results import Blocked, NoRoom, TooSmall, Traced
from torchweld.search.search import Search
from torchweld.splitting.block_calls import watch_for_blocks
from torchweld.splitting.layers import Layers
from torchweld.splitting.splitter import Splitter, finding_for
from torchweld.verify.call_check import Mismatch
from torchweld.verify.locate import Locator


class Turn:
    """Compiling touches process-wide state, so one thread learns while the others run eager."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Turn, "lock", threading.RLock()))


def _may_learn() -> bool:
    return can_trace() and not is_symbolic_tracing() and stance() != "eager_on_recompile" and not is_capturing()


class Learner:
    """A region's slow path. The user's code runs for real at most once a call, by way of its ``OpenCall``."""

    def __init__(
        self, name: str, context: Context, splitter: Splitter, cache: ProgramCache | None, is_root: bool
    ) -> None:
        self.name = name
        self.state = RegionState.NEW
        self.region: Region[TrackedVariant] = Region(self, has_spot_checks=bool(context.spot_check_every))
        self.variants = Variants(name, self.region, context.ledger)
        self._context = context
        self._splitter = splitter
        self._is_root = is_root
        self._search = Search(context, name, is_root)
        self._checker = Checker(self.variants, context, self._give_up)
        self._misses = Misses(name, self.variants, self._search, context)
        self.arrivals = Arrivals(name, self.variants, self._search, context)
        self._keeping = None if cache is None else Keeping(name, cache, self._search, context)
        if self._keeping is not None:
            self.variants.on_move = self._keeping.has_moved
        self._setbacks = 0
        self._blocked_calls: list[int] = []
        self._wrong_trace: Mismatch | Obstacle | None = None
        """After a failed check, what differed. One call later, the line at which it did."""
        self._last_check = 0
        self._raised_in_a_row = 0
        self._searches_without_room = 0
        self._next_search = 0

    def _move(self, state: RegionState, split: Answerer | None = None) -> None:
        if may_move(self.state, state):
            self.state = state
            self.region.split = split
            self.region.is_learning = state.is_learning
            for variant in () if state.is_learning else self.variants.compiling:
                self.variants.retire(variant, is_at_fault=False)

    # What the region asks

    def is_spot_check_due(self) -> bool:
        return not self._context.frozen and self.region.calls - self._last_check >= self._context.spot_check_every

    def may_check_again(self, variant: TrackedVariant) -> bool:
        """Asked of a variant whose next check is due. Where none can run now, it serves on."""
        if self._context.frozen or self._checker.why_not(variant) or not _may_learn():
            variant.postpone_next_check()
        return variant.calls >= variant.next_check

    def note_miss(self, variant: TrackedVariant) -> None:
        self._misses.note(variant, self.region.calls)

    def answer(self, call: Call, route: Route[TrackedVariant], due: list[TrackedVariant]) -> object:
        open_call = OpenCall(call, route, missed=[variant for variant in route if variant])
        has_checks = bool(due or self.variants.pending or self.variants.compiling)
        if stance() == "fail_on_recompile" and self.state is not RegionState.NEW and not (has_checks or route):
            raise RuntimeError(f"Detected recompile of {self.name} when the stance is 'fail_on_recompile'")
        lock = Turn.lock
        if not _may_learn() or (self._context.frozen and not has_checks) or not lock.acquire(blocking=False):
            return UNANSWERED
        try:
            if self.state is RegionState.NEW:
                self._begin(call)
            self.arrivals.collect()
            if not (due or self.variants.pending) and self._awaits_the_worker(call):
                return UNANSWERED
            return self._learn_within_memory(open_call, due) if due or self.state.is_learning else UNANSWERED
        except Exception as error:
            if open_call.has_raised or isinstance(error, (WeldError, PlanError, RecompileError, RecompileLimitError)):
                raise
            # The job goes on. Nothing is learnt from the failure, so it reaches no finding and no plan.
            self._context.ledger.note_internal_error(self.name, error)
            if is_strict():
                raise
            self._give_up("torchweld itself failed")
            return open_call.answers[0] if open_call.answers else UNANSWERED
        finally:
            lock.release()

    def _awaits_the_worker(self, call: Call) -> bool:
        is_expected = self.arrivals.expects(call)
        # Such a call is not a steady one, and must not start the race.
        self._context.learning_steps += is_expected
        return is_expected

    def _begin(self, call: Call) -> None:
        """Split without a trace, where the plan or an outer region has shown that it must be."""
        context = self._context
        self.variants.names = Names.of(call.fn)
        if self._is_root:
            context.layers = Layers.of(call, context.regional)
        if self._keeping is not None:
            if self._is_root:
                context.ledger.keep_in(self._keeping.cache.entries(), self._keeping.cache.keep_entries)
            elif self._keeping.cache.is_too_small(self.name):
                self._move(RegionState.SETTLED)
                return
        may_split = not context.fullgraph and (LAST_RESORT, None) not in context.refused
        if may_split and (lines := self._splitter.known_lines(call)) is not None:
            self._split_at(call, lines)

    def _learn_within_memory(self, open_call: OpenCall, due: list[TrackedVariant]) -> object:
        """Some programs fit in memory only once they are compiled, as long flex attention does."""
        before = Snapshot(tuple(open_call.call))
        streams = RandomState()
        context = self._context
        size = sum(tensor.numel() for tensor in tensors_in(open_call.call[1:]))
        if self._is_root:
            context.eager_is_too_large = size >= context.too_large_from
        try:
            return self._learn(open_call, due)
        except RuntimeError as error:
            if not is_out_of_memory(error) or before.written_tensors() or self._context.eager_is_too_large:
                raise
            # Eager's writes are on no list. They are undone only where all can be seen, and all are its own.
            changes = before.changes()
            if not before.is_complete or (changes and threading.active_count() > 1):
                raise
        undo(changes)
        streams.restore()
        open_call.has_raised = False
        self._move(RegionState.LEARNING)
        self._next_search = 0
        return self._learn_unchecked(open_call, due, size if self._is_root else 0)

    def _learn_unchecked(self, open_call: OpenCall, due: list[TrackedVariant], size: int) -> object:
        """A call that does not fit when compiled either, as in a search for the batch size, changes nothing."""
        context = self._context
        earlier = self.variants.all()
        restore_ledger = context.ledger.checkpoint()
        context.eager_is_too_large = True
        try:
            answer = self._learn(open_call, due)
        finally:
            context.eager_is_too_large = bool(open_call.answers)
            for variant in self.variants.all():
                if not open_call.answers and variant not in earlier:
                    self.variants.reject(variant)
        if open_call.answers:
            context.too_large_from = size
        elif not self.state.is_learning:
            context.undo_split = context.undo_split or restore_ledger
        return answer

    def _learn(self, open_call: OpenCall, due: list[TrackedVariant]) -> object:
        call = open_call.call
        for variant in [*due, *self.variants.pending]:
            if type(answer := self._check(variant, open_call)) is not NoAnswer:
                return answer
        if self._context.frozen or not self.state.is_learning or self._awaits_the_worker(call):
            return UNANSWERED
        if self.state is RegionState.NEW and self._context.calls == 1:
            return self._observe_first(open_call)
        if isinstance(self._wrong_trace, Mismatch):
            return self._locate(open_call, self._wrong_trace)
        for variant in open_call.missed:
            if isinstance(variant.last_miss, Failed) and variant.blamed_entry() is None:
                # Usually eager now raises the user's own error. If it does not, the variant is at fault.
                answer = open_call.eager()
                self.variants.retire(variant)
                self._setbacks += 1
                return answer
        if self.region.calls < self._next_search or not self._has_room(open_call):
            return UNANSWERED

        if raises_on_recompile() and self.region.serving and not open_call.missed:
            guard = self.variants.names.in_guard(self.region.serving[0].failed_guard(call) or "a guard")
            raise RecompileError(f"Recompiling {self.name}, triggered by: {guard}")
        located = self._wrong_trace
        self._wrong_trace = None
        result = self._run_search(call, located)
        if isinstance(result, Blocked):
            return self._after_a_blocked_search(open_call, result, is_final=located is not None)
        if isinstance(result, NoRoom):
            return open_call.eager()
        if result is not None and result.state is VariantState.PENDING:
            if type(answer := self._check(result, open_call, just_compiled=not result.is_loaded)) is not NoAnswer:
                return answer
            if result.is_loaded:
                # It was made for another path, or other sizes, than this call has.
                return UNANSWERED
            self.variants.retire(result)
            self._serious_setback(call, "a variant does not fit the very call that it was compiled for")
        return UNANSWERED

    # Searches

    def _observe_first(self, open_call: OpenCall) -> object:
        """Eager answers first. Whatever the program sets up on first use then no longer stands in the trace."""
        call = open_call.call
        given = call.args, call.kwargs
        arguments = Snapshot([given], enters_callables=False)
        answer, block_call = watch_for_blocks(open_call.eager, self._context.layers.blocks_near(call))
        if block_call is not None:
            self._split(call, block_call)
            return answer
        # A search runs the graph and its backward. Now it would hold a second set of activations beside the answer's,
        # and on the next call a second set of gradients.
        activations, gradients = values_in_history(answer, given)
        if not self._context.fullgraph and activations > max(POLICY.most_activations_beside_a_search, gradients):
            return answer
        result = self._run_search(Call(call.fn, *arguments.as_it_was(given)))
        if isinstance(result, Blocked) and result.obstacle.cause is not Cause.NOT_A_COMPILE_BUG:
            self._split(call, result.obstacle, result.reasons)
        return answer

    def _run_search(self, call: Call, obstacle: Obstacle | None = None) -> TrackedVariant | Blocked | NoRoom | None:
        self._move(RegionState.LEARNING)
        self._context.learning_steps += 1
        why = self.variants.why_none_serves(call)
        keeping = self._keeping
        may_load = obstacle is None and not self._search.distrusts_backend
        if keeping is not None and may_load and (loaded := keeping.load(call)) is not None:
            return self._added(loaded, call, why)
        result = self._search.run(call, obstacle, leaves_set_up=self._may_be_set_up())
        if isinstance(result, Traced):
            variant = TrackedVariant(result, self._search.job)
            self._search.job = None
            if keeping is not None:
                keeping.pack(variant, call)
            return self._added(variant, call, why)
        if isinstance(result, NoRoom):
            self._searches_without_room += 1
            self._next_search = self.region.calls + POLICY.calls_until_next_search(self._searches_without_room)
            log.debug("%s: the search ran out of memory, and is put off", self.name)
            if self._searches_without_room > 1:
                self._context.ledger.note(f"a search in {self.name} ran out of memory; eager answers until one fits")
            # The failure's traceback holds what the search had allocated, in a cycle.
            gc.collect()
        if isinstance(result, TooSmall):
            if keeping is not None and not (self._is_root or self.variants.all()):
                keeping.cache.note_too_small(self.name, result.modules)
            if not self._is_root or self._setbacks >= POLICY.most_setbacks:
                self._move(RegionState.SETTLED)
            self._setbacks += 1
            return None
        return result

    def _added(self, variant: TrackedVariant, call: Call, why: str) -> TrackedVariant:
        variant.owners = None if self._is_root else set()
        self.variants.add(variant, call, why, self._context.calls)
        return variant

    def _after_a_blocked_search(self, open_call: OpenCall, blocked: Blocked, is_final: bool) -> object:
        may_raise = blocked.obstacle.cause is Cause.NOT_A_COMPILE_BUG or self._context.fullgraph
        if blocked.obstacle.is_a_block or not (may_raise or self._may_be_set_up()):
            self._split(open_call.call, blocked.obstacle, blocked.reasons)
            return UNANSWERED
        # Eager shows whether the program raises here. If it does, these two keep their new values.
        self._raised_in_a_row += 1
        self._next_search = self.region.calls + POLICY.calls_until_next_search(self._raised_in_a_row)
        answer = open_call.eager()
        self._raised_in_a_row = self._next_search = 0
        if is_final or not self._may_be_set_up():
            self._split(open_call.call, blocked.obstacle, blocked.reasons)
        self._blocked_calls.append(self.region.calls)
        return answer

    def _may_be_set_up(self) -> bool:
        """Only a region that has compiled before is given the benefit of the doubt."""
        return bool(self.variants.all()) and POLICY.may_be_set_up(self.region.calls, self._blocked_calls)

    # Checks

    def _check(self, variant: TrackedVariant, open_call: OpenCall, just_compiled: bool = False) -> object:
        result = self._checker.check(variant, open_call, just_compiled)
        is_untried = variant.is_loaded and (variant.state is VariantState.PENDING or result.is_brief)
        if result.answer is MISSED:
            open_call.missed.append(variant)
            self.note_miss(variant)
        elif is_untried and (result.backend_is_wrong or result.mismatch):
            # Something that no guard holds has changed since it was saved. That says nothing against a new trace.
            self._context.ledger.note_unused_entries({str(variant.entry): "is stale, as it fails its check"})
            self.variants.reject(variant)
        elif self.state.is_learning and (successor := self.arrivals.with_strides(variant, result.restride)):
            self.variants.retire(variant)
            self._added(successor, open_call.call, "it replaces one whose results had other strides than eager's")
        elif result.backend_is_wrong:
            # Compiled anew on these inputs, the fault shows to the search that contains it.
            self.variants.retire(variant)
            self._search.distrusts_backend = True
            self._setbacks += 1
        elif result.needs_its_trace and variant.offloaded_graph is not None:
            self.variants.retire(variant)
            self._search.offloading.refusals[variant.offloaded_graph] = "its backward raises"
        elif result.mismatch is not None:
            log.debug("%s: a variant failed its check: %s", self.name, result.mismatch.message)
            self.variants.reject(variant)
            if variant.traced.if_wrong is not None:
                self._context.ledger.carry([variant.traced.if_wrong])
            else:
                self._wrong_trace = result.mismatch
        elif type(result.answer) is not NoAnswer:
            self._last_check = self.region.calls
            variant.calls += 1
            variant.checked_calls += self._checker.why_not(variant) is None
            variant.postpone_next_check()
            if self._keeping is not None:
                self._keeping.was_checked(variant)
            if variant.traced.speculation.assumptions:
                self.region.prefer(variant, open_call.call)
        return result.answer

    def _locate(self, open_call: OpenCall, mismatch: Mismatch) -> object:
        """After a failed call check: find the first line at which the trace and eager part."""
        self._context.learning_steps += 1
        locator = Locator()
        self._search.survey(open_call.call, locator)
        answer, frames = locator.follow(open_call.eager)
        self._setbacks += 1
        obstacle = Obstacle(Cause.WRONG_RESULT, f"traced, {mismatch.message}", frames, under_torch_compile=WRONG_RESULT)
        self._wrong_trace = obstacle if frames and self._setbacks <= POLICY.most_setbacks_to_repair else None
        if self._wrong_trace is None:
            self._split(open_call.call, obstacle)
        return answer

    # Limits

    def _has_room(self, open_call: OpenCall) -> bool:
        variants = self.variants
        layers = {owners for variant in self.region.serving for owners in variant.owners or ()}
        room = POLICY.room_for_variants(self._context.most_variants, len(layers))
        self._misses.before_a_search(open_call.missed, room)
        if self._setbacks >= POLICY.most_setbacks:
            self._serious_setback(open_call.call, "its variants keep failing")
            return False
        if len(variants.all()) >= room:
            self.arrivals.drop_one_seen_once()
        if len(variants.all()) >= room and self.arrivals.under_way():
            return False
        if len(variants.all()) >= room and variants.pending:
            # No later call has fitted it.
            variants.retire(variants.pending[-1], is_at_fault=False)
        if len(variants.all()) < room:
            return True
        self._at_the_recompile_limit(open_call.call)
        return False

    def _at_the_recompile_limit(self, call: Call) -> None:
        """Leave a line that reads a changing value to Python, since what is round it may need no more variants.

        Sizes reach every line, so a split over them would only multiply the variants.
        """
        context = self._context
        variants = self.variants.all()
        failed = nearest_failure([variant.failed_guard(call) or "an assumption" for variant in variants])
        cause = classify_guard(without_place(failed))
        why = difference(self.variants.names.in_guard(failed), {}, {})
        message = f"{len(variants)} variants do not cover the calls; for the nearest, {why}"
        log.debug("%s: %s", self.name, message)
        if raises_at_recompile_limit():
            raise RecompileLimitError(f"{self.name} has reached its recompile limit: {message}")
        self._search.survey(call, finder := GuardFinder(failed))
        may_split = context.splits_over_recompiles < POLICY.most_splits_over_recompiles
        if context.fullgraph or (finder.frames and may_split and cause is not Cause.RECOMPILE_SHAPE):
            context.splits_over_recompiles += 1
            self._split(call, Obstacle(cause, message, finder.frames, under_torch_compile=RECOMPILES))
            return
        action = "stops compiling; calls that fit no variant run eager"
        finding = finding_at(users_frame(finder.frames), cause, message, None, action)
        if finding.file is None:
            finding = replace(finding_for(call.fn), cause=cause, message=message, action=action)
        context.ledger.note_finding((self.name, "limit"), finding)
        self._move(RegionState.SETTLED)

    def _serious_setback(self, call: Call, message: str) -> None:
        self._setbacks += 2
        if 2 * self._setbacks >= POLICY.most_setbacks:
            self._split(call, Obstacle(Cause.RECOMPILE_PYTHON_VALUE, message, ()))

    # Ends

    def _split(self, call: Call, obstacle: Obstacle, reasons: Sequence[str] = ()) -> None:
        obstacle = replace(obstacle, message=self.variants.names.in_message(obstacle.message))
        if self._context.fullgraph and not obstacle.is_a_block:
            frame = obstacle.frame
            place = f"{frame.file}:{frame.line}: {frame.text}" if frame else self.name
            lines = [f"one graph is out of reach at {place}", f"{obstacle.cause}: {obstacle.message}", *reasons]
            raise WeldError("\n  ".join(dict.fromkeys(lines)))
        self._context.learning_steps += 1
        if obstacle.needs_eager:
            self._give_up(obstacle.message)
            return
        log.debug("%s: splitting, as %s", self.name, obstacle.message)
        self._split_at(call, self._splitter.lines_for(self.name, call, obstacle))
        self._splitter.report(call, obstacle, reasons, self._is_root, self.state is RegionState.SPLIT)
        self._context.ledger.commit()

    def _split_at(self, call: Call, lines: frozenset[int]) -> None:
        split = self._splitter.split(call.fn, lines, self._is_root)
        self._move(RegionState.SPLIT if split else RegionState.SETTLED, split)

    def _give_up(self, why: str) -> None:
        log.debug("%s runs eager, as %s", self.name, why)
        self._move(RegionState.EAGER)
        self.variants.retire_all()
        self._context.ledger.note(f"{self.name} runs eager, as {why}")
