"""Compile, check, contain what fails, and compile again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Finding
from torchweld.contain import wording
from torchweld.contain.buckets import bucket_starts
from torchweld.contain.checkpoints import opened
from torchweld.contain.containment import Built, Containment
from torchweld.contain.entries import REPAIR_NAME, entry_for, remembered
from torchweld.contain.environment import Workarounds
from torchweld.contain.faults import Fault, announce, anybody_listens
from torchweld.contain.precautions import settings_for
from torchweld.contain.restriding import restrided
from torchweld.contain.search import FaultDiagnosis, FaultSearch, one_switch
from torchweld.contain.steps import put_in_order
from torchweld.contain.subject import Subject
from torchweld.contain.trials import Symptom, Trial, run_trial
from torchweld.host.backends import Backend
from torchweld.host.dynamo.graphs import copy_graph, example_value, hint, plain_forward
from torchweld.host.dynamo.lone_backend import SizeGuard
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.inductor.graph_cache import watch_cache
from torchweld.host.inductor.stages import EAGERS_ROUNDING, switches
from torchweld.plan.entry import Entry
from torchweld.runtime.overlap import is_hidden, overlapping
from torchweld.verify.graph_check import Verdict, describe
from torchweld.verify.strides import Strides

MOST_SEARCHES = 6
# Each of these compiles most of the graph.
MOST_HALVINGS = 4


@dataclass
class CompiledGraph:
    run: Callable[..., Any]
    verdict: Verdict | None = None
    """None where nothing could be executed."""
    findings: list[Finding] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    """Every containment in force, the ``known`` ones that applied included."""
    plain_nodes: int = 0
    graphs: int = 1
    """Compiled graphs that one call executes."""
    faults: list[Fault] = field(default_factory=list)
    is_in_buckets: bool = False
    is_from_cache: bool = False
    is_makeshift: bool = False
    """The compiler cannot work on this machine as it is set up."""
    size_guard: SizeGuard | None = None
    """Set where the backend ran outside the trace."""


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    real_inputs: Sequence[Any] | None,
    backend: Backend,
    *,
    known: Sequence[Entry] = (),
    progress: Callable[[str], None] = lambda message: None,
    distrust: bool = False,
    reconsider: Callable[[BaseException], None] = lambda error: None,
    bucket_bytes: int | None = None,
    is_checked_later: bool = False,
    restride: Mapping[int, Strides] | None = None,
) -> CompiledGraph:
    """Compile ``graph`` from inside a Dynamo backend. No fault of the compiler is raised, and ``graph`` is not changed.

    Without ``real_inputs`` nothing is executed, and only crashes are contained. ``distrust`` says that code compiled
    for this graph went wrong on a later call, so that none of it may come from torch's caches. What the graph itself
    raises when it runs plainly is raised. ``reconsider`` is shown a crash before any search, and may raise too.
    ``bucket_bytes`` asks for a part for each such amount of gradients, provided that the parts pass the check:
    this one, or with ``is_checked_later`` the caller's. ``restride`` has the strides that such a check has missed.
    """
    subject = Subject(graph, example_inputs, real_inputs, backend.eager_random, backend.tolerance)
    # A listener wants the smallest failing graph, which only a new search finds.
    compilation = _Compilation(subject, backend, () if anybody_listens() else known, progress, distrust, restride or {})
    came_from_cache = watch_cache()
    may_cut = real_inputs is not None or is_checked_later
    compiled = (compilation.in_buckets(bucket_bytes) if bucket_bytes and may_cut else None) or compilation.finish(
        reconsider
    )
    compiled.is_from_cache = came_from_cache()
    return compiled


class _Compilation:
    def __init__(
        self,
        subject: Subject,
        backend: Backend,
        known: Sequence[Entry],
        progress: Callable[[str], None],
        distrust: bool,
        restride: Mapping[int, Strides],
    ) -> None:
        self._whole = subject
        self._backend = backend
        self._progress = progress
        self._base_settings = settings_for(subject.module, subject.given, backend, distrust)
        entries = dict.fromkeys(entry for entry in known if entry.repair == REPAIR_NAME)
        self._known = [found for entry in entries if (found := remembered(self._subject, backend.name, entry))]
        self._diagnoses: list[FaultDiagnosis] = []
        self._workarounds = Workarounds()
        self._restride = dict(restride)

    @cached_property
    def _ordered(self) -> Subject:
        put_in_order(module := copy_graph(self._whole.module))
        return self._as_the_whole(module)

    @cached_property
    def _subject(self) -> Subject:
        """The graph in the form that can be cut up. A healthy graph never needs it."""
        return self._as_the_whole(opened(self._ordered.module))

    def _as_the_whole(self, module: GraphModule) -> Subject:
        whole = self._whole
        return Subject(module, whole.given, whole.real, whole.eager_random, whole.tolerance, same_as=whole)

    @property
    def _settings(self) -> dict[str, Any]:
        return {**self._base_settings, **self._workarounds.settings}

    @property
    def _contained(self) -> Containment:
        total = Containment()
        for cure in (*(known.cure for known in self._known), *(diagnosis.cure for diagnosis in self._diagnoses)):
            total |= cure
        return total

    def _trial(self, cure: Containment | None = None) -> Trial:
        while True:
            if self._workarounds.blocked or self._has_hidden_overlap:
                return self._plain()
            with self._workarounds.applied():
                containment = self._contained | (cure or Containment())
                subject = self._subject if containment.plain else self._whole
                trial = self._with_eagers_strides(subject, containment)
            if trial.symptom is None or not self._workarounds.answers(trial.symptom):
                return trial

    def _with_eagers_strides(self, subject: Subject, containment: Containment) -> Trial:
        """Outputs that differ only in their strides need no search, since a copy mends them."""
        while True:
            mended = self._as_the_whole(restrided(subject.module, self._restride)) if self._restride else subject
            trial = run_trial(mended, containment, self._backend, self._settings)
            if trial.verdict is None or trial.verdict.restride.keys() <= self._restride.keys():
                return trial
            self._restride.update(trial.verdict.restride)

    @cached_property
    def _has_hidden_overlap(self) -> bool:
        """The graph writes to memory that it also takes by a way which the compiler cannot follow."""
        inputs = self._whole.real or ()
        tensors = {position for position, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        if not is_hidden(inputs, overlapping(inputs, tensors, tensors)):
            return False
        return is_hidden(inputs, overlapping(inputs, tensors, self._whole.check.runner.written_positions()))

    def _plain(self) -> Trial:
        verdict = None if self._subject.real is None else Verdict()
        return Trial(Built(plain_forward(self._whole.module), 0), verdict)

    def in_buckets(self, bucket_bytes: int) -> CompiledGraph | None:
        if self._known or not (starts := bucket_starts(self._ordered, bucket_bytes)):
            return None
        trial = self._with_eagers_strides(self._ordered, Containment(starts=starts))
        if trial.built is None or trial.symptom is not None:
            return None
        return CompiledGraph(trial.built.run, trial.verdict, graphs=trial.built.graphs, is_in_buckets=True)

    def finish(self, reconsider: Callable[[BaseException], None]) -> CompiledGraph:
        trial = self._trial()
        if trial.symptom is not None and trial.symptom.error is not None:
            reconsider(trial.symptom.error)
        if trial.symptom is not None and self._whole.real is not None:
            try:
                # What the graph itself raises is raised here, and is not taken for the compiler's fault.
                _ = self._whole.check
            except torch.OutOfMemoryError:
                self._whole.real = self._subject.real = None
        for _ in range(MOST_SEARCHES):
            if trial.symptom is None or not self._search(trial.symptom):
                break
            self._progress("compiling the rest of the graph")
            trial = self._trial()
        if trial.symptom is not None:
            trial = self._settle(trial.symptom)
        return self._result(trial)

    def _search(self, symptom: Symptom) -> bool:
        """Contain more than before, if a part of the graph shows the fault."""
        contained = self._contained
        with self._workarounds.applied():
            search = FaultSearch(self._subject, symptom, contained, self._backend, self._settings, self._progress)
            diagnosis = search.diagnose()
        if diagnosis is None:
            return False
        earlier = next((old for old in self._diagnoses if set(old.guilty) & set(diagnosis.guilty)), None)
        sealed = [step for step in diagnosis.guilty if step.name in contained.plain - contained.between_graphs]
        if earlier is not None and sealed and not symptom.is_like(earlier.symptom):
            # A new symptom beside a plain operator is more likely that operator's than a second fault.
            earlier.cure |= Containment.of(sealed, between_graphs=True)
            return True
        if earlier is None and contained | diagnosis.cure != contained:
            self._diagnoses.append(diagnosis)
            return True
        # What cured these steps on their own did not cure them in their place, so all between them go too.
        steps = self._subject.steps
        positions = [steps.index(step) for step in (*diagnosis.guilty, *(earlier.guilty if earlier else ()))]
        span = steps[min(positions) : max(positions) + 1]
        if earlier is None:
            self._diagnoses.append(earlier := diagnosis)
        for cure in (diagnosis.cure, Containment.of(span, between_graphs=True)):
            if contained | cure != contained:
                earlier.cure |= cure
                return True
        return False

    def _settle(self, symptom: Symptom) -> Trial:
        """When the searches have failed or run out: try a switch on the whole graph, or else run much of it plainly."""
        steps = self._subject.steps
        best = (Containment.of(steps, between_graphs=True), self._plain())

        def cures(cure: Containment) -> bool:
            nonlocal best
            self._progress("looking for a coarser way round a compiler fault")
            trial = self._trial(cure)
            if trial.symptom is None and len(cure.switches) <= 1:
                best = (cure, trial)
            return trial.symptom is None

        switch = one_switch(cures)
        if switch is not None and best[0].switches != {switch}:
            cures(Containment(switches=frozenset([switch])))
        for _ in range(MOST_HALVINGS if switch is None else 0):
            halves = (steps[: len(steps) // 2], steps[len(steps) // 2 :]) if len(steps) > 1 else ()
            half = next((half for half in halves if cures(Containment.of(half, between_graphs=True))), None)
            if half is None:
                break
            steps = half
        cure, trial = best
        diagnosis = FaultDiagnosis(symptom, [], cure, switches()[switch].stage if switch else None)
        diagnosis.notes.append("the search found no small part of the graph whose plain run cures it")
        if not trial.built or not trial.built.graphs:
            # With nothing compiled, the earlier cures explain nothing.
            diagnosis.symptom = self._diagnoses[0].symptom if self._diagnoses else symptom
            self._diagnoses = []
        self._diagnoses.append(diagnosis)
        return trial

    def _result(self, trial: Trial) -> CompiledGraph:
        name = self._backend.name
        built = trial.built
        assert built is not None
        result = CompiledGraph(built.run, trial.verdict, list(self._workarounds.findings), graphs=built.graphs)
        result.is_makeshift = self._workarounds.blocked
        if built.graphs and not self._known and not self._diagnoses:
            return result
        subject = self._subject
        for known in self._known:
            result.findings.append(wording.replayed(subject, name, known, built))
            result.entries.append(known.entry)
        for diagnosis in self._diagnoses:
            finding = wording.found(subject, name, diagnosis, built)
            result.findings.append(finding)
            result.entries.append(
                entry_for(subject, name, finding.cause, diagnosis.cure, diagnosis.guilty, diagnosis.stage)
            )
            result.faults.append(self._fault(diagnosis, finding))
            announce(result.faults[-1])
        plain = self._contained.plain
        if plain or not built.graphs:
            result.plain_nodes = sum(step.size for step in subject.steps if step.name in plain or not built.graphs)
        return result

    def _fault(self, diagnosis: FaultDiagnosis, finding: Finding) -> Fault:
        subject = self._subject
        steps = diagnosis.guilty or subject.steps
        cut = subject.cut(steps, lift_constants=True)
        if anybody_listens() and subject.real is not None:
            inputs = subject.values_reaching([cut])[0]
        else:
            inputs = [_without_data(example_value(node)) for node in cut.sources]
        return Fault(
            finding,
            cut.module,
            inputs,
            sum(step.size for step in steps),
            self._backend,
            error=describe(diagnosis.symptom.error).partition(":")[0] if diagnosis.symptom.error else None,
            symbolic=diagnosis.only_symbolic,
            grad_enabled=torch.is_grad_enabled(),
            autocast=active_autocast(),
            eagers_rounding=EAGERS_ROUNDING.items() <= self._base_settings.items(),
        )


def _without_data(traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return hint(traced)
    # A size that depends on data has no value to report, and any will do.
    shape = [2 if hint(size) is None else int(hint(size)) for size in traced.shape]
    return torch.empty(shape, dtype=traced.dtype, device="meta", requires_grad=traced.requires_grad)
