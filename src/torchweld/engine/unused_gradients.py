"""Leaving a gradient None where eager does.

A compiled backward is one node. It takes zeros for an output that the loss does not use, and so gives zeros to the
parameters that only this output depends on. An optimizer would then decay weights that eager leaves alone.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchweld.host.modes import current_backward_node, has_gradient_hooks

Reach = dict[int, int]
"""For each differentiable output, the inputs that it depends on, as a bit for each position."""


def reach_of(outputs: Sequence[Any], leaves: Mapping[int, torch.Tensor]) -> Reach:
    """From a plain run. Empty where all outputs depend on the same inputs."""
    bits = {id(leaf): 1 << position for position, leaf in leaves.items()}
    known: dict[Any, int] = {None: 0}
    reach = {}
    for index, output in enumerate(outputs):
        pending: list[Any] = [getattr(output, "grad_fn", None)]
        while pending:
            node = pending[-1]
            below = [] if node in known else [child for child, _ in node.next_functions]
            if unknown := [child for child in below if child not in known]:
                pending += unknown
            elif pending.pop() not in known:
                known[node] = bits.get(id(getattr(node, "variable", None)), 0)
                for child in below:
                    known[node] |= known[child]
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            reach[index] = known[output.grad_fn]
    return reach if len(set(reach.values())) > 1 else {}


def watch(reach: Reach, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    node = outputs[next(iter(reach))].grad_fn
    if "CompiledFunction" in type(node).__name__:
        slots = {outputs[index].output_nr: bits for index, bits in reach.items() if outputs[index].grad_fn is node}
        node.register_hook(_pruning(slots, list(map(id, inputs))))


def _pruning(slots: dict[int, int], input_ids: list[int]) -> Callable[..., Any]:
    def prune(gradients: tuple[Any, ...], received: tuple[Any, ...]) -> tuple[Any, ...] | None:
        used = 0
        for slot, gradient in enumerate(received):
            if gradient is not None:
                used |= slots.get(slot, -1)
        if all(bits & used == bits for bits in slots.values()):
            return None
        unused = {identity for position, identity in enumerate(input_ids) if not used >> position & 1}
        leaves = [getattr(node, "variable", None) for node, _ in current_backward_node().next_functions]
        # A hook would be called with None, which it does not expect.
        drop = [leaf is not None and id(leaf) in unused and not has_gradient_hooks(leaf) for leaf in leaves]
        return tuple(None if dropped else gradient for gradient, dropped in zip(gradients, drop, strict=True))

    return prune
