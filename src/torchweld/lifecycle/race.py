"""Timing a program against eager on the user's own calls, to tell its speed and to give way where it loses."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from torchweld.host.backends import Backend
from torchweld.host.eager.devices import devices_of, is_capturing, is_half_empty, synchronize
from torchweld.host.eager.modes import after_backward, saves_elsewhere
from torchweld.host.eager.tensors import flatten, plain_tensors
from torchweld.policy import POLICY
from torchweld.runtime.autograd.inner_backward import is_spent
from torchweld.runtime.calls import Args, Kwargs


class CallKind(NamedTuple):
    """The calls that are taken to cost the same."""

    sizes: tuple[torch.Size | None, ...]
    has_gradients: bool
    devices: frozenset[torch.device] = frozenset()

    @property
    def values(self) -> int:
        return sum(map(math.prod, filter(None, self.sizes)))

    @property
    def group(self) -> Hashable:
        """The kinds that are judged together. Their arguments' sizes are within a factor of two."""
        return len(self.sizes), self.values.bit_length(), self.has_gradients, self.devices

    def __str__(self) -> str:
        sizes = ", ".join(str(list(size or ())) for size in self.sizes)
        return f"{'training calls' if self.has_gradients else 'calls'} with sizes like {sizes or 'these'}"


def kind_of(args: Args, kwargs: Kwargs) -> CallKind | None:
    """None in a capture, for nested tensors, and under a checkpoint, whose recomputation must go the same way."""
    has_gradients = torch.is_grad_enabled()
    sizes = sizes_of(args, kwargs)
    if None in sizes or (has_gradients and saves_elsewhere()) or is_capturing():
        return None
    return CallKind(sizes, has_gradients, devices_of((*args, *kwargs.values())))


def sizes_of(args: Args, kwargs: Kwargs) -> tuple[torch.Size | None, ...]:
    """None stands for a tensor that has no shape."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    with plain_tensors():
        return tuple([None if is_lazy(tensor) or tensor.is_nested else tensor.shape for tensor in tensors])


def now(devices: Iterable[torch.device] = ()) -> float:
    """The time once the accelerators have caught up."""
    synchronize(devices)
    return time.perf_counter()


def is_harmless(backend: Backend, kind: CallKind) -> bool:
    """Eager rounds otherwise than compiled code, may draw other random numbers, and may need more memory."""
    if torch.are_deterministic_algorithms_enabled() or not backend.eager_random or backend.tolerance:
        return False
    return all(map(is_half_empty, kind.devices))


def _backward_nodes(result: object) -> set[Node] | None:
    """None for a result that cannot be looked into, whose backward may be still to come."""
    try:
        leaves = flatten(result)[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # Even asking for ``grad_fn`` raises, of some views whose base has been written since.
        with plain_tensors():
            nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    except Exception:
        return None
    return nodes if tensors or all(leaf is None or type(leaf) in (int, float) for leaf in leaves) else None


class Timing(NamedTuple):
    kind: CallKind
    seconds: float


class Pair(NamedTuple):
    """The seconds of two calls of about the same size."""

    kind: CallKind
    compiled: float
    eager: float


@dataclass
class _OpenTurn:
    kind: CallKind
    rival: Timing | None
    """In eager's turn: the compiled call that it is measured against."""
    seconds: list[float] = field(default_factory=list)


class Race:
    """Gives eager a turn whenever a compiled call of about that size has been timed. Either gives the same answer.

    A turn that has gradients lasts until the end of the backward through it, however many calls that takes.
    """

    def __init__(self, kind: CallKind, most_pairs: int, clock: Callable[[], float] | None = None) -> None:
        self._most_pairs = most_pairs
        self._clock = clock or partial(now, kind.devices)
        self._devices = kind.devices
        self._unpaired: list[Timing] = []
        self._pairs_by_group: Counter[Hashable] = Counter()
        self._turn: _OpenTurn | None = None
        self._calls = 0
        self._holds_its_backward = False
        self.pairs: list[Pair] = []

    def run(self, kind: CallKind | None, eager: Callable[[], object], compiled: Callable[[], object]) -> object:
        self._calls += 1
        if kind is None or kind.devices != self._devices:
            return compiled()
        turn = self._turn if self._turn and kind.has_gradients else _OpenTurn(kind, self._rival_for(kind))
        start = self._clock()
        result = compiled() if turn.rival is None else eager()
        turn.seconds.append(self._clock() - start)
        nodes = _backward_nodes(result) if kind.has_gradients else set()
        self._holds_its_backward |= bool(nodes and all(map(is_spent, nodes)))
        if nodes and self._holds_its_backward:
            nodes = set()
        if nodes:
            self._await_backward(turn, nodes)
        elif nodes is not None and turn is not self._turn:
            self._note(turn)
        return result

    def _rival_for(self, kind: CallKind) -> Timing | None:
        if self._pairs_by_group.setdefault(kind.group, 0) >= POLICY.race_samples:
            return None
        alike = (timing for timing in reversed(self._unpaired) if timing.kind.group == kind.group)
        return next((timing for timing in alike if POLICY.are_comparable(timing.kind.values, kind.values)), None)

    def _await_backward(self, turn: _OpenTurn, nodes: set[Node]) -> None:
        def backward_begins(gradients: object) -> None:
            if turn is self._turn:
                self._turn = None
                begin = self._clock()
                after_backward(lambda: self._note(turn, self._clock() - begin))

        def has_no_backward() -> None:
            if turn is self._turn:
                self._turn = None
                self._note(turn)

        self._turn = turn
        for node in nodes:
            node.register_prehook(backward_begins)
        # The hook dies with the nodes, as when a model is evaluated without ``no_grad``.
        weakref.finalize(backward_begins, has_no_backward).atexit = False

    def _note(self, turn: _OpenTurn, backward: float = 0.0) -> None:
        seconds = (sum(turn.seconds) + backward) / len(turn.seconds)
        if turn.rival is None:
            self._unpaired.append(Timing(turn.kind, seconds))
        else:
            self._unpaired = [timing for timing in self._unpaired if timing is not turn.rival]
            self._pairs_by_group[turn.kind.group] += 1
            self.pairs.append(Pair(turn.kind, turn.rival.seconds, seconds))

    @property
    def is_over(self) -> bool:
        is_settled = min(self._pairs_by_group.values(), default=0) >= POLICY.race_samples
        return is_settled or len(self.pairs) >= self._most_pairs or self._calls >= POLICY.most_race_calls
