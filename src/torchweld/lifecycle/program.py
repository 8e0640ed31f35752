"""One compiled program: its settings, its root region, and what it can say about itself."""

import math
import os
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from torchweld.cache.program_cache import ProgramCache
from torchweld.host.backends import Backend
from torchweld.host.dynamo.outer_compiler import never_a_root_frame, take_over_from
from torchweld.host.dynamo.tracer import quiet, wants_compiled_autograd
from torchweld.host.eager import profiling
from torchweld.host.eager.devices import is_capturing, is_out_of_memory
from torchweld.host.eager.modes import forced_backend, has_global_hooks, on_dynamo_reset, set_frame_hook, wants_eager
from torchweld.host.inductor import cuda_graphs
from torchweld.host.requirements import can
from torchweld.ledger import Ledger
from torchweld.lifecycle import choices
from torchweld.lifecycle.cuda_graph_steps import CudaGraphSteps
from torchweld.lifecycle.learner import Turn
from torchweld.lifecycle.operators import compiled_share, modules_of
from torchweld.lifecycle.referee import Referee
from torchweld.lifecycle.regions import Regions
from torchweld.lifecycle.states import RegionState, VariantState
from torchweld.lifecycle.submodules import Submodules
from torchweld.lifecycle.variants import TrackedVariant
from torchweld.observe.streams import random_streams_kept
from torchweld.plan.choices import CUDA_GRAPHS, FREEZING
from torchweld.plan.file import PlanFile
from torchweld.policy import POLICY
from torchweld.repairs import REPAIRS
from torchweld.report import verdict
from torchweld.report.findings import as_told
from torchweld.report.summary import ModuleSummary, Summary
from torchweld.report.timeline import Timeline
from torchweld.runtime.calls import Answerer, Args, Call, Function, Kwargs
from torchweld.runtime.graph_call import Counts
from torchweld.search.context import Context
from torchweld.settings import Settings
from torchweld.splitting.callees import owner_of
from torchweld.splitting.layers import models_near


def is_switched_off() -> bool:
    return os.environ.get("TORCHWELD_DISABLE", "0") not in ("", "0")


class _ResetListener(NamedTuple):
    reset: Callable[[], None]


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """torch holds a listener for good, and must not hold its program."""
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) else None


def _may_record_cuda_graphs(backend: Backend) -> bool:
    """A backend of the user's tells nothing, but its check has run by now."""
    if backend.name in ("inductor", "cudagraphs", "eager", "aot_eager"):
        return torch.cuda.is_initialized() and backend.asks_for_cuda_graphs
    return cuda_graphs.are_in_use()


def _left_to_the_outer_compiler(fn: Function, args: Args, kwargs: Kwargs) -> object:
    return fn(*args, **kwargs)


