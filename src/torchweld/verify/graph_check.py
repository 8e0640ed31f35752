"""The graph check: a captured graph, run plainly and compiled on the same inputs."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.graphs import example_value, is_symbolic, plain_forward
from torchweld.host.eager.devices import global_generators, is_out_of_memory
from torchweld.host.eager.isolation import isolated
from torchweld.host.eager.tensors import flatten, is_all_zeros
from torchweld.observe.streams import random_streams_kept
from torchweld.verify.evidence import ZeroFactors, weakness
from torchweld.verify.gradient_sums import TERMS
from torchweld.verify.graph_run import GRADIENT, GraphRunner, Outcome
from torchweld.verify.numerics import form_difference, relative_error, tensor_difference
from torchweld.verify.precision import NarrowCalls, OtherRounding, Widening
from torchweld.verify.strides import Strides, stride_difference
from torchweld.verify.uninitialized import blanked, unwritten_places

_OTHER_ROUNDINGS = 4
_LOWERED_PRECISIONS = (0.01, 0.05)
_NAMES_SHOWN = 3


class Aspect(Enum):
    """What is wrong with a result."""

    TYPES = auto()
    EXTRA_ALIAS = auto()
    LOST_ALIAS = auto()
    RANDOM_STREAM = auto()
    VALUES = auto()
    GRADIENTS = auto()
    STRIDES = auto()


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    conclusive: bool = True
    """False when the inputs prove little, so that a later call should be checked too."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    aspect: Aspect | None = None
    error: Exception | None = field(default=None, compare=False, repr=False)
    """What the compiled code raised, if that is the failure."""
    had_no_room: bool = False
    """The check ran out of memory, and so says nothing."""
    backward_raises: bool = False
    """The backward raises even when the graph runs plainly."""
    restride: Mapping[int, Strides] = field(default_factory=dict, compare=False, repr=False)
    """Eager's strides for the outputs that lack them, and share no memory that a copy would lose."""
    largest_error: float = field(default=0.0, compare=False)
    """Relative, in the tensors that were compared and passed."""


def check_graph(
    graph: GraphModule,
    compiled: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    eager_random: bool = True,
    tolerance: float | None = None,
    backward: bool = True,
) -> Verdict:
    """Compare ``compiled`` with ``graph`` on ``inputs`` and leave no trace. What ``graph`` raises is raised."""
    return GraphCheck(graph, inputs, eager_random=eager_random, tolerance=tolerance, backward=backward).verdict(
        compiled
    )


