"""A region's variants, their states, and their findings in the program's ledger."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from torchweld.background.job import Job
from torchweld.cache.passed_checks import PassedChecks
from torchweld.cache.program_cache import SavedVariant
from torchweld.causes import Finding
from torchweld.contain import CompiledGraph
from torchweld.ledger import Ledger
from torchweld.lifecycle.differences import Arguments, arguments_of, difference, distance, is_about_sizes
from torchweld.lifecycle.states import VariantState, may_move
from torchweld.log import log
from torchweld.plan.entry import Entry
from torchweld.policy import POLICY
from torchweld.report.summary import VariantSummary
from torchweld.report.wording import place
from torchweld.runtime.calls import Call
from torchweld.runtime.graph_call import Counts
from torchweld.runtime.region import Region
from torchweld.runtime.stages import StagedCall
from torchweld.runtime.variant import Variant
from torchweld.search.names import Names
from torchweld.search.offloading import Offloaded
from torchweld.search.results import Traced

_FAILED = "it replaces one that failed a check or could not be compiled"
_OUTLIVED = "it replaces one that was made for objects or calls that have not come again"
_STATE_WORDS = {VariantState.COMPILING: "compiling", VariantState.PENDING: "unchecked", VariantState.RETIRED: "dropped"}


class TrackedVariant(Variant):
    """A variant, with all that is known of it and that the hot path does not need."""

    def __init__(self, traced: Traced, job: Offloaded | None = None) -> None:
        super().__init__(traced.captured, traced.stages)
        self.traced = traced
        self.state = VariantState.PENDING if job is None else VariantState.COMPILING
        self.job = job
        """Until the worker has answered."""
        self.offloaded_graph: int | None = None
        """Set if a worker has compiled it."""
        self.answered_job: Job | None = None
        """Until its first check, which may ask for other strides."""
        self.saved_trace: SavedVariant | None = None
        self.saved_code: bytes | None = None
        """These two wait for its check, and then go into the cache."""
        self.entry: str | None = None
        """Its name in the cache."""
        self.is_loaded = False
        self.passed: PassedChecks | None = None
        self.passed_in_entry: PassedChecks | None = None
        """As much of ``passed`` as the cache knows."""
        self.may_check_briefly = False
        """Its code has passed a graph check in an earlier process, and has given no cause for doubt in this one."""
        self.arguments: Arguments = {}
        """Of the call that it was made for."""
        self.record = VariantSummary("", 0, "")
        self.checked_calls = 0
        """Those of its ``calls`` that eager has answered."""
        self.checks = 0
        self.graph_checks = 1
        """The first came with the compile."""
        self.checks_without_room = 0
        self.doubts = 0
        """Failed checks that lazy set-up in eager could explain."""

    def summary(self) -> VariantSummary:
        state = "in use" if self.state.serves else _STATE_WORDS[self.state]
        if self.job is not None and not self.job.ticket.is_sent:
            state = "seen once"
        return replace(self.record, calls=self.calls - self.checked_calls, state=state)

    def postpone_next_check(self) -> None:
        self.next_check = POLICY.next_check(self.calls, self.next_check)

    def blamed_entry(self) -> Entry | None:
        """The entry that its latest miss is due to. None where the graph raised for another reason."""
        return self.traced.speculation.blame(self.last_miss) if self.last_miss else None

    def failed_guard(self, call: Call) -> str | None:
        with StagedCall(*call) as staged, suppress(Exception):
            if self.enter(staged, ask_guards=False):
                return self.traced.captured.why_not(staged.scope)
        return None


class Variants:
    def __init__(self, name: str, region: Region[TrackedVariant], ledger: Ledger) -> None:
        self._name = name
        self._region = region
        self._ledger = ledger
        self.compiling: list[TrackedVariant] = []
        self.pending: list[TrackedVariant] = []
        """In both, the newest is first."""
        self.on_move: Callable[[TrackedVariant, bool], None] = lambda variant, is_at_fault: None
        self.expired: list[Counts] = []
        self.names = Names()
        self._dropped: list[VariantSummary] = []
        self._why_dropped = "the first call"

    def all(self) -> list[TrackedVariant]:
        return [*self.compiling, *self.pending, *self._region.serving]

    def history(self) -> list[VariantSummary]:
        return [*self._dropped, *(variant.summary() for variant in self.all())]

    def why_none_serves(self, call: Call) -> str:
        """As the call's difference from the nearest one that a variant was made for."""
        arguments = arguments_of(call, self.names)
        distances = {variant: distance(arguments, variant.arguments) for variant in self.all()}
        if not distances:
            return self._why_dropped
        fewest_kinds, _ = min(distances.values())
        guards = {variant: variant.failed_guard(call) for variant in distances if distances[variant][0] == fewest_kinds}
        # A symbolic variant takes the call's sizes, however far they are from those that it was made for.
        nearest = min(guards, key=lambda variant: (is_about_sizes(guards[variant]), distances[variant]))
        if (guard := guards[nearest]) is not None:
            return difference(self.names.in_guard(guard), arguments, nearest.arguments)
        entry = nearest.blamed_entry()
        if entry is not None and (finding := nearest.traced.findings.get(entry)):
            return f"the data takes another path at {place(finding.file, finding.line)}"
        return "the inputs differ in what they share, or in what the code that runs before the graph finds"

    def add(self, variant: TrackedVariant, call: Call, why: str, number: int) -> None:
        """``number``: that of the call, among the program's."""
        # One that has expired counts as dropped only once the program goes on without it.
        self._dropped = [replace(told, state=_STATE_WORDS[VariantState.RETIRED]) for told in self._dropped]
        variant.arguments = arguments_of(call, self.names)
        variant.record = VariantSummary(self._name, number, why)
        variant.traced.captured.on_stale(lambda: self._expire(variant))
        self._list(variant)
        log.debug("%s: %s a variant", self._name, "traced" if variant.job else "compiled")
        self._publish(variant.traced)

    def has_arrived(self, variant: TrackedVariant, compiled: CompiledGraph) -> None:
        variant.traced = variant.traced.with_code(compiled)
        if self._move(variant, VariantState.PENDING):
            self._publish(variant.traced)

    def _move(
        self,
        variant: TrackedVariant,
        state: VariantState,
        is_at_fault: bool = False,
        told: VariantSummary | None = None,
    ) -> bool:
        """``told``: how the report is to show a retired variant, if not as dropped."""
        if not may_move(variant.state, state):
            return False
        variant.state = state
        variant.job = None
        variant.answered_job = variant.answered_job if state is VariantState.PENDING else None
        self._list(variant)
        if state is VariantState.RETIRED:
            self._dropped = [*self._dropped, told or variant.summary()][-POLICY.most_variants_told :]
            self._why_dropped = _FAILED if is_at_fault else _OUTLIVED
        self.on_move(variant, is_at_fault)
        return True

    def _list(self, variant: TrackedVariant) -> None:
        def listed(variants: list[TrackedVariant], belongs: bool) -> list[TrackedVariant]:
            others = [other for other in variants if other is not variant]
            return [variant, *others] if belongs else others

        self.compiling = listed(self.compiling, variant.state is VariantState.COMPILING)
        self.pending = listed(self.pending, variant.state is VariantState.PENDING)
        self._region.serving = listed(self._region.serving, variant.state.serves)

    def let_serve(self, variant: TrackedVariant, evidence: str | None) -> None:
        """``evidence``: how it was checked, if it was."""
        if not self._move(variant, VariantState.CHECKED if evidence else VariantState.UNCHECKED):
            return
        log.debug("%s: a variant is trusted: %s", self._name, evidence or "it cannot be checked")
        for finding in self._publish(variant.traced):
            if evidence and evidence not in finding.evidence:
                finding.evidence = (*finding.evidence, evidence)[: POLICY.most_evidence]

    def retire(self, variant: TrackedVariant, is_at_fault: bool = True) -> None:
        self._move(variant, VariantState.RETIRED, is_at_fault)

    def retire_all(self) -> None:
        for variant in self.all():
            self.retire(variant)
        self.expired = []

    def reject(self, variant: TrackedVariant) -> None:
        """Retire a variant that proved wrong, with the repairs that only it used."""
        self.retire(variant)
        for entry in variant.traced.findings.keys() - {e for other in self.all() for e in other.traced.findings}:
            self._ledger.withdraw(entry)

    def _expire(self, variant: TrackedVariant) -> None:
        """An object that it was compiled for has died, as at the end of a script, and the report is still to come."""
        if variant.state.serves:
            self.expired = [*self.expired, variant.traced.graph.counts][-POLICY.most_expired_variants :]
        # An object that only the trace held dies before the variant is listed, and no call can bring it.
        if variant in self.all():
            self._move(variant, VariantState.RETIRED, told=variant.summary())

    def counts(self) -> list[Counts]:
        """Of the variants that stand, those that serve first. Failing those, of the last that served."""
        return [variant.traced.graph.counts for variant in (*self._region.serving, *self.pending)] or self.expired[::-1]

    def _publish(self, traced: Traced) -> list[Finding]:
        ledger = self._ledger
        ledger.accept(self._name, [*traced.findings, *traced.compiled.entries, *traced.hints])
        of_the_compiler = {(f.cause, f.file, f.line, f.repair): f for f in traced.compiled.findings}
        findings = [
            ledger.note_finding(key, replace(found, message=self.names.in_message(found.message)))
            for key, found in (*traced.findings.items(), *of_the_compiler.items())
        ]
        if traced.compiled.is_in_buckets:
            ledger.note(f"{self._name} is cut at DDP's buckets, so that reducing overlaps backward")
        ledger.commit()
        return findings
