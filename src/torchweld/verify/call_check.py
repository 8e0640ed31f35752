"""The call check: a whole trial call, taken back, against eager's answer to the same call.

The trial runs the captured graph plainly, so a difference here is Dynamo's or a repair's. What the backend made
of that graph is the graph check's business.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.graphs import quiet_forward
from torchweld.host.modes import modes_kept, unobserved
from torchweld.host.tensors import flatten, plain_tensors, storage_key
from torchweld.internal import Signal
from torchweld.observe.journal import SavedTensor
from torchweld.observe.snapshot import Change, Snapshot, undo
from torchweld.observe.streams import RandomState
from torchweld.verify.graph_run import stand_ins
from torchweld.verify.structure import Comparison
from torchweld.verify.uninitialized import MarkingRun

CHECKED = (
    "results, their types and aliasing, changed arguments, buffers, Python state and random streams, against eager"
)


class CannotTakeBack(Signal):
    """A trial of this call would do something that cannot be undone."""


@dataclass(frozen=True)
class Mismatch:
    message: str
    may_be_lazy_setup: bool = False
    """Only eager changed something, as it does when it fills a cache for the first time."""


class CallCheck:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.thread = threading.get_ident()
        self._before = Snapshot(roots)
        self._locks: list[Any] = []
        self._changes: list[Change] = []
        self._saved: list[SavedTensor] = []
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._targets: list[Any] = []
        self._made: dict[int, Any] = {}
        self._result: Any = None
        self._marks: MarkingRun | None = None
        self.emitted_to: list[Any] = []
        """The streams and bars that only eager writes to."""
        self.inputs: Sequence[Any] = ()
        """The graph's inputs in the trial."""

    def takes_over(self, releases: list[Callable[[], None]]) -> None:
        """Hold the locks until the trial is undone, or it would undo what other threads have done under them."""
        self._locks, releases[:] = list(releases), []
        if self._locks:
            self._before.refresh()

    def will_change(self, objects: Iterable[Any]) -> None:
        for target in objects:
            self._targets.append(target)
            if not self._before.add_written(target):
                raise CannotTakeBack(f"the call advances a {type(target).__name__}")

    def has_made(self, values: Iterable[Any]) -> None:
        """What is made anew before the graph is an input of it, but eager makes its own."""
        self._made = {id(leaf): leaf for leaf in flatten(list(values))[0]}

    def run_graph(
        self, graph: GraphModule, inputs: Sequence[Any], written: Iterable[int], repointed: Iterable[int]
    ) -> Any:
        self.inputs = inputs
        self._before.add(value for value in inputs if id(value) not in self._made)
        self._saved = [SavedTensor(inputs[position]) for position in written]
        given = stand_ins(inputs)[0]
        self._written = [(inputs[position], given[position]) for position in repointed]
        if not MarkingRun.is_needed(graph):
            return quiet_forward(graph)(*given)
        self._marks = MarkingRun(graph)
        return self._marks.run(*given)

    def trial(self, run: Callable[[], Any]) -> Any:
        """Run, remember all that happened, and take it back."""
        start = RandomState()
        try:
            with modes_kept(), unobserved():
                self._result = run()
            with plain_tensors():
                shared = [saved.tensor for saved in self._saved if id(saved.tensor) not in self._made]
                self._written += [(tensor, tensor.detach().clone()) for tensor in shared]
            self._streams = RandomState()
        finally:
            try:
                self._take_back()
                start.restore()
            finally:
                while self._locks:
                    self._locks.pop()()
        return self._result

    def _take_back(self) -> None:
        # Another thread's changes are not ours to undo.
        ours = Snapshot(self._targets) if threading.active_count() > 1 else None
        self._changes = [c for c in self._before.changes() if ours is None or _is_ours(c, ours, self._targets)]
        undo(self._changes)
        for saved in reversed(self._saved):
            # A result that was written in place keeps its values for the comparison.
            if id(saved.tensor) not in self._made:
                saved.restore()
        self._saved = []

    def compare(self, answer: Any) -> Mismatch | None:
        """Call this straight after eager."""
        eagers = {change.key: change for change in self._before.changes()}
        comparison = Comparison(self._before, self._marks)
        with torch.no_grad():
            found = comparison.difference(self._result, answer, "the result")
            for tensor, values in self._written:
                with plain_tensors():
                    found = found or comparison.values(values, tensor.detach(), "a tensor that is changed in place")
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
                if change.target not in ignored and (
                    found := _state_difference(Comparison(Snapshot()), change.before, change.after, change.label)
                ):
                    return Mismatch(found, True)
        return None


def _is_ours(change: Change, reached: Snapshot, targets: list[Any]) -> bool:
    return change.target in reached or any(change.target is getattr(t, "__dict__", None) for t in targets)


def _state_difference(comparison: Comparison, got: Any, want: Any, label: str) -> str | None:
    found = comparison.difference(got, want, label)
    return found and f"after the call, {found}"
