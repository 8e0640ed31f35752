"""What Dynamo's rewritten entry function calls in place of the graph."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch.fx import GraphModule

from torchweld.host.dynamo.graph_inputs import has_own_behaviour
from torchweld.host.dynamo.graphs import plain_forward
from torchweld.host.eager import profiling
from torchweld.host.eager.blocks import blocks_closed, close_blocks, savers_for
from torchweld.host.eager.devices import is_capturing
from torchweld.host.eager.modes import is_checkpoint_signal, saves_elsewhere
from torchweld.host.eager.tensors import plain_view, set_version, versions
from torchweld.internal import Signal
from torchweld.observe.journal import SavedTensor
from torchweld.runtime.autograd.inner_backward import InnerBackward
from torchweld.runtime.autograd.joined_backward import JoinedBackward
from torchweld.runtime.calls import Function, Values
from torchweld.runtime.misses import Failed, Miss
from torchweld.runtime.novelty import Novelty
from torchweld.runtime.overlap import Overlap, is_hidden
from torchweld.runtime.saved_together import SpareCopies
from torchweld.runtime.staged_writes import StagedWrites
from torchweld.runtime.written_rows import SavedParts, WrittenPart

_NO_BLOCKS = nullcontext()


class Unchecked(Signal):
    """The call brings a size or a number of a kind that the variant was not checked with. Nothing has run."""


class Unfit(Signal):
    """A written tensor overlaps others, or lacks a history, unlike when the variant was compiled. Nothing has run."""


class Counts(NamedTuple):
    graphs: int = 1
    operators: int = 0
    plain_operators: int = 0
    """Those of ``operators`` that are kept from the backend."""
    opaque_operators: int = 0
    """Further ones, inside operators that the backend cannot see into."""
    by_module: tuple[tuple[profiling.ModulePath, int], ...] = ()
    """``operators`` in parts."""


@dataclass
class Tally:
    """The graphs that run in one call of a program."""

    graphs: int = 0
    measured: list[Counts] | None = None
    """Set while a call's operators are being counted."""


@dataclass(frozen=True)
class GraphEffects:
    """What a graph does besides returning its outputs. Inputs are given by their positions."""

    is_repeatable: bool = False
    """What it writes is saved first, so eager can still answer once it has started."""
    draws: bool = False
    written: list[int] = field(default_factory=list)
    unversioned: list[int] = field(default_factory=list)
    """Indices into ``written``: the inputs whose version eager does not count up, such as running statistics."""
    repointed: list[int] = field(default_factory=list)
    """Inputs whose ``.data`` is assigned."""
    overlap: Overlap | None = None
    staged: StagedWrites | None = None
    backward: JoinedBackward | None = None
    parts: dict[int, list[WrittenPart]] = field(default_factory=dict)
    """The written inputs of which only some parts need saving. A graph with a backward has none."""
    saves_together: bool = False
    """All that it writes is small, plain and of fixed sizes, and no backward needs it."""


class GraphTrial(Protocol):
    """Runs the graph in a check, for one thread."""

    thread: int

    def run_graph(self, graph: GraphModule, inputs: Values, written: Iterable[int], repointed: Iterable[int]) -> Values:
        """Its outputs."""


