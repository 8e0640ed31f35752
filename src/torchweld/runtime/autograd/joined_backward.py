"""Making the one backward of a compiled graph behave as eager's many nodes do.

The compiled backward serves an ordinary training step. It cannot be differentiated, run twice, or stopped at an output
that another was computed from. Where a backward needs one of these, the graph runs again plainly and eager's own nodes
give the gradients. Where it cannot run again the backward raises, and later calls run the graph plainly.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from itertools import zip_longest

import torch
from torch.fx import GraphModule

from torchweld.host.dynamo.graph_inputs import has_opaque_backward, has_opaque_draws, outputs_behind_opaque_code
from torchweld.host.dynamo.graphs import plain_forward
from torchweld.host.eager.modes import modes_kept, saves_elsewhere, unobserved
from torchweld.observe.journal import SavedTensor
from torchweld.observe.streams import random_streams_kept
from torchweld.runtime.autograd import double_backward
from torchweld.runtime.autograd.call_backward import CallBackward
from torchweld.runtime.autograd.output_history import History, members
from torchweld.runtime.autograd.output_links import Wiring
from torchweld.runtime.autograd.replay import Replay, input_key, tensor_key
from torchweld.runtime.autograd.saved_outputs import SavedOutputs, positions_of_saved
from torchweld.runtime.calls import Function, Values


class JoinedBackward:
    """What all calls of one graph share."""

    def __init__(
        self, graph: GraphModule, history: History, only_read: Sequence[int], written: Sequence[int], draws: bool
    ) -> None:
        self._graph = graph
        self.history = history
        self._only_read = only_read
        self._written = written
        self._draws = draws
        self.differentiable = list(members(history.all_reach))
        self.is_opaque = has_opaque_backward(graph)
        self.opaque_results = outputs_behind_opaque_code(graph) if self.is_opaque else 0
        self.obstacle = "an opaque operator in it draws random numbers" if has_opaque_draws(graph) else None
        """Why no call can run again."""
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()
        """If not, the compiled backward refuses to run once deterministic algorithms are asked for."""
        self.runs_plainly = False
        self.is_outgrown = False
        """A backward has asked for gradients of gradients, which not even a plain run of this graph can give."""
        self._wiring: Wiring | None = None
        self._saved_outputs: list[int] | None = None

    @cached_property
    def forward(self) -> Function:
        return plain_forward(self._graph)

    def _ends(self, outputs: Values, inputs: Values) -> Values:
        return [*outputs, *[inputs[position] for position in self._written]] if self._written else outputs

    def run(self, compiled: Function, inputs: Values, saved: Sequence[SavedTensor], graphs: int) -> Values:
        """``saved``: the written inputs as they are before the call, unless no output depends on that."""
        if graphs > 1:
            self.obstacle = "it is compiled in several parts"
        wiring = self._wiring
        if wiring is None and self.history.gated and self.obstacle is None:
            wiring = self._rehearse(compiled, inputs, saved)
        may_gate = self.history.gated and self.obstacle is None
        if wiring is not None and not wiring.slots:
            return self.left_to_autograd(compiled(*inputs))
        replay = None
        if self.obstacle is None:
            is_weak = saves_elsewhere()
            if self.history.has_several or not (is_weak or self.is_opaque):
                written = dict(zip_longest(self._written, saved))
                replay = Replay(inputs, self._only_read, written, self._draws, is_weak, self.history.frozen)
        call = CallBackward(self, replay)
        has_gates = may_gate and wiring is not None and wiring.is_separable
        leads = _keys_of(inputs) if wiring is None else set()
        outputs = compiled(*(call.put_gates(inputs, self.history.gated) if has_gates else inputs))
        ends = self._ends(outputs, inputs)
        if wiring is None:
            wiring = self._wire(ends, len(outputs), leads)
            if self.obstacle is not None:
                call = CallBackward(self, None)
        if not wiring.slots:
            return self.left_to_autograd(outputs)
        # To look at what a checkpoint has saved would run the block again.
        if self._saved_outputs is None and not saves_elsewhere():
            tensors = wiring.tensors(ends)
            self._saved_outputs = positions_of_saved((tensors[i].grad_fn for i in wiring.slots), inputs, outputs)
        if self._saved_outputs and not saves_elsewhere():
            call.saved_outputs = SavedOutputs(outputs, self._saved_outputs)
        return call.watch(wiring, inputs, outputs, ends)

    def _rehearse(self, compiled: Function, inputs: Values, saved: Sequence[SavedTensor]) -> Wiring:
        """Gates are put before the call, and only where the backend makes one node of the graph."""
        saved = saved or [SavedTensor(inputs[position]) for position in self._written]
        leads = _keys_of(inputs)
        with modes_kept(), random_streams_kept(), unobserved():
            outputs = compiled(*inputs)
        for tensor in reversed(saved):
            tensor.restore()
        return self._wire(self._ends(outputs, inputs), len(outputs), leads)

    def _wire(self, ends: Values, outputs: int, inputs: set[Hashable]) -> Wiring:
        """A replay gives the gradients of the inputs, so the compiled node's edges must lead straight to them."""
        wiring = self._wiring = Wiring(self.history, ends, outputs)
        tensors = wiring.tensors(ends)
        edges = (edge for index in wiring.slots for edge in tensors[index].grad_fn.next_functions)
        if any(edge[0] is not None and input_key(edge) not in inputs for edge in edges):
            self.obstacle = "a part of it runs outside the compiled graph"
        return wiring

    def left_to_autograd(self, outputs: Values) -> Values:
        if self.is_opaque:
            opaque = [index for index in self.history.computed if self.opaque_results >> index & 1]
            double_backward.forbid(outputs, opaque, partial(setattr, self, "is_outgrown", True))
        return outputs

    def refusal(self, what: str, why: str) -> RuntimeError:
        self.runs_plainly = True
        return RuntimeError(
            f"torchweld cannot give {what} for this call of a compiled graph, as {why}. "
            "Later calls run the graph uncompiled."
        )


def _keys_of(inputs: Values) -> set[Hashable]:
    return {tensor_key(value) for value in inputs if isinstance(value, torch.Tensor) and value.requires_grad}
