"""The backward of one call of a compiled graph: what its links, its compiled node and its gates do with gradients.

A *link* stands before an output, and sends its gradient round the compiled node if someone would see what that gives
another output. A *gate* stands before an input that has a history. The compiled node has no edge to that input, since
autograd would follow it and free that history, also in a backward from an output that does not depend on the input.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import Node

from torchweld.host.eager import backward
from torchweld.host.eager.modes import after_backward, backward_keeps_graph, current_backward_node
from torchweld.runtime.autograd import unused_gradients
from torchweld.runtime.autograd.output_history import members, union
from torchweld.runtime.autograd.output_links import Wiring, link
from torchweld.runtime.autograd.replay import CannotReplay, Replay, Replayed, input_key, tensor_key
from torchweld.runtime.autograd.saved_outputs import SavedOutputs
from torchweld.runtime.autograd.unused_gradients import Gradients
from torchweld.runtime.calls import Values

if TYPE_CHECKING:
    from torchweld.runtime.autograd.joined_backward import JoinedBackward

_BETWEEN = "the gradient of an output that another is computed from"
_AFTER_A_WRITE = "a backward after an output was modified by an inplace operation"
Slots = dict[int, int]


class _Pass:
    """What has happened to one call in one backward."""

    def __init__(self) -> None:
        self.replayed: Replayed | None = None
        self.seeds: dict[int, torch.Tensor] = {}
        """The gradients that links gave the compiled node."""
        self.went_round = 0
        """The results whose gradients the replay took instead."""
        self.owed: dict[Hashable, torch.Tensor] = {}
        """Gradients for inputs, which the compiled node or a gate is still to pass on."""
        self.node_has_run = self.was_answered = False

    @cached_property
    def asked(self) -> set[int] | None:
        tensors = backward.asked_of_grad()
        return None if tensors is None else set(map(id, tensors))

    def owe(self, key: Hashable, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.owed[key] = self.owed[key] + gradient if key in self.owed else gradient


class CallBackward:
    """The call's nodes own this, so it holds none of them and no output."""

    saved_outputs: SavedOutputs | None = None
    _wiring: Wiring
    _input_ids: Sequence[int] = ()
    _watched: Mapping[int, tuple[Any, dict[int, Any]]] = {}
    _links: Mapping[int, Any] = {}
    _gates: Mapping[int, torch.Tensor] = {}
    _gated_keys: Mapping[Hashable, Hashable] = {}
    """From the key of what the compiled node was given, to that of the input itself."""
    _freed: tuple[Slots, ...] = ()
    _spent = 0
    """The results that eager would refuse to differentiate again."""

    def __init__(self, graph: "JoinedBackward", replay: Replay | None) -> None:
        self._graph = graph
        self._replay = replay
        self._passes: dict[int, _Pass] = {}

    # Forward

    def put_gates(self, inputs: Values, positions: Sequence[int]) -> Values:
        given = list(inputs)
        gates = {}
        keys = {}
        for position in positions:
            tensor = inputs[position]
            if tensor.grad_fn is not None and torch.is_grad_enabled():
                # A leaf would keep the input's memory for as long as the graph lives.
                given[position] = link(_nowhere, position, tensor.detach(), torch.empty(0, requires_grad=True))
                keys[tensor_key(given[position])] = key = tensor_key(tensor)
                gates[position] = link(partial(self._through_gate, key), position, tensor)
        self._gates = gates
        self._gated_keys = keys
        return given

    def watch(self, wiring: Wiring, inputs: Values, outputs: Values, ends: Values) -> Values:
        """The outputs to hand out in place of compiled code's."""
        self._wiring = wiring
        tensors = wiring.tensors(ends)
        if self._replay is not None:
            self._replay.call_has_ended()
        if len(tensors) == 1:
            for index, slots in wiring.slots.items():
                tensors[index].grad_fn.register_prehook(partial(self._before_lone_node, slots))
            return outputs
        for index, slots in wiring.slots.items():
            node = tensors[index].grad_fn
            node.register_prehook(partial(self._before_node, slots))
            node.register_hook(partial(self._after_node, slots))
        if self._replay is None:
            self._input_ids = list(map(id, inputs))
        if wiring.has_links and torch.is_grad_enabled():
            outputs = self._linked(outputs, tensors)
        elif wiring.has_links:
            with torch.enable_grad():
                outputs = self._linked(outputs, tensors)
        self._watched = {i: (weakref.ref(tensors[i]), backward.future_hooks(tensors[i])) for i in wiring.watched}
        return outputs

    def _linked(self, outputs: Values, tensors: dict[int, Any]) -> Values:
        wiring = self._wiring
        gates = {}
        if self._gates:
            reach = self._graph.history.reach
            by_position = self._gates
            self._gates = {}
            gates = {i: [gate for at, gate in by_position.items() if reach[i] >> at & 1] for i in wiring.ports}
        outputs = wiring.linked(self._through_link, outputs, tensors, gates)
        if wiring.is_separable:
            self._links = {index: weakref.ref(tensors[index].grad_fn) for index in members(wiring.in_slots)}
        return outputs

    # Links and gates

    def _through_link(self, index: int, gradient: torch.Tensor | None) -> Gradients:
        if gradient is None:
            return ()
        # For a result that is spent, the compiled node raises as eager does.
        if self._spent >> index & 1 or not self._is_observed(self._wiring.upstream[index]):
            if self._gated_keys:
                self._this_pass().seeds[index] = gradient
            return (gradient,)
        this = self._this_pass()
        sources = self._wiring.ports[index].sources
        of_inputs, of_sources = self._insist(_BETWEEN, 1 << index).gradients({index: gradient}, sources)
        this.went_round |= 1 << index
        for key, found in of_inputs.items():
            this.owe(key, self._guarded(index, found))
        return [None, *(self._guarded(index, found) for found in of_sources)]

    def _is_observed(self, results: int) -> bool:
        """Whether a hook, ``retain_grad`` or ``autograd.grad`` would see the gradient of one of these."""
        for index in members(results):
            if index not in self._watched:
                continue
            reference, hooks = self._watched[index]
            tensor = reference()
            if any(map(backward.wants_gradient, hooks.values())) or (tensor is not None and tensor.retains_grad):
                return True
            if not backward.reaches_every_leaf():
                asked = self._this_pass().asked
                if asked is None or id(tensor) in asked:
                    return True
        return False

    def _guarded(self, index: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """The history of a replay's gradient leads through the replay's outputs, and so past the program's own."""
        if gradient is None or not gradient.requires_grad:
            return gradient
        upstream = [self._watched[i][0]() for i in members(self._wiring.upstream[index]) if i in self._watched]
        return link(self._through_guard, index, gradient, *(tensor for tensor in upstream if tensor is not None))

    def _through_guard(self, index: int, gradient: torch.Tensor | None) -> Gradients:
        if gradient is not None and self._is_observed(self._wiring.upstream[index]):
            raise self._graph.refusal(_BETWEEN, "it is a gradient of gradients")
        return (gradient,)

    def _through_gate(self, key: Hashable, position: int, _: None) -> Gradients:
        this = self._this_pass()
        reach = self._graph.history.reach
        seeds = {index: seed for index, seed in this.seeds.items() if reach[index] >> position & 1}
        if seeds and not this.node_has_run:
            # This backward has no other use for the compiled node, or runs it on another thread.
            replayed = self._insist("the gradient of an input", sum(1 << index for index in seeds))
            this.owe(key, replayed.gradients(seeds)[0].get(key))
        return (this.owed.pop(key, None),)

    # The compiled node

    def _before_lone_node(self, slots: Slots, received: Gradients) -> None:
        self._before_node(slots, received)
        self._note_pass(slots, _used(slots, received))

    def _before_node(self, slots: Slots, received: Gradients) -> None:
        """Answers in the node's place where its backward has nothing to do, or cannot do it."""
        used = _used(slots, received)
        is_spoiled = self.saved_outputs is not None and bool(self.saved_outputs.written())
        # A replayed custom backward would not notice the write, as eager's does.
        if is_spoiled and (used < 0 or used & self._graph.opaque_results):
            raise self._graph.refusal(_AFTER_A_WRITE, "it has a custom backward or writes to an input")
        is_refused = torch.are_deterministic_algorithms_enabled() and not self._graph.is_deterministic
        is_lost = is_spoiled or is_refused or slots in self._freed
        if (used and not is_lost and not torch.is_grad_enabled()) or used < 0 or used & self._spent:
            return
        node = current_backward_node()
        if not used:
            found: dict[Hashable, torch.Tensor] | None = {}
        elif is_lost:
            what = _AFTER_A_WRITE if is_spoiled else "a deterministic backward" if is_refused else "a second backward"
            replayed = self._insist(what, used)
            found = replayed.gradients(_seeds(slots, received))[0]
        elif used & self._graph.opaque_results or (found := self._eagers_gradients(slots, received)) is None:
            # The compiled gradients are right, and raise if they are differentiated.
            self._graph.is_outgrown = True
            return
        assert found is not None
        keys = self._keys_of(node)
        gradients = self._with_what_is_owed([found.pop(key, None) for key in keys], keys)
        backward.answer_instead(node, gradients)
        self._this_pass().was_answered = len(self._wiring.slots) == 1
        unused_gradients.spare_hooks(node, gradients, self._inputs())

    def _after_node(self, slots: Slots, gradients: Gradients, received: Gradients) -> Gradients | None:
        history = self._graph.history
        used = _used(slots, received)
        reached = union(history.reach, used) if used > 0 else history.all_reach
        is_at_risk = used > 0 and any(not users & used for users in history.singular)
        ran_needlessly = used > 0 and not torch.is_grad_enabled() and any(not users & used for users in history.custom)
        if reached == history.all_reach and not (is_at_risk or ran_needlessly or self._passes):
            self._note_pass(slots, used)
            return None
        node = current_backward_node()
        keys = self._keys_of(node)
        this = self._this_pass()
        better = gradients
        if reached != history.all_reach and used > 0 and not this.was_answered:
            better = unused_gradients.pruned(gradients, keys, self._positions(), reached)
        if not this.was_answered and (ran_needlessly or (is_at_risk and unused_gradients.may_have_nan(better))):
            found = self._eagers_gradients(slots, received)
            better = better if found is None else [found.pop(key, None) for key in keys]
        better = list(self._with_what_is_owed(better, keys))
        for at, (edge, key) in enumerate(zip(node.next_functions, keys, strict=True) if self._gated_keys else ()):
            if input_key(edge) in self._gated_keys:
                this.owe(key, better[at])
                better[at] = None
        this.node_has_run = True
        unused_gradients.spare_hooks(node, better, self._inputs())
        self._note_pass(slots, used | this.went_round)
        return tuple(better)

    def _keys_of(self, node: Node) -> list[Hashable]:
        return [self._gated_keys.get(key, key) for key in map(input_key, node.next_functions)]

    def _positions(self) -> dict[Hashable, int]:
        """For each input's key, the positions at which it stands. Without the inputs, only leaves can be told."""
        inputs = self._inputs()
        positions = dict[Hashable, int]()
        for at in self._graph.differentiable if inputs or self._input_ids else ():
            if not inputs or inputs[at] is not None:
                key = tensor_key(inputs[at]) if inputs else self._input_ids[at]
                positions[key] = positions.get(key, 0) | 1 << at
        return positions

    def _with_what_is_owed(self, gradients: Gradients, keys: Sequence[Hashable]) -> Gradients:
        this = self._this_pass()
        owed = [this.owed.pop(key, None) for key in keys]
        return [a if b is None else b if a is None else a + b for a, b in zip(gradients, owed, strict=True)]

    def _note_pass(self, slots: Slots, used: int) -> None:
        """Let go of the inputs as eager lets go of its saved tensors."""
        if backward_keeps_graph():
            return
        history = self._graph.history
        self._freed += (slots,)
        if len(self._freed) >= len(self._wiring.slots):
            self.saved_outputs = None
        spends = history.spends if backward.reaches_every_leaf() else history.always_spends
        self._spent |= union(spends, used) if used >= 0 else -1
        left = self._wiring.in_slots & ~self._spent
        replay = self._live_replay()
        if self._links or not left:
            self._replay = None
        for index, reference in self._links.items():
            if (node := reference()) is None:
                left &= ~(1 << index)
            else:
                node.replay = replay if left >> index & 1 else None
        if left and replay is not None and used > 0:
            replay.copy_inputs(union(history.reads, left) & union(history.reach, used))

    # The replay

    def _this_pass(self) -> _Pass:
        passes = self._passes
        number = backward.backward_id()

        def forget() -> None:
            del passes[number]

        if number not in passes:
            passes[number] = _Pass()
            after_backward(forget)
        return passes[number]

    def _live_replay(self) -> Replay | None:
        """After a first backward it belongs to the links that can still be differentiated, and dies with them."""
        if self._replay is not None or not self._links:
            return self._replay
        return next(filter(None, (getattr(node(), "replay", None) for node in self._links.values())), None)

    def _inputs(self) -> Values:
        return () if (replay := self._live_replay()) is None else replay.inputs

    def _replayed(self, results: int) -> Replayed:
        graph = self._graph
        replay = self._live_replay()
        this = self._this_pass()
        if replay is None:
            raise CannotReplay(graph.obstacle or "its inputs were not kept")
        replay.require_unchanged(union(graph.history.reads, results))
        if this.replayed is None:
            this.replayed = replay.run(graph.forward, graph.differentiable)
            if self.saved_outputs is not None:
                self.saved_outputs.mark_written(this.replayed.results)
        return this.replayed

    def _insist(self, what: str, results: int) -> Replayed:
        try:
            return self._replayed(results)
        except CannotReplay as reason:
            raise self._graph.refusal(what, str(reason)) from None

    def _eagers_gradients(self, slots: Slots, received: Gradients) -> dict[Hashable, torch.Tensor] | None:
        try:
            return self._replayed(_used(slots, received)).gradients(_seeds(slots, received))[0]
        except CannotReplay:
            return None


def _nowhere(index: int, gradient: torch.Tensor | None) -> Gradients:
    return ()


def _used(slots: Slots, received: Gradients) -> int:
    """The results that have a gradient. Negative if something else has one, such as an input that was written."""
    used = 0
    for slot, gradient in enumerate(received):
        if gradient is not None:
            used |= 1 << slots[slot] if slot in slots else -1
    return used


def _seeds(slots: Slots, received: Gradients) -> dict[int, torch.Tensor]:
    seeds: dict[int, torch.Tensor] = {}
    for slot, gradient in enumerate(received):
        if gradient is not None:
            seeds[slots[slot]] = seeds[slots[slot]] + gradient if slots[slot] in seeds else gradient
    return seeds