class GraphCall:
    def __init__(
        self, graph: GraphModule, inputs: Values, has_status: bool, tally: Tally, inner: InnerBackward | None = None
    ) -> None:
        """``has_status``: the graph's last output is not 0 if an assumption has failed."""
        self.graph = graph
        self._has_status = has_status
        self._tally = tally
        self._inner = inner
        self._spare_copies = SpareCopies()
        self._subclassed = [position for position, value in enumerate(inputs) if has_own_behaviour(value)]
        self._savers = savers_for(graph)
        self.novelty = Novelty(graph, inputs)
        self.trial: GraphTrial | None = None
        # The search fills these in.
        self.effects = GraphEffects()
        self.compiled: Function = graph.forward
        self.counts = Counts()
        self.fits_sizes: Callable[[Values], bool] | None = None
        """What a backend in another process relies on, which the trace's guards therefore lack."""
        self.needs_the_host = False
        """A call reads a value from the device or runs Python, which a CUDA graph of the program's would not repeat."""

    @property
    def has_double_backward(self) -> bool:
        """It needs the inputs kept, which would defeat a checkpoint or whatever else takes the saved tensors."""
        if (backward := self.effects.backward) is None:
            return self.effects.is_repeatable and not self.effects.written
        return backward.obstacle is None and not (backward.is_opaque or self.counts.graphs != 1 or saves_elsewhere())

    def plain(self, inputs: Values) -> tuple[object, ...]:
        given = list(inputs)
        for position in self._subclassed:
            given[position] = plain_view(given[position])
        return tuple(given)

    def call(self, *inputs: object) -> Values:
        if self._subclassed:
            inputs = self.plain(inputs)
        if self.fits_sizes is not None and not self.fits_sizes(inputs):
            raise Unfit
        effects = self.effects
        novelty = self.novelty
        tally = self._tally
        backward = effects.backward
        runs_plainly = (backward is not None or effects.overlap is not None) and self._must_run_plainly(inputs)
        if (trial := self.trial) is not None and trial.thread == threading.get_ident():
            return self._outputs(
                lambda *given: trial.run_graph(self.graph, given, effects.written, effects.repointed), inputs, (), 0
            )
        if (self.needs_the_host or novelty.zeros) and is_capturing():
            raise Unfit
        if (novelty.checked_with or novelty.zeros or novelty.batch_sizes) and novelty.needs_check(inputs):
            raise Unchecked
        graphs = 0 if runs_plainly else self.counts.graphs
        tally.graphs += graphs
        run = self._run_plainly if runs_plainly else self.compiled if tally.measured is None else self._run_measured
        if not effects.is_repeatable:
            statistics: Values = [inputs[effects.written[index]] for index in effects.unversioned]
            before = versions(statistics)
            with blocks_closed(self._savers) if self._savers else _NO_BLOCKS:
                outputs = run(*inputs) if backward is None or not graphs else backward.run(run, inputs, (), graphs)
            # An earlier call's backward relies on these versions.
            for tensor, number in zip(statistics, before, strict=True):
                set_version(tensor, number)
            return outputs
        if not (effects.written or effects.repointed):
            if backward is not None or self._has_status or self._savers:
                return self._outputs(run, inputs, (), graphs)
            try:
                return run(*inputs)
            except Exception as error:
                self._take_back(error, (), graphs)
                raise
        if effects.saves_together:
            return self._with_writes_saved_together(run, inputs, graphs)
        if effects.staged is not None:
            others = [position for position in effects.written if position not in effects.staged.positions]
            return effects.staged.run(lambda given: self._with_writes_saved(run, given, others, graphs), inputs)
        return self._with_writes_saved(run, inputs, effects.written, graphs)

    def call_with_inner_backward(self, *inputs: object) -> Values:
        if self._inner is None or not self._inner.fits(inputs):
            raise Unfit
        return self._inner.with_histories(self.call(*inputs))

    def _must_run_plainly(self, inputs: Values) -> bool:
        """Whether only the uncompiled graph is right for these inputs. Raises ``Unfit`` where not even that is."""
        backward, overlap, staged = self.effects.backward, self.effects.overlap, self.effects.staged
        if backward is not None and backward.is_outgrown:
            raise Unfit
        if overlap is not None:
            pairs = overlap.of(inputs)
            if pairs and is_hidden(inputs, pairs) and staged is None:
                return True
            if pairs != overlap.compiled_for or not overlap.has_same_ties(inputs):
                raise Unfit
        if staged is not None and any(inputs[position].is_leaf for position in staged.positions):
            raise Unfit
        return backward is not None and backward.runs_plainly

    @cached_property
    def _plain_forward(self) -> Function:
        return plain_forward(self.graph)

    def _run_plainly(self, *inputs: object) -> Values:
        outputs = self._plain_forward(*inputs)
        return outputs if self.effects.backward is None else self.effects.backward.left_to_autograd(outputs)

    def _run_measured(self, *inputs: object) -> Values:
        if (measured := self._tally.measured) is not None:
            measured.append(self.counts)
        with profiling.inside_a_graph():
            return self.compiled(*inputs)

    def _with_writes_saved(self, run: Function, inputs: Values, written: list[int], graphs: int) -> Values:
        parts = self.effects.parts
        try:
            saved: list[Any] = [
                SavedParts(inputs[at], parts[at], inputs) if at in parts else SavedTensor(inputs[at]) for at in written
            ]
        except (IndexError, RuntimeError):
            # The place of a write lies out of bounds, or there is no room for a copy.
            self._tally.graphs -= graphs
            raise Unfit from None
        saved += [SavedTensor(inputs[position], values=False) for position in self.effects.repointed]
        outputs = self._outputs(run, inputs, saved, graphs)
        # An earlier call's backward relies on these versions.
        for index in self.effects.unversioned:
            saved[index].restore_version()
        return outputs

    def _with_writes_saved_together(self, run: Function, inputs: Values, graphs: int) -> Values:
        written = [inputs[position] for position in self.effects.written]
        saved = self._spare_copies.take(written)
        try:
            outputs = self._outputs(run, inputs, [saved], graphs)
            for index in self.effects.unversioned:
                saved.restore_version(index)
            return outputs
        finally:
            self._spare_copies.give_back(saved)

    def _outputs(self, run: Function, inputs: Values, saved: Sequence[Any], graphs: int) -> Values:
        """``graphs``: how many compiled graphs ``run`` executes."""
        backward = self.effects.backward
        restores = [save() for save in self._savers] if self._savers else None
        try:
            outputs = run(*inputs) if backward is None or not graphs else backward.run(run, inputs, saved, graphs)
            if not self._has_status:
                return outputs
            if status := outputs[-1].item():
                raise Miss(status=status)
            return outputs[:-1]
        except BaseException as error:
            if restores is not None:
                close_blocks(error, restores)
            if isinstance(error, Exception):
                self._take_back(error, saved, graphs)
            raise

    def _take_back(self, error: Exception, saved: Sequence[SavedTensor], graphs: int) -> None:
        """Raises ``Failed``, unless ``error`` is to go on as it is."""
        if is_checkpoint_signal(error):
            return
        self._tally.graphs -= graphs
        for tensor in reversed(saved):
            tensor.restore()
        if not isinstance(error, Miss):
            raise Failed(error) from None
