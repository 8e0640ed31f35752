"""Putting a variant through its checks on one call, which eager answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from torchweld.cache.passed_checks import with_one_more
from torchweld.host.dynamo.tracer import quiet
from torchweld.host.eager.devices import devices_of, is_out_of_memory
from torchweld.host.eager.tensors import is_leaf
from torchweld.internal import is_our_bug
from torchweld.lifecycle.brief_check import BriefCheck
from torchweld.lifecycle.calls import OpenCall
from torchweld.lifecycle.trial import run_trial
from torchweld.lifecycle.variants import TrackedVariant, Variants
from torchweld.observe.streams import random_streams_kept
from torchweld.policy import POLICY
from torchweld.rank import is_distributed
from torchweld.runtime.autograd import double_backward
from torchweld.runtime.calls import Call, Values
from torchweld.runtime.variant import UNFIT, NoAnswer, owners_of
from torchweld.search.context import Context
from torchweld.verify.call_check import CHECKED, CallCheck, CannotTakeBack, Mismatch
from torchweld.verify.gradient_sums import are_large
from torchweld.verify.graph_check import Verdict, check_graph
from torchweld.verify.strides import Strides


@dataclass(frozen=True)
class CheckResult:
    answer: object
    """The call's result, or why the variant does not serve it."""
    mismatch: Mismatch | None = None
    """The trace is wrong."""
    backend_is_wrong: bool = False
    needs_its_trace: bool = False
    """What a worker compiled has a fault that only a repair can mend, inside the trace."""
    restride: Mapping[int, Strides] = field(default_factory=dict)
    """Where the backend is wrong in its strides alone: eager's, by output."""
    is_brief: bool = False


