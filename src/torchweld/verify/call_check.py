"""The call check: a whole trial call, taken back, against eager's answer to the same call.

The trial runs the captured graph plainly, so a difference here is Dynamo's or a repair's. What the backend made
of that graph is the graph check's business. Only code that has passed that check may run in the graph's place.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.dynamo.graphs import quiet_forward
from torchweld.host.eager.modes import modes_kept, unobserved
from torchweld.host.eager.tensors import copy_of_values, flatten, history_of, is_ordinary, plain_tensors, storage_key
from torchweld.internal import Signal
from torchweld.observe.copies import Copies, StateChange, undo
from torchweld.observe.journal import SavedTensor
from torchweld.observe.snapshot import Snapshot
from torchweld.observe.stand_ins import as_intermediate, stand_ins
from torchweld.observe.streams import RandomState
from torchweld.purity.reach import CONTAINERS
from torchweld.verify.rerun import Rerun
from torchweld.verify.structure import Comparison
from torchweld.verify.uninitialized import MarkingRun

CHECKED = (
    "results, their types, strides and aliasing, changed arguments, buffers, .grad and hooks, Python state and random "
    "streams, against eager"
)
_MOST_ITEMS_WATCHED = 4096
_WRITTEN = "a tensor that is changed in place"
CodeChoice = Callable[[Sequence[Any]], Callable[..., Any] | None]
"""For a graph's inputs, compiled code to run in its place, if any."""


class CannotTakeBack(Signal):
    """A trial of this call would do something that cannot be undone."""


@dataclass(frozen=True)
class Mismatch:
    message: str
    may_be_lazy_setup: bool = False
    """Only eager changed something, as it does when it fills a cache for the first time."""


class CallCheck:
    """A trial is undone by the list of what it writes, which the trace has given. No other object is touched."""

    def __init__(self, code_for: CodeChoice | None = None) -> None:
        self.thread = threading.get_ident()
        self._code_for = code_for
        self._listed = Copies()
        """What the trial will write, to undo it."""
        self._inputs = Copies()
        self._before = Copies()
        """All that the trace has looked at, to see what eager does to it."""
        self._watched: list[Any] = []
        self._has_reached_its_writes = False
        self._changes: list[StateChange] = []
        self._saved: list[SavedTensor] = []
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: dict[int, Any] = {}
        self._result: Any = None
        self._marks: MarkingRun | None = None
        self._rerun: Rerun | None = None
        self.emitted_to: list[Any] = []
        """The streams and progress bars that eager writes to, and the trial does not."""
        self.inputs: Sequence[Any] = ()
        """The graph's inputs in the trial."""

    def will_change(self, target: Any, attributes: Iterable[str] = ()) -> None:
        if id(target) in self._made:
            return
        if not self._listed.add(target, attributes=attributes):
            raise CannotTakeBack(f"the call changes a {type(target).__name__}")
        self._watched.append((target, attributes))

    def reads(self, found: Any) -> None:
        """A module's globals are left out, since most of what changes them has nothing to do with the call."""
        is_large = isinstance(found, CONTAINERS) and len(found) > _MOST_ITEMS_WATCHED
        is_globals = isinstance(found, ModuleType) or (type(found) is dict and "__builtins__" in found)
        if not (is_large or is_globals or id(found) in self._made):
            self._watched.append((found, ()))

    def has_made(self, values: Iterable[Any]) -> None:
        """Values that the call makes before the graph. They are not old state, since eager makes its own."""
        self._made = {id(leaf): leaf for leaf in flatten(list(values))[0]}

    def run_graph(
        self, graph: GraphModule, inputs: Sequence[Any], written: Iterable[int], repointed: Iterable[int]
    ) -> Any:
        self.inputs = inputs
        written = list(written)
        for value in inputs:
            if isinstance(value, torch.Tensor) and id(value) not in self._made:
                self._inputs.add(value)
                self.reads(value)
        self._saved = [SavedTensor(inputs[position]) for position in written]
        given = stand_ins(inputs)[0]
        self._written = [(inputs[position], given[position]) for position in repointed]
        self._marks = MarkingRun(graph) if MarkingRun.is_needed(graph) else None
        code = self._code_for(inputs) if self._code_for and not self._marks else None
        # Plain runs would lie as far from wrong code as eager does, and so excuse it.
        self._rerun = None if code else Rerun(graph, inputs, dict(zip(written, self._saved, strict=True)))
        outputs = self._marks.run(*given) if self._marks else (code or quiet_forward(graph))(*given)
        outputs = _without_activations(outputs)
        if self._rerun is not None:
            self._rerun.outputs = outputs
        # Python's writes all follow the graph. What other threads have written meanwhile is not ours to undo.
        self._listed.refresh()
        self._has_reached_its_writes = True
        return outputs

    def trial(self, run: Callable[[], Any]) -> Any:
        """Run, remember all that happened, and take it back."""
        start = RandomState()
        try:
            with modes_kept(), unobserved():
                self._result = run()
            shared = [saved.tensor for saved in self._saved if id(saved.tensor) not in self._made]
            self._written += [(tensor, copy_of_values(tensor)) for tensor in shared]
            self._streams = RandomState()
        finally:
            self._take_back()
            start.restore()
        for found, attributes in self._watched:
            self._before.add(found, attributes=attributes)
        return self._result

    def _take_back(self) -> None:
        listed = self._listed.changes() if self._has_reached_its_writes else []
        self._changes = list({change.key: change for change in (*listed, *self._inputs.changes())}.values())
        undo(self._changes)
        for saved in reversed(self._saved):
            # A result that was written in place keeps its values for the comparison.
            if id(saved.tensor) not in self._made:
                saved.restore()
        self._saved = []

    def compare(self, answer: Any) -> Mismatch | None:
        """Call this straight after eager."""
        eagers = {change.key: change for change in self._before.changes()}
        comparison = Comparison(self._before, self._marks, self._rerun)
        with torch.no_grad():
            found = comparison.difference(self._result, answer, "the result")
            for tensor, values in self._written:
                with plain_tensors():
                    found = found or comparison.values(values, tensor.detach(), _WRITTEN, made_as=tensor)
            for change in self._changes:
                now = eagers.pop(change.key).after if change.key in eagers else change.before
                found = found or _state_difference(comparison, change.after, now, change.label)
            if streams := self._streams.differs_from(RandomState()):
                found = found or f"the random stream of {streams[0]} ends elsewhere than in eager"
            if found:
                return Mismatch(found)
            ours = {storage_key(tensor) for tensor, _ in self._written}
            if any(storage_key(tensor) not in ours for tensor in self._before.written_tensors()):
                return Mismatch("eager changes a tensor in place, and the compiled call does not", True)
            ignored = Snapshot(self.emitted_to)
            for change in eagers.values():
                if not ignored.has_copied(change.target) and (
                    found := _state_difference(Comparison(Copies()), change.before, change.after, change.label)
                ):
                    return Mismatch(found, True)
        return None


def _without_activations(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs without the autograd graph behind them, whose saved tensors would lie beside eager's."""
    computed = {id(value): value for value in outputs if is_ordinary(value) and history_of(value) is not None}
    cut = {key: as_intermediate(value.detach().requires_grad_()) for key, value in computed.items()}
    return tuple(cut.get(id(value), value) for value in outputs)


def _state_difference(comparison: Comparison, got: Any, want: Any, label: str) -> str | None:
    found = comparison.difference(got, want, label)
    return found and f"after the call, {found}"
