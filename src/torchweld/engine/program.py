"""One compiled program: its root region, its settings, and what it can say about itself."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torchweld.engine.context import Context
from torchweld.engine.fences import Fences
from torchweld.engine.graph_call import GraphCall
from torchweld.engine.ledger import Ledger
from torchweld.engine.region import Region
from torchweld.engine.summary import RegionSummary, Summary
from torchweld.engine.variant import Variant
from torchweld.host import profiling
from torchweld.host.backends import Backend
from torchweld.host.modes import set_frame_hook, wants_eager
from torchweld.plan.file import PlanFile


@dataclass(frozen=True)
class Settings:
    """The arguments of ``torchweld.compile``."""

    backend: Backend
    fullgraph: bool = False
    verify: bool | int = True
    plan: str | None = None
    most_variants: int = 8
    disabled: bool = False
    name: str | None = None
    regional: bool | tuple[type, ...] = False
    without: frozenset[str] = field(default=frozenset())
    """Repairs that are not to be used."""


class Program:
    def __init__(self, name: str, settings: Settings) -> None:
        self.settings = settings
        self.disabled = settings.disabled or os.environ.get("TORCHWELD_DISABLE", "0") not in ("", "0")
        plan = PlanFile(settings.plan) if settings.plan is not None and not self.disabled else None
        self.context = Context(
            settings.backend,
            Ledger(settings.name or name, plan),
            verify=bool(settings.verify),
            spot_check_every=0 if isinstance(settings.verify, bool) else settings.verify,
            fullgraph=settings.fullgraph,
            most_variants=settings.most_variants,
            regional=settings.regional,
            refused={(repair, None) for repair in settings.without},
        )
        self._fences = Fences(self.context)
        self._root = self._fences.new_region(name, None, is_root=True)
        self._eager_calls = 0
        self._graphs_per_call: int | None = None
        self._share: float | None = None
        self._steady_at = self._measured_at = -1

    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.disabled or wants_eager():
            return fn(*args, **kwargs)
        context = self.context
        tally, steps = context.tally, context.learning_steps
        context.calls += 1
        tally.graphs = 0
        outer = set_frame_hook(None)
        try:
            if self._steady_at == steps != self._measured_at and self._root.split is not None:
                result = self._measure(fn, args, kwargs)
            else:
                result = self._root(fn, args, kwargs)
        finally:
            set_frame_hook(outer)
        if context.learning_steps == steps:
            self._steady_at = steps
            self._graphs_per_call = tally.graphs
        if not tally.graphs:
            self._eager_calls += 1
        return result

    def _measure(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A fenced program's share cannot be read from its graphs, so one steady call is counted."""
        tally = self.context.tally
        if not profiling.can_count() or tally.measuring is not None:
            return self._root(fn, args, kwargs)
        tally.measuring, before = _Measurement(), (self.context.learning_steps, self.context.misses)
        try:
            with profiling.counting_operators() as outside:
                result = self._root(fn, args, kwargs)
            # A call that traces or misses runs operators that a steady call does not.
            if before == (self.context.learning_steps, self.context.misses):
                self._measured_at, self._share = self._steady_at, _share_of(tally.measuring.graphs, outside[0])
        finally:
            tally.measuring = None
        return result

    def freeze(self) -> None:
        self.context.frozen = True

    def variants(self) -> list[Variant]:
        return [variant for region in self._fences.regions for variant in region.learner.variants.all()]

    def summary(self) -> Summary:
        context, ledger, root = self.context, self.context.ledger, self._root
        regions = [self._describe(region) for region in self._fences.regions if region.calls or region is root]
        waiting = [variant for region in self._fences.regions for variant in region.learner.variants.pending]
        newest = next(iter([*root.trusted, *root.learner.variants.pending]), None)
        graphs, share = self._graphs_per_call, self._share
        if root.split is None and newest is not None:
            graphs, share = graphs or newest.graph.graphs, _share_of([newest.graph], 0)
        elif root.split is None:
            graphs, share = (0, 0.0) if context.calls and root.is_settled else (None, None)
        unchecked = list(ledger.unchecked)
        if waiting and not any(region.trusted for region in self._fences.regions):
            unchecked.append("the whole call against eager, which the next call will bring")
        return Summary(
            name=ledger.name,
            backend=context.backend.name,
            calls=context.calls,
            eager_calls=self._eager_calls,
            misses=context.misses,
            graphs_per_call=graphs,
            compiled_share=share,
            variants=sum(region.variants for region in regions),
            traces=ledger.traces,
            compile_seconds=ledger.seconds,
            frozen=context.frozen,
            findings=[replace(finding) for finding in ledger.findings.values()],
            regions=regions,
            checked=list(ledger.checked),
            unchecked=unchecked,
            notes=[*ledger.notes, *["compiling is switched off"] * self.disabled],
        )

    def _describe(self, region: Region) -> RegionSummary:
        variants = [*region.trusted, *region.learner.variants.pending]
        state = "split" if region.split else "compiled" if region.trusted else "unchecked" if variants else "eager"
        code = self._fences.places.get(region)
        operators = max((variant.graph.operators for variant in variants), default=0)
        file, line = (code.co_filename, code.co_firstlineno) if code else (None, None)
        return RegionSummary(region.name, file, line, state, len(variants), operators)


class _Measurement:
    def __init__(self) -> None:
        self.graphs: list[GraphCall] = []

    def around(self, graph: GraphCall) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            self.graphs.append(graph)
            with profiling.inside_a_graph(profiling.INSIDE_A_GRAPH):
                return graph.compiled(*inputs)

        return run


def _share_of(graphs: list[GraphCall], outside: int) -> float:
    compiled = sum(max(graph.operators - graph.plain_operators, 0) for graph in graphs)
    return compiled / max(sum(graph.operators + graph.sealed_operators for graph in graphs) + outside, 1)