@dataclass(frozen=True)
class Checker:
    variants: Variants
    context: Context
    give_up: Callable[[str], None]
    """Has the region run eager from now on, for a reason."""

    def check(self, variant: TrackedVariant, open_call: OpenCall, just_compiled: bool) -> CheckResult:
        if reason := self.why_not(variant):
            return self._use_unchecked(variant, open_call, reason)
        graph = variant.traced.graph
        trial: CallCheck | NoAnswer | Exception
        verdict = None
        brief = BriefCheck(variant, self.context.backend)
        with quiet(), random_streams_kept():
            try:
                trial = run_trial(variant, open_call.call, brief.code_for)
                if isinstance(trial, CallCheck) and not brief.applies:
                    verdict = self._check_graph(variant, trial.inputs, open_call.call, just_compiled)
            except Exception as error:
                if is_our_bug(error):
                    raise
                trial = error.with_traceback(None)
        if brief.has_raised(trial):
            variant.may_check_briefly = False
            return self.check(variant, open_call, just_compiled)
        if isinstance(trial, CannotTakeBack):
            return self._use_unchecked(variant, open_call, str(trial))
        if isinstance(trial, NoAnswer):
            return CheckResult(trial)
        if variant.state.serves and isinstance(trial, Exception) and is_out_of_memory(trial):
            # That says nothing against a variant which has passed before.
            graph.novelty.stop_watching()
            return CheckResult(open_call.through(variant))
        self.context.learning_steps += 1
        if isinstance(trial, Exception) and is_out_of_memory(trial):
            return self._without_room(variant, open_call)
        if isinstance(trial, Exception):
            return CheckResult(open_call.eager(), Mismatch(f"the call raises {type(trial).__name__}: {trial}"))
        if verdict is not None and verdict.failure:
            return CheckResult(UNFIT, backend_is_wrong=True, restride=verdict.restride)
        if verdict and verdict.backward_raises and variant.traced.kernels and variant.offloaded_graph is not None:
            return CheckResult(UNFIT, needs_its_trace=True)

        answer = open_call.eager()
        mismatch = trial.compare(answer)
        if not graph.has_double_backward:
            double_backward.notice(answer, lambda: self.give_up("its backward needs eager's own autograd graph"))
        variant.may_check_briefly = False
        if mismatch is None:
            self._passed(variant, trial.inputs, verdict, open_call.call)
            if brief.applies:
                brief.has_passed(trial.inputs, self.context.ledger)
        elif brief.has_run_the_code:
            # Rounding may be all that differs. The next call brings the full checks, which can tell.
            return CheckResult(answer)
        elif mismatch.may_be_lazy_setup and variant.doubts < POLICY.most_doubts:
            variant.doubts += 1
            return CheckResult(answer)
        return CheckResult(answer, mismatch, is_brief=brief.applies)

    def _without_room(self, variant: TrackedVariant, open_call: OpenCall) -> CheckResult:
        """The variant waits for a call with room for its check. The learner sees to it if eager has none."""
        variant.checks_without_room += 1
        if variant.checks_without_room > POLICY.most_checks_without_room:
            return self._use_unchecked(variant, open_call, "the check runs out of memory")
        return CheckResult(open_call.eager())

    def why_not(self, variant: TrackedVariant) -> str | None:
        """Why no check of it can run."""
        if not self.context.verify:
            return "verify is off"
        if self.context.eager_is_too_large or (variant.traced.runs_only_once and not is_distributed()):
            return "eager runs out of memory"
        return "a trial would communicate with other ranks" if variant.traced.runs_only_once else None

    def _use_unchecked(self, variant: TrackedVariant, open_call: OpenCall, reason: str) -> CheckResult:
        variant.owners = None
        variant.traced.graph.novelty.stop_watching()
        answer = open_call.through(variant)
        if type(answer) is not NoAnswer:
            self.context.ledger.unchecked[f"the whole call against eager, as {reason}"] = None
            self.variants.let_serve(variant, None)
        return CheckResult(answer)

    def _check_graph(self, variant: TrackedVariant, inputs: Values, call: Call, just_compiled: bool) -> Verdict | None:
        graph, compiled = variant.traced.graph, variant.traced.compiled
        first = compiled.verdict
        # The variant's first check on a later call brings the sizes that it was checked with when it was compiled.
        is_repeat = first is not None and first.conclusive and not (variant.state.serves or graph.novelty.takes_numbers)
        awaits_a_replay = self._awaits_a_replay(variant, inputs)
        # Code from the cache of a planned program has run before, so the first check is enough.
        is_known = is_repeat and self.context.ledger.is_replay and compiled.is_from_cache
        if (just_compiled and not (first and first.had_no_room)) or (is_known and not awaits_a_replay):
            return first
        is_new_layer = variant.owners is not None and owners_of(call.fn, call.args) not in variant.owners
        if variant.state.serves and is_new_layer and not graph.novelty.needs_check(inputs):
            return None
        variant.graph_checks += 1
        backend = self.context.backend
        check = partial(check_graph, eager_random=backend.eager_random, tolerance=backend.tolerance)
        if first is None or not (is_repeat and _has_large_gradients(inputs)):
            return check(graph.graph, graph.compiled, inputs)
        # Another backward would hold a second set of the gradients that are waiting for the optimizer.
        verdict = check(graph.graph, graph.compiled, inputs, backward=False)
        return replace(verdict, checked=first.checked, unchecked=(*first.unchecked, *verdict.unchecked))

    def _awaits_a_replay(self, variant: TrackedVariant, inputs: Values) -> bool:
        is_early = variant.graph_checks < POLICY.runs_until_a_replay
        return is_early and self.context.backend.asks_for_cuda_graphs and bool(devices_of(inputs))

    def _passed(self, variant: TrackedVariant, inputs: Values, verdict: Verdict | None, call: Call) -> None:
        variant.checks += 1
        if self._awaits_a_replay(variant, inputs):
            return
        novelty = variant.traced.graph.novelty
        ledger = self.context.ledger
        if verdict is not None:
            is_weak = not verdict.conclusive and variant.checks < POLICY.most_inconclusive_checks
            if not novelty.watch_zeros(inputs if is_weak else ()) and is_weak:
                return
            novelty.note_check(inputs, is_first=not (variant.state.serves or variant.passed))
            if verdict.conclusive and self.context.keeps_variants:
                told = [*verdict.checked], [*verdict.unchecked]
                variant.passed = with_one_more(variant.passed, novelty, inputs, *told)
            ledger.largest_error = max(ledger.largest_error or 0.0, verdict.largest_error)
        ledger.checked.update(dict.fromkeys((CHECKED, *(verdict.checked if verdict else ()))))
        ledger.unchecked.update(dict.fromkeys(verdict.unchecked if verdict else ()))
        if variant.owners is not None:
            variant.owners.add(owners_of(call.fn, call.args))
        self.variants.let_serve(variant, f"call {self.context.calls} agreed with eager")


def _has_large_gradients(inputs: Values) -> bool:
    return are_large(v for v in inputs if isinstance(v, torch.Tensor) and is_leaf(v) and v.grad is not None)
