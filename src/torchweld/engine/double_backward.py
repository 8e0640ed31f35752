"""Gradients of gradients through a compiled graph.

A compiled backward cannot be differentiated. So where a backward is asked to build a graph, the captured graph runs
again plainly on the call's inputs, and its gradients take the place of the compiled ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from torchweld.host.isolation import view_base
from torchweld.host.modes import backward_keeps_graph, current_backward_node, modes_kept, save_modes
from torchweld.host.tensors import flatten, storage_key, versions
from torchweld.observe.journal import SavedTensor
from torchweld.observe.streams import RandomState, random_streams_kept


def computed_outputs(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    """From a plain run: the differentiable outputs that are no view of an input."""
    given = {storage_key(value) for value in inputs if isinstance(value, torch.Tensor)}
    return [i for i, out in enumerate(outputs) if getattr(out, "grad_fn", None) and storage_key(out) not in given]


def notice(answer: Any, tell: Callable[[], None]) -> None:
    """Call ``tell`` if a backward through an eager call's result builds a graph."""

    def look(gradients: Any) -> None:
        if torch.is_grad_enabled():
            tell()

    for value in flatten(answer)[0]:
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            value.grad_fn.register_prehook(look)


def forbid(outputs: Sequence[Any], computed: Sequence[int]) -> None:
    """A backend that compiles no backward would differentiate a traced one, and silently leave out terms."""

    def refuse(gradients: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError("torchweld has no double backward through a compiled autograd.Function or sealed code")

    for index in computed:
        output = outputs[index]
        if output.grad_fn is not None and not _is_compiled(output) and not _is_compiled(view_base(output)):
            output.grad_fn.register_prehook(refuse)


class Replay:
    """What one call needs to run again. It is made before the call, and lives as long as the call's saved tensors."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        only_read: Sequence[int],
        written: Mapping[int, SavedTensor],
        draws: bool,
    ) -> None:
        self._graph, self._inputs, self._only_read, self._written = graph, inputs, only_read, written
        self._restore_modes = save_modes()
        self._streams = [RandomState(("torch",))] if draws else []
        self._slots: dict[int, tuple[int, bool]] = {}
        """For each output of the compiled node: the graph's output, and whether that is a view of it."""

    def watch(self, outputs: Sequence[Any], computed: Sequence[int]) -> None:
        node = None
        for index in computed:
            output = outputs[index]
            tensor: Any = output
            if node is None or output.grad_fn is not node:
                tensor = output if _is_compiled(output) else view_base(output)
                if not _is_compiled(tensor) or (node is not None and tensor.grad_fn is not node):
                    continue
                node = tensor.grad_fn
            self._slots.setdefault(tensor.output_nr, (index, tensor is not output))
        if node is not None:
            self._versions = self._versions_now()
            self._streams += [RandomState(("torch",))] if self._streams else []
            node.register_hook(self._after_backward)

    def _versions_now(self) -> list[int | None]:
        return versions([self._inputs[position] for position in self._only_read])

    def _after_backward(self, gradients: tuple[Any, ...], received: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """None leaves the compiled gradients, which raise if they are differentiated."""
        better = self._differentiable(gradients, received) if torch.is_grad_enabled() and self._inputs else None
        if not backward_keeps_graph():
            self._inputs, self._written, self._streams = (), {}, []
        return better

    def _differentiable(self, gradients: tuple[Any, ...], received: tuple[Any, ...]) -> tuple[Any, ...] | None:
        seeds = {slot: gradient for slot, gradient in enumerate(received) if gradient is not None}
        if not seeds or not seeds.keys() <= self._slots.keys() or self._versions != self._versions_now():
            return None
        given, aliases = list(self._inputs), dict[Any, torch.Tensor]()
        for position, value in enumerate(given):
            if position in self._written:
                given[position] = self._written[position].as_it_was()
            elif isinstance(value, torch.Tensor) and value.requires_grad:
                # An alias has no hooks, and takes no gradient by way of another input that was computed from it.
                edge = get_gradient_edge(value)
                given[position] = aliases.setdefault((edge.node, edge.output_nr), value.view_as(value))
        # A custom function lists an edge for each tensor, where the hook is given a gradient.
        edges = [
            edge if gradient is not None else None
            for edge, gradient in zip(current_backward_node().next_functions, gradients, strict=True)
        ]
        wanted = [edge for edge in edges if edge is not None]
        if not wanted or len(set(wanted)) < len(wanted) or not aliases.keys() >= set(wanted):
            return None
        if (outputs := self._run(given)) is None:
            return None
        ends: list[Any] = [
            view_base(outputs[i]) if is_view else outputs[i] for i, is_view in map(self._slots.__getitem__, seeds)
        ]
        if any(end is None or end.shape != seed.shape for end, seed in zip(ends, seeds.values(), strict=True)):
            return None
        found = torch.autograd.grad(
            ends, [aliases[edge] for edge in wanted], list(seeds.values()), create_graph=True, allow_unused=True
        )
        by_edge = dict(zip(wanted, found, strict=True))
        # A gradient hook would not expect None.
        return tuple(
            None if edge is None else torch.zeros_like(old) if by_edge[edge] is None else by_edge[edge]
            for edge, old in zip(edges, gradients, strict=True)
        )

    def _run(self, given: list[Any]) -> Any:
        """None where the compiled graph drew other random numbers than the plain one does."""
        with modes_kept(), random_streams_kept():
            self._restore_modes()
            if self._streams:
                self._streams[0].restore()
            outputs = self._graph.forward(*given)
            return None if self._streams and self._streams[1].differs_from(RandomState(("torch",))) else outputs


def _is_compiled(tensor: Any) -> bool:
    return type(getattr(tensor, "grad_fn", None)).__name__ == "CompiledFunctionBackward"