class GraphCheck:
    """Judges any number of compiled forms of one graph. Eager's side is computed once, and only as far as needed."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        eager_random: bool = True,
        tolerance: float | None = None,
        backward: bool = True,
    ) -> None:
        self._graph = plain_forward(graph)
        self._eager_random = eager_random
        self._tolerance = tolerance
        returned = flatten([node.args for node in graph.graph.find_nodes(op="output")])[0]
        self._varying = [isinstance(node, Node) and is_symbolic(example_value(node)) for node in returned]
        held = [*graph.named_parameters(), *graph.named_buffers()]
        self._holds_weights = any(tensor.requires_grad for _, tensor in held)
        self.runner = GraphRunner(inputs, _input_names(graph, len(inputs)), held, backward)
        with isolated():
            zeros = ZeroFactors() if any(map(is_all_zeros, inputs)) else None
            self._want = self.runner.first_run(self._graph, zeros or nullcontext())
            self._weakness = weakness(inputs, list(self._want.outputs.values()), bool(zeros and zeros.seen))
        self._rounded_otherwise: list[dict[str, torch.Tensor]] = []

    def verdict(self, compiled: Callable[..., Any], aspects: Collection[Aspect] | None = None) -> Verdict:
        """Given ``aspects``, other differences than these are overlooked. Running out of memory is raised."""
        try:
            got = self.runner.run(compiled)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Verdict(f"the compiled graph raises {describe(error)}", error=error)
        if got.backward_error is not None and self._want.backward_error is None:
            return Verdict(f"the compiled backward raises {describe(got.backward_error)}", error=got.backward_error)
        with isolated():
            return self._compare(got, set(Aspect) if aspects is None else aspects)

    def _aspect(self, name: str) -> Aspect:
        return Aspect.GRADIENTS if name.startswith(GRADIENT) else Aspect.VALUES

    def _compare(self, got: Outcome, aspects: Collection[Aspect]) -> Verdict:
        if len(got.kinds) != len(self._want.kinds):
            failure = f"there are {len(got.kinds)} outputs, eager has {len(self._want.kinds)}"
            return Verdict(failure, aspect=Aspect.TYPES)
        pairs = self._pairs(got)
        for aspect, failure in self._structural_differences(got, pairs):
            if aspect in aspects:
                return Verdict(failure, aspect=aspect)
        pairs = {name: pair for name, pair in pairs.items() if self._aspect(name) in aspects}
        suspects = [name for name, pair in pairs.items() if tensor_difference(*pair, allowed=self._tolerance)]
        unwritten = [name for name in suspects if name in self._unwritten]
        for name in unwritten:
            mine, eagers = (blanked({name: side}, self._unwritten)[name] for side in pairs[name])
            pairs[name] = mine, eagers
            if not tensor_difference(mine, eagers, allowed=self._tolerance):
                suspects.remove(name)
        drawn = [name for name in suspects if name in self._drawn]
        unstable = [name for name in suspects if name not in drawn and name in self._second_run[0]]
        suspects = [name for name in suspects if name not in drawn and name not in unstable]
        for name in suspects:
            if why := self._unexplained(name, *pairs[name]):
                return Verdict(f"{name} {why}{_hint(pairs.values())}", aspect=self._aspect(name))
        if Aspect.STRIDES in aspects and (misplaced := self._misplaced(got)):
            return misplaced
        return Verdict(
            conclusive=self._weakness is None,
            backward_raises=self._want.backward_error is not None,
            checked=tuple(self._checked()),
            unchecked=tuple(self._unchecked(unwritten, drawn, unstable)),
            largest_error=max((relative_error(*pairs[name]) for name in pairs.keys() - {*drawn, *unstable}), default=0),
        )

    def _misplaced(self, got: Outcome) -> Verdict | None:
        want = self._want
        failures = []
        restride = {}
        sharing = {name for pair in want.shared for name in pair}
        for index, (name, varies) in enumerate(zip(want.kinds, self._varying, strict=False)):
            eagers = want.strides.get(name)
            if eagers and (why := stride_difference(got.strides.get(name), eagers, varies and name not in sharing)):
                failures.append(f"{name} {why}")
                if name not in sharing:
                    restride[index] = eagers
        for (name, other), distance in want.shared.items():
            if got.shared.get((name, other), distance) != distance:
                failures.append(f"{name} begins elsewhere in the memory of {other} than in eager")
        return Verdict(failures[0], aspect=Aspect.STRIDES, restride=restride) if failures else None

    def _structural_differences(
        self, got: Outcome, pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]
    ) -> Iterator[tuple[Aspect, str]]:
        want = self._want
        for name, kind in want.kinds.items():
            if got.kinds[name] != kind:
                yield Aspect.TYPES, f"{name} is {got.kinds[name]}, eager's is {kind}"
        for name, pair in pairs.items():
            if why := form_difference(*pair):
                yield Aspect.TYPES, f"{name} {why}"
        for name in got.overwritten:
            yield Aspect.VALUES, f"{name} is overwritten, and in eager it is not"
        for name, other in sorted(got.shared.keys() - want.shared.keys()):
            yield Aspect.EXTRA_ALIAS, f"{name} shares memory with {other}, and in eager it does not"
        for name, other in sorted(want.shared.keys() - got.shared.keys()):
            yield Aspect.LOST_ALIAS, f"{name} does not share memory with {other}, and in eager it does"
        comparable = self._eager_random and got.ran_backward == want.ran_backward
        if comparable and got.random and want.random and got.random.differs_from(want.random):
            yield Aspect.RANDOM_STREAM, "torch's random stream ends up elsewhere than in eager"

    def _pairs(self, got: Outcome) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        mine, eagers = got.values, self._want.values
        if self._want.backward_error is not None:
            return {name: (mine[name], eagers[name]) for name in eagers if name in mine and "after" not in name}
        # A gradient that is missing on one side is a gradient of zeros.
        for name in got.gradients.keys() ^ self._want.gradients.keys():
            zeros = torch.zeros_like(mine[name] if name in mine else eagers[name])
            mine.setdefault(name, zeros)
            eagers.setdefault(name, zeros)
        return {name: (mine[name], eagers[name]) for name in eagers if name in mine}

    def _unexplained(self, name: str, got: torch.Tensor, want: torch.Tensor) -> str | None:
        """The difference, unless rounding accounts for it."""
        reference = self._reference.get(name)
        why = tensor_difference(got, want, reference=reference, allowed=self._tolerance)
        for count in range(1, _OTHER_ROUNDINGS + 1):
            if why is None:
                break
            if len(self._rounded_otherwise) < count:
                # One operator's error is a small part of what a whole graph may lose.
                self._rounded_otherwise.append(self._values_under(OtherRounding(count, (self._tolerance or 0) / 8)))
            others = [values[name] for values in self._rounded_otherwise[:count] if name in values]
            why = tensor_difference(got, want, reference=reference, others=others, allowed=self._tolerance)
        return why

    def _values_under(self, mode: Any, offloads: bool = False) -> dict[str, torch.Tensor]:
        return blanked(self._all_values_under(mode, offloads), self._unwritten)

    def _all_values_under(self, mode: Any, offloads: bool = False) -> dict[str, torch.Tensor]:
        try:
            return self.runner.run(self._graph, mode, offloads).values
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Not every kernel and device has float64, and a disturbed value may fail a check in the graph.
            return {}

    @cached_property
    def _unwritten(self) -> dict[str, torch.Tensor]:
        return unwritten_places(self._all_values_under) if self.runner.made_empty_tensors else {}

    @cached_property
    def _second_run(self) -> tuple[set[str], NarrowCalls]:
        """The values in which eager disagrees with itself, and what a wider run must know."""
        narrow = NarrowCalls()
        return self._changed(self._values_under(narrow)), narrow

    @cached_property
    def _reference(self) -> dict[str, torch.Tensor]:
        narrow = self._second_run[1]
        offloads = self.runner.is_on_accelerators or self._want.ran_backward
        values = self._values_under(Widening(narrow), offloads)
        if offloads and not self.runner.is_on_accelerators and not values.keys() >= self._want.gradients.keys():
            # torch.func refuses to run under hooks for saved tensors.
            return self._values_under(Widening(narrow))
        return values

    @cached_property
    def _drawn(self) -> set[str]:
        """The values that depend on random draws which the compiled graph makes in its own way."""
        if self._eager_random or not self.runner.drew_random:
            return set()
        changed: set[str] = set()
        with random_streams_kept(("torch",)):
            for seed in range(_OTHER_ROUNDINGS):
                for generator in global_generators():
                    generator.manual_seed(seed)
                changed |= self._changed(self._values_under(None))
        return changed

    def _changed(self, again: dict[str, torch.Tensor]) -> set[str]:
        values = blanked(self._want.values, self._unwritten)
        return {name for name in values if name in again and tensor_difference(again[name], values[name])}

    def _checked(self) -> Iterator[str]:
        if self._tolerance:
            yield f"values to a tolerance of {self._tolerance}"
        yield from ("outputs", "dtypes and tensor types", "strides", "aliasing", "mutated inputs")
        if self._want.ran_backward:
            yield f"gradients, the large ones as sums of {TERMS} values" if self._want.has_sums else "gradients"
        if self._eager_random:
            yield "torch's random stream"

    def _unchecked(self, unwritten: list[str], drawn: list[str], unstable: list[str]) -> Iterator[str]:
        if self._weakness:
            yield f"values, because {self._weakness}"
        if unwritten:
            yield f"part of {_listed(unwritten)}, because it comes from empty memory that the graph never writes"
        if drawn:
            yield f"{_listed(drawn)}, because fallback_random=False draws other random numbers than eager"
        if unstable:
            yield f"{_listed(unstable)}, because eager disagrees with itself from run to run"
        if self._want.backward_error is not None:
            yield f"gradients, because eager's own backward raises {describe(self._want.backward_error)}"
        elif self._holds_weights and torch.is_grad_enabled():
            yield "gradients of the parameters that the graph holds as constants"


def _hint(pairs: Collection[tuple[torch.Tensor, torch.Tensor]]) -> str:
    """Where every result is as near as half precision would leave it."""
    for allowed in _LOWERED_PRECISIONS:
        if not any(tensor_difference(*pair, allowed=allowed) for pair in pairs):
            return f"; if the backend lowers precision on purpose, pass tolerance={allowed}"
    return ""


def describe(error: BaseException) -> str:
    """The type and first line of an exception, looking through the wrappers that torch adds."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {line[:200]}" if line else type(error).__name__


def _listed(names: list[str]) -> str:
    names = [name for name in names if not name.endswith(" after backward")] or names
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _input_names(graph: GraphModule, count: int) -> list[str]:
    """Dynamo's ``L_self_modules_head_parameters_weight_`` reads as ``self.head.weight``."""
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "placeholder"]
    names: list[str] = []
    for position in range(count):
        target = targets[position] if len(targets) == count else f"input {position}"
        name = re.sub(r"_(modules|parameters|buffers)_", ".", re.sub(r"^[LG]_", "", target, flags=re.I)).strip("_")
        names.append(f"{name} (input {position})" if name in names else name)
    return names