class Program:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.disabled = settings.disabled or is_switched_off()
        plan = PlanFile(settings.plan) if settings.plan is not None and not self.disabled else None
        self._ledger = Ledger(settings.name or name, plan)
        self._choices = choices.chosen_in(self._ledger.entries_for(name))
        self._eager_calls = self._calls_left_to_eager = 0
        self._timeline = Timeline()
        self._seconds_told = 0.0
        """As much of the ledger's time as is on the timeline, or was spent in ``wait``."""
        self.itself: Program | None = None
        """Set to let the program outlive its wrapper without being held."""
        self._forced: list[Program] = []
        """One for each backend that a stance has forced."""
        self.submodules = Submodules(self, Program)
        self._on_reset = _ResetListener(_weakly(self._after_a_reset))
        self._start()

    def _start(self) -> None:
        settings = choices.with_choices(self.settings, self._choices)
        self._cache = self._open_cache(settings)
        self.context = Context(
            settings.backend,
            self._ledger,
            verify=bool(settings.verify),
            spot_check_every=0 if isinstance(settings.verify, bool) else settings.verify,
            fullgraph=settings.fullgraph,
            recompile_limit=None if settings.follows_dynamos_limit else settings.most_variants,
            background=settings.background,
            keeps_variants=self._cache is not None,
            regional=settings.regional,
            refused={(repair, None) for repair in settings.without},
        )
        self._regions = Regions(self.name, self.context, self._cache)
        self._root = self._regions.root.region
        self._answer: Answerer = self._root.call
        self._has_steps = False
        self._graphs_per_call: int | None = None
        self._modules: list[ModuleSummary] | None = None
        # The count of learning steps at the latest steady call, and at the latest measured one.
        self._steady_at = self._measured_at = -1
        self._referee = Referee(self.context, settings.race)
        self._weights: choices.FixedWeights | None = None
        self.interceptor: Answerer | None = self._with_fixed_weights if FREEZING in self._choices else None
        """Takes the calls while something about them is being watched, and passes them on with ``direct``."""

    def _open_cache(self, settings: Settings) -> ProgramCache | None:
        if settings.cache is None or self.disabled:
            return None
        if not can("carrying compiled code"):
            self._ledger.note("the cache is not used, as that takes torch 2.13 or later")
            return None
        return ProgramCache(settings.cache, settings, self._ledger)

    def wait(self, timeout: float | None) -> bool:
        """Until the worker has answered every job, and the code is loaded."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        if self._cache is not None and not self.context.calls:
            with Turn.lock, quiet(), random_streams_kept():
                self._cache.load_code()
        while True:
            if Turn.lock.acquire(timeout=POLICY.polling_seconds):
                try:
                    is_done = not self._regions.under_way()
                    self._regions.collect()
                    self._seconds_told = self._ledger.seconds
                    if is_done and not self._regions.under_way():
                        others = [*self._forced, *self.submodules.programs.values()]
                        return all(other.wait(max(deadline - time.monotonic(), 0)) for other in others)
                finally:
                    Turn.lock.release()
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLICY.polling_seconds)

    def call(self, fn: Function, args: Args, kwargs: Kwargs, direct: bool = False) -> object:
        outer = set_frame_hook(None)
        try:
            if outer and not take_over_from(outer):
                set_frame_hook(outer)
                return _left_to_the_outer_compiler(fn, args, kwargs)
            if self.disabled or wants_eager():
                return fn(*args, **kwargs)
            if (backend := forced_backend()) is not None and backend != self.settings.backend.target:
                return self._forced_to(backend).call(fn, args, kwargs)
            if self.interceptor is not None and not direct:
                return self.interceptor(fn, args, kwargs)
            context = self.context
            tally = context.tally
            steps = context.learning_steps
            context.calls += 1
            tally.graphs = 0
            try:
                if self._root.split is not None and self._steady_at == steps != self._measured_at:
                    result = self._measure(fn, args, kwargs)
                else:
                    result = self._answer(fn, args, kwargs)
            except RuntimeError as error:
                if context.undo_split is not None and is_out_of_memory(error):
                    context.undo_split()
                    self._start_again()
                raise
            finally:
                if not tally.graphs or context.learning_steps != steps:
                    self._note_unusual_call(not tally.graphs)
            if context.learning_steps == steps:
                self._steady_at = steps
                self._graphs_per_call = tally.graphs
                if not tally.graphs and context.calls > 1:
                    self._calls_left_to_eager += 1
                if context.calls >= self._referee.next_race and tally.graphs and self.interceptor is None:
                    self._start_race(args, kwargs)
            else:
                self._has_learnt(result, args, kwargs)
            return result
        finally:
            set_frame_hook(outer)

    def _note_unusual_call(self, is_eagers: bool) -> None:
        self._eager_calls += is_eagers
        waited = self._ledger.seconds - self._seconds_told
        self._seconds_told = self._ledger.seconds
        if is_eagers or waited:
            self._timeline.note(self.context.calls, waited)

    def _has_learnt(self, result: object, args: Args, kwargs: Kwargs) -> None:
        backend = self.context.backend
        self.context.undo_split = None
        self._referee.has_learnt()
        if not self._has_steps and _may_record_cuda_graphs(backend):
            steps = CudaGraphSteps(self._root.call, self._do_without_cuda_graphs)
            steps.watch(result, args, kwargs)
            self._answer = steps.call
            self._has_steps = True
        if self._has_steps or backend.has_state:
            on_dynamo_reset(self._on_reset)
        if wants_compiled_autograd():
            self._ledger.note("compiled_autograd is not applied: a backward runs its compiled graphs as eager's nodes")

    def _do_without_cuda_graphs(self) -> None:
        remedy = "copy what you keep, or call torch.compiler.cudagraph_mark_step_begin()"
        self._ledger.note(f"no CUDA graphs, as they would overwrite the results that are kept across calls: {remedy}")
        if self.settings.backend.is_inductor:
            self._choices = [choice for choice in self._choices if choice != CUDA_GRAPHS]
            without = self.settings.backend.with_options({"triton.cudagraphs": False})
            self.settings = replace(self.settings, backend=without)
            self._start_again()

    def _after_a_reset(self) -> None:
        self.context.backend.reset()
        self._start_again()

    def _start_again(self) -> None:
        earlier = self.context
        self._start()
        self.context.calls = earlier.calls
        self.context.frozen = earlier.frozen

    def _forced_to(self, backend: str | Function) -> "Program":
        """The variants for a forced backend are kept apart, so that ours serve again when the stance ends."""
        program = next((known for known in self._forced if known.settings.backend.target == backend), None)
        if program is None:
            forced = Backend(backend, dynamic=self.settings.backend.dynamic)
            self._forced.append(program := Program(self.name, replace(self.settings, backend=forced, plan=None)))
            self._ledger.note(f"a stance forced the backend {forced.name}; those calls are not counted here")
        program.context.frozen = self.context.frozen
        return program

    def _with_fixed_weights(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        self._weights = self._weights or choices.FixedWeights(models_near(Call(fn, args, kwargs)))
        if self._weights.have_changed():
            self._choices.remove(FREEZING)
            self._ledger.note("the weights have changed, so the plan's freezing is not used")
            self._start_again()
        return self.call(fn, args, kwargs, direct=True)

    # The race against eager

    def _start_race(self, args: Args, kwargs: Kwargs) -> None:
        costly = self._repairs_used() - {repair.name for repair in REPAIRS if not repair.may_cost_time}
        self._referee.start(args, kwargs, bool(costly))
        self.interceptor = self._with_the_referee if self._referee.takes_calls else None

    def _with_the_referee(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        referee = self._referee
        if self.context.calls >= referee.next_race:
            self._start_race(args, kwargs)
        if not referee.takes_calls:
            self.interceptor = None
        return referee.answer(fn, args, kwargs, self._in_eager, partial(self.call, direct=True))

    def _in_eager(self, fn: Function, args: Args, kwargs: Kwargs, is_for_good: bool) -> object:
        self.context.calls += 1
        self._calls_left_to_eager += is_for_good
        self._note_unusual_call(is_eagers=True)
        return fn(*args, **kwargs)

    # What it can say about itself

    def _measure(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """A split program's compiled share cannot be read from its graphs, so one steady call is counted."""
        context = self.context
        if not profiling.can_count() or is_capturing() or context.tally.measured is not None:
            return self._answer(fn, args, kwargs)
        graphs = context.tally.measured = list[Counts]()
        before = context.learning_steps, context.misses
        try:
            with profiling.counting_operators() as recording, ExitStack() as stack:
                if (owner := owner_of(fn, args)) is not None:
                    stack.enter_context(profiling.inside_a_module(owner))
                result = self._answer(fn, args, kwargs)
        finally:
            context.tally.measured = None
        # A call that traces or misses runs operators that a steady call does not.
        if before == (context.learning_steps, context.misses):
            self._measured_at = self._steady_at
            self._modules = modules_of(graphs, recording)
        return result

    def has_run_out_of_variants(self) -> bool:
        return bool(self.context.splits_over_recompiles) or len(self._root.serving) >= self.context.most_variants

    def holds_callees(self) -> bool:
        return any(repair.holds_callees and repair.name in self._repairs_used() for repair in REPAIRS)

    def _repairs_used(self) -> set[str]:
        return {finding.repair for finding in self._ledger.findings.values() if finding.repair}

    def variants(self) -> list[TrackedVariant]:
        return self._regions.variants()

    def _graphs_and_modules(self) -> tuple[int | None, list[ModuleSummary] | None]:
        root = self._regions.root
        if root.state is RegionState.SPLIT:
            return self._graphs_per_call, self._modules
        if counts := root.variants.counts():
            return self._graphs_per_call or counts[0].graphs, modules_of(counts[:1], profiling.Recording())
        return (0, []) if self.context.calls and not root.state.is_learning else (None, None)

    def summary(self) -> Summary:
        context = self.context
        ledger = self._ledger
        referee = self._referee
        regions = self._regions.summaries()
        graphs, modules = self._graphs_and_modules()
        unchecked = list(ledger.unchecked)
        under_way = self._regions.under_way()
        variants = [variant for variant in self.variants() if variant.state is not VariantState.COMPILING]
        if variants and not any(variant.state.serves for variant in variants):
            unchecked.append("the whole call against eager, which the next call will bring")
        notes = [*ledger.notes, *referee.slower.values(), *self.submodules.notes()]
        if under_way:
            notes.append(f"still compiling in the background: {under_way}; eager answers their calls meanwhile")
        if ledger.loaded:
            notes.append(f"variants loaded from the cache: {ledger.loaded}")
        notes += [f"the cache's entry {name} {why}; compiled anew" for name, why in ledger.unused_entries.items()]
        if self._choices:
            notes.append(f"tuned: {', '.join(self._choices)}")
        if has_global_hooks():
            notes.append("calls run eager while a global module hook is registered")
        if self.disabled:
            notes.append("compiling is switched off")
        options = {"background": context.background, "cache": self._cache is not None, "tune": bool(self._choices)}
        summary = Summary(
            name=ledger.name,
            backend=context.backend.name,
            calls=context.calls,
            eager_calls=self._eager_calls,
            misses=context.misses,
            graphs_per_call=graphs,
            compiled_share=None if modules is None else compiled_share(modules),
            variants=sum(region.variants for region in regions),
            traces=ledger.traces,
            compile_seconds=ledger.seconds,
            frozen=context.frozen,
            findings=as_told(ledger.findings.values()),
            regions=regions,
            checked=list(ledger.checked),
            unchecked=unchecked,
            internal_errors=list(ledger.internal_errors),
            notes=notes,
            speedup=referee.speedup,
            break_even_calls=verdict.break_even_calls(ledger.seconds, referee.seconds_saved),
            calls_left_to_eager=self._calls_left_to_eager,
            gave_way=bool(referee.slower),
            largest_error=ledger.largest_error,
            options=[name for name, is_used in options.items() if is_used],
            variant_history=self._regions.variant_history(),
            modules=modules or [],
            timeline=self._timeline.stretches(context.calls),
        )
        return replace(summary, next_step=verdict.next_step(summary, has_global_hooks()))


never_a_root_frame(Program.call)
