"""What eager's autograd graph looks like between a graph's inputs and its outputs, read from one plain run.

Sets of inputs and sets of results are integers, with a bit for each position.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from torchweld.host.eager.backward import Edge, edge_of, saves_tensors
from torchweld.host.eager.isolation import view_base
from torchweld.host.eager.tensors import storage_key
from torchweld.runtime.calls import Values

_MAY_DIVIDE_BY_ZERO = re.compile(
    r"(R?[Ss]qrt|Log(2|10|1p|it|det|sumexp)?|Xlogy|Div|Reciprocal|Pow|Exp|Std(Mean)?|A(cos|sin|tan)[h2]?"
    r"|Linalg.*|Erfinv|Hypot|KlDiv)Backward"
)


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def union(sets: Mapping[int, int], bits: int) -> int:
    total = 0
    for member in members(bits):
        total |= sets[member]
    return total


def leaves_of(inputs: Values) -> dict[int, int]:
    """Before a run on stand-ins: the inputs that each leaf, given by its ``id``, takes the gradient of."""
    leaves: dict[int, int] = defaultdict(int)
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            node: Any = value.grad_fn
            while node is not None and node.next_functions:
                node = node.next_functions[0][0]
            leaves[id(getattr(node, "variable", value))] |= 1 << position
    return leaves


def results_of(ends: Values) -> Values:
    """The outputs and written inputs, and then the base of each, which a backend may return in a view's place."""
    return [*ends, *(view_base(end) if isinstance(end, torch.Tensor) else None for end in ends)]


class History:
    """A *result* is a position in ``results_of``. Where one tensor stands in several, the first stands for all."""

    def __init__(self, ends: Values, inputs: Values, leaves: Mapping[int, int], reads: Sequence[int]) -> None:
        results = results_of(ends)
        edges = {i: edge_of(value) for i, value in enumerate(results) if getattr(value, "grad_fn", None) is not None}
        at: dict[Edge, int] = {}
        self.ends = len(ends)
        self.frozen = {at for at, value in enumerate(inputs) if not getattr(value, "requires_grad", True)}
        self.reads = {index: reads[index % len(ends)] if index % len(ends) < len(reads) else -1 for index in edges}
        """The inputs that each result's values depend on."""
        self.first = {index: at.setdefault(edge, index) for index, edge in edges.items()}
        self.memory = {index: storage_key(results[index]) for index in edges}
        given = {storage_key(value) for value in inputs if isinstance(value, torch.Tensor)}
        self.computed = [index for index in edges if index < len(ends) and self.memory[index] not in given]
        """The differentiable outputs that are no view of an input."""

        nodes = _inputs_first(node for node, _ in at)
        reach: dict[Node | None, int] = {None: 0}
        nearest: dict[Node | None, int] = {None: 0}
        for node in nodes:
            reach[node] = leaves.get(id(getattr(node, "variable", None)), 0)
            nearest[node] = 0
            for edge in node.next_functions:
                reach[node] |= reach[edge[0]]
                nearest[node] |= 1 << at[edge] if edge in at else nearest[edge[0]]
        self.reach = {index: reach[node] for (node, _), index in at.items()}
        """The inputs that get a gradient from each result."""
        self.nearest = {index: nearest[node] for (node, _), index in at.items()}
        """The other results that its gradient comes to first."""
        self.all_reach = union(self.reach, sum(1 << index for index in self.reach))
        self.has_several = len({self.first[index] for index in edges if index < len(ends)}) > 1

        users: dict[Node | None, int] = defaultdict(int)
        for (node, _), index in at.items():
            users[node] |= 1 << index
        for node in reversed(nodes):
            for child, _ in node.next_functions:
                users[child] |= users[node]
        saving = {(users[node], reach[node]) for node in nodes if saves_tensors(node)}
        self.spends = dict.fromkeys(at.values(), 0)
        """The results that eager cannot differentiate after a backward from this one."""
        self.always_spends = dict(self.spends)
        """The same, for a backward that is asked for only some of the gradients."""
        for sharing, reached in saving:
            for index in members(sharing):
                self.spends[index] |= sharing
                if reached == self.reach[index]:
                    self.always_spends[index] |= sharing
        self.singular = {users[node] for node in nodes if _MAY_DIVIDE_BY_ZERO.match(type(node).__name__)}
        """For each step that can turn a gradient of zeros into NaN: the results that depend on it."""
        self.custom = {users[node] for node in nodes if _is_a_custom_backward(node)}
        """The same for each step that may turn it into anything."""
        viewed = set(self.memory.values())
        self.gated = [
            position
            for position in members(self._reached_by_only_some())
            if inputs[position].grad_fn is not None and storage_key(inputs[position]) not in viewed
        ]
        """The inputs with a history of their own that one output's backward must leave alone for another's."""

    def _reached_by_only_some(self) -> int:
        outputs = {self.first[index] for index in self.computed}
        found = 0
        for index in outputs:
            for other in outputs:
                if not self.spends[index] >> other & 1:
                    found |= self.reach[other] & ~self.reach[index]
        return found


def _is_a_custom_backward(node: Node) -> bool:
    """That of a custom operator is taken to be a derivative."""
    return isinstance(node, BackwardCFunction) and not type(node).__name__.startswith("GeneratedBackwardFor")


def _inputs_first(roots: Iterable[Node]) -> list[Node]:
    done: dict[Node | None, None] = {None: None}
    pending: list[Any] = list(roots)
    while pending:
        below = [] if pending[-1] in done else [child for child, _ in pending[-1].next_functions if child not in done]
        if below:
            pending += below
        else:
            done[pending.pop()] = None
    return [node for node in done if node is not None]
