"""One trace of a call with the repairs listening, and the compile of the graph that it ends in."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType

import torch
from torch.fx import GraphModule

from torchweld import contain
from torchweld.host.dynamo import graph_inputs
from torchweld.host.dynamo.compile_budget import SymbolicBudget
from torchweld.host.dynamo.cursor import Declined, Extent
from torchweld.host.dynamo.graphs import example_value, module_path
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import is_infrastructure
from torchweld.host.dynamo.real_values import RealValues
from torchweld.host.dynamo.tracer import Captured, TraceFailure, Tracer
from torchweld.host.eager.collectives import HiddenCollective
from torchweld.host.eager.devices import is_out_of_memory
from torchweld.host.inductor.attempts import chain
from torchweld.internal import Signal
from torchweld.observe.journal import writes_undone
from torchweld.observe.streams import random_streams_kept
from torchweld.plan.entry import Entry
from torchweld.policy import POLICY
from torchweld.repairs import REPAIRS, STATIC_SIZES
from torchweld.repairs.contract import Attempt, TraceRequest
from torchweld.repairs.shared.aliases import Aliases
from torchweld.repairs.shared.backward_reads import BackwardReads
from torchweld.repairs.shared.handlers import ErrorHandlers
from torchweld.repairs.shared.stand_ins import StandIns
from torchweld.runtime.calls import Call, Function, Values
from torchweld.runtime.graph_call import Counts, GraphCall
from torchweld.runtime.stages import SavedStreams, StagedCall
from torchweld.search.context import Context
from torchweld.search.diagnosis import diagnose
from torchweld.search.effects import effects_of, with_history
from torchweld.search.results import Blocked, NoRoom, Retry, TooSmall, Traced, TraceResult


@dataclass(frozen=True)
class CompileRequest:
    graph: GraphModule
    examples: Values
    inputs: Values | None
    """None where nothing may be executed."""
    known: list[Entry]
    """The containments that earlier compiles have needed."""
    reconsider: Callable[[BaseException], None]
    """Is told of a crash, and raises if another trace may avoid it."""
    kernels: list[object]
    runs_only_once: bool
    is_entangled: bool
    """It writes to memory that several inputs share."""


Compile = Callable[[CompileRequest], contain.CompiledGraph]


class _Modules(Listener):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def code_to_trace(self, code: CodeType, namespace: dict[str, object]) -> None:
        if not is_infrastructure(code.co_filename):
            self.names.add(str(namespace.get("__name__")))


class _NotWorthCompiling(Signal):
    pass


class Trace:
    def __init__(
        self, request: TraceRequest, context: Context, budget: SymbolicBudget, backend: Compile | None
    ) -> None:
        """Without ``backend`` nothing is compiled."""
        self._request = request
        self._context = context
        self._budget = budget
        self._backend = backend
        self._built: tuple[GraphCall, contain.CompiledGraph] | None = None
        self._is_too_small = False
        self._modules = _Modules()
        self._wanted: tuple[Entry, ...] = ()
        """Entries with which the backend may succeed."""
        self._begin()

    def _begin(self) -> None:
        context = self._context
        self._attempt = Attempt(self._request, context.eager_is_too_large, may_split=not context.fullgraph)
        self._handlers = ErrorHandlers()
        self._repairs = [repair(self._attempt) for repair in REPAIRS]

    def run(self, tracer: Tracer, call: Call, *watchers: Listener) -> TraceResult:
        scope = StagedCall(*call).scope
        real_values = RealValues(writes_undone)

        def listeners() -> list[Listener]:
            """Dynamo asks again whenever it restarts its analysis."""
            self._attempt.take_back_draws()
            streams.restore()
            scope["prepared"].clear()
            self._wanted = ()
            self._begin()
            attempt = self._attempt
            first = [self._modules, StandIns(attempt, self._repairs), BackwardReads(), self._handlers]
            return [*first, *self._repairs, Aliases(attempt), attempt.footprint, *watchers]

        try:
            with random_streams_kept() as streams, self._context.backend.tracing(), ExitStack() as stack:
                stack.enter_context(self._budget.enforced())
                for repair in REPAIRS:
                    stack.enter_context(repair.while_tracing(self._request))
                captured = tracer.trace(scope, listeners, real_values, self._compile, self._attempt.settings)
        except TraceFailure as failure:
            has_no_room = real_values.ran_out_of_memory or any(map(is_out_of_memory, chain(failure.error)))
            # Where eager has none either, waiting is no use.
            if has_no_room and not self._context.eager_is_too_large:
                return NoRoom()
            return self._blocked(failure)
        finally:
            self._attempt.take_back_draws()
            self._context.ledger.found_stale(self._attempt.stale)
        return self._traced(captured, *self._built) if self._built else TooSmall(self._modules.names)

    def _blocked(self, failure: TraceFailure) -> Blocked | TooSmall:
        attempt = self._attempt
        obstacle = diagnose(failure.error, failure.frames, tuple(attempt.subclasses))
        if self._is_too_small:
            return TooSmall(self._modules.names)
        wanted = (STATIC_SIZES,) if self._budget.is_spent else self._wanted
        retry = Retry(is_among_python=False) if attempt.answered_like_python else Retry(wanted) if wanted else None
        culprit = attempt.refusal.entry if attempt.refusal else attempt.unfinished
        wrong_guess = culprit if culprit in attempt.guesses else None
        return Blocked(obstacle, attempt.findings.keys(), attempt.unfinished, attempt.refusal, retry, wrong_guess)

    def _traced(self, captured: Captured, graph: GraphCall, compiled: contain.CompiledGraph) -> Traced:
        attempt = self._attempt
        attempt.speculation.end_trace()
        draws = {"random": captured.draws_python_random, "torch": graph.effects.draws}
        if streams := [name for name in draws if draws[name]]:
            attempt.stages.append(SavedStreams(*streams))
        return Traced(
            captured,
            graph,
            compiled,
            tuple(attempt.stages),
            attempt.footprint,
            attempt.speculation,
            attempt.findings,
            attempt.patch_notes,
            attempt.runs_only_once,
            attempt.if_wrong,
            attempt.hints,
            attempt.kernels,
        ).with_code(compiled)

    def _compile(self, graph: GraphModule, examples: Values, inputs: Values) -> Function:
        if self._backend is None:
            raise self._too_small()
        attempt = self._attempt
        attempt.runs_only_once |= graph_inputs.communicates(graph, inputs)
        for repair in self._repairs:
            repair.prepare(graph)
        has_status = attempt.speculation.status is not None
        call = GraphCall(graph, inputs, has_status, self._context.tally, attempt.inner_backward)
        inputs = list(call.plain(inputs))
        operators = Counter(module_path(n) for n in graph.graph.nodes if n.args and torch.is_tensor(example_value(n)))
        may_fail = attempt.may_miss or has_status or graph_inputs.has_runtime_tests(graph)
        try:
            if not attempt.runs_only_once:
                call.effects, operators = effects_of(graph, inputs, may_fail, self._handlers.may_catch)
        except HiddenCollective:
            attempt.runs_only_once = True
        graph_inputs.forget_frames(graph)
        if attempt.may_miss:
            self._require_a_way_back(call, inputs)
        if not self._request.is_whole_program and operators.total() < POLICY.fewest_operators:
            raise self._too_small()

        known = [entry for entry in self._request.entries if entry.repair == contain.REPAIR_NAME]
        may_run = self._context.verify and not attempt.runs_only_once
        is_entangled = bool(call.effects.repointed or (call.effects.overlap and call.effects.overlap.exists))
        about = attempt.kernels, attempt.runs_only_once, is_entangled
        compiled = self._backend(
            CompileRequest(graph, examples, inputs if may_run else None, known, self._reconsider, *about)
        )
        if compiled.verdict is not None and compiled.verdict.backward_raises:
            self._withdraw_an_operator()
        call.needs_the_host = bool(may_fail or attempt.stages or attempt.opaque_operators)
        if call.effects.draws and self._context.backend.is_inductor and self._context.backend.calls_eagers_random:
            self._note_what_draws_cost(graph)
        call.counts = Counts(1, operators.total(), 0, attempt.opaque_operators, tuple(operators.items()))
        self._built = call, compiled
        return call.call if attempt.inner_backward is None else call.call_with_inner_backward

    def _note_what_draws_cost(self, graph: GraphModule) -> None:
        if graph_inputs.values_drawn(graph) >= POLICY.draws_worth_fusing:
            self._context.ledger.note(
                'eager draws the random numbers; options={"fallback_random": False} fuses the draws, which is likely '
                "to be faster and gives other numbers"
            )

    def _too_small(self) -> Signal:
        self._is_too_small = True
        return _NotWorthCompiling()

    def _require_a_way_back(self, call: GraphCall, inputs: Values) -> None:
        """After a miss eager answers, so all that the graph has done must be taken back."""
        attempt = self._attempt
        if attempt.runs_only_once or (call.effects.staged is None and with_history(inputs, call.effects.written)):
            missing = {repair.name for repair in REPAIRS if repair.can_miss}
            self._request.memory.refused |= {(name, None) for name in missing}
            entry = next(entry for entry in attempt.findings if entry.repair in missing)
            raise attempt.decline(entry, "a miss could not be taken back")

    def _withdraw_an_operator(self) -> None:
        makers = {repair.name for repair in REPAIRS if repair.makes_operators}
        for entry in self._attempt.findings:
            if entry.repair in makers and entry.get("span"):
                raise self._attempt.decline(entry, "torch cannot differentiate the operator", Extent.SITE)

    def _reconsider(self, error: BaseException) -> None:
        """The backend has failed. Another trace is cheaper than a search for its fault."""
        self._budget.lift()
        self._wanted = tuple(entry for repair in self._repairs for entry in repair.backend_failed(error))
        if self._wanted or self._budget.is_spent:
            raise Declined("the backend needs to know more")
