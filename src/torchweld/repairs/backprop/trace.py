"""backprop while tracing: the parts of a training step, and the end of a graph that holds one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchweld.causes import Cause
from torchweld.causes.advice import GRAPH_BREAK
from torchweld.host.dynamo import optimizers
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import gradients
from torchweld.host.dynamo.gradient_slots import deletions_kept, one_gradient_for_each_tensor
from torchweld.host.dynamo.places import Frame
from torchweld.host.dynamo.values import Value
from torchweld.host.requirements import can
from torchweld.plan.entry import Entry, Site
from torchweld.repairs.backprop import backward, corrections, outputs, scalars, scaling
from torchweld.repairs.backprop.casts import uses_a_stale_cast
from torchweld.repairs.backprop.stage import StillLeaves
from torchweld.repairs.contract import Attempt, Repair, TraceRequest, in_backward, where
from torchweld.runtime.autograd.inner_backward import InnerBackward
from torchweld.runtime.stages import Lookup

_WATCHERS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook")
_SCALING: dict[int, Callable[..., Any]] = {
    id(optimizers.UNSCALE): scaling.unscale,
    id(optimizers.UPDATE_SCALE): scaling.update_scale,
}
_SCHEDULED = {"lr": "initial_lr", "betas": "max_momentum", "momentum": "max_momentum"}
_STALE_CAST = "a weight is updated inside an autocast block, which goes on with its old cast"
_ACTION = "computes the gradients inside the graph"


class Backprop(Repair):
    name = "backprop"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_on = _may_act(attempt.request)
        self._entry: Entry | None = None
        """Set once the graph holds a backward."""
        self._leaves: set[Node] = set()
        self._optimizers: set[int] = set()
        """The ids of those that are traced as plain objects."""
        self._touched: set[int] = set()
        self._is_watched = False
        """The call has asked autograd to tell it of a gradient."""
        self._latest_grad: tuple[Frame | None, Site | None] | None = None

    @classmethod
    @contextmanager
    def while_tracing(cls, request: TraceRequest) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(deletions_kept())
            if _may_act(request):
                stack.enter_context(one_gradient_for_each_tensor())
                stack.enter_context(optimizers.plain_optimizers(_is_small))
                stack.enter_context(optimizers.symbolic_bases())
                stack.enter_context(optimizers.traced_scalers())
            yield

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        if (name in _WATCHERS or name == "grad_fn") and cursor.kind(receiver) == "tensor":
            self._is_watched |= name in _WATCHERS or cursor.example(receiver).grad_fn is not None
        elif name in ("param_groups", "state") and _is_a_plain_optimizer(cursor, receiver):
            self._optimizers.add(key := id(cursor.peek(receiver)))
            if name == "state" and key not in self._touched:
                self._touched.add(key)
                cursor.call(_touch_weights, receiver)

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> None:
        """A scheduler leaves its marks in each group whose numbers it will change."""
        if not self._optimizers or self.attempt.request.dynamic is False or cursor.kind(index) != "constant":
            return
        mark = _SCHEDULED.get(key) if type(key := cursor.peek(index)) is str else None
        if mark and cursor.kind(container) == "dict" and {mark, key} <= (group := cursor.items(container)).keys():
            is_a_pair = cursor.type_of(group[key]) is tuple
            optimizers.start_symbolic(cursor.items(group[key])[0] if is_a_pair else group[key])

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if not self._is_on:
            return None
        if (given := backward.arguments_of(cursor, callee, args, kwargs)) is not None:
            return self._backward(cursor, given)
        function, receiver = cursor.peek(callee), cursor.receiver(callee)
        if function is torch.autograd.grad:
            self._latest_grad = where(cursor)
        if receiver is not None and optimizers.is_plain(receiver) and (own := optimizers.kept_from_dynamo(function)):
            return cursor.call(own, receiver, *args, **kwargs)
        if function is id and len(args) == 1 and _is_a_plain_optimizer(cursor, args[0]):
            return self._id_of(cursor, args[0])
        if id(function) in _SCALING:
            if function is optimizers.UNSCALE and not self._optimizers:
                raise Declined("the gradients are too many or too large for a graph to pay", Cause.UNSUPPORTED_OP)
            return cursor.call(_SCALING[id(function)], *args, **kwargs)
        return self._in_a_step(cursor, callee, args, kwargs) if self._optimizers or self._entry else None

    def _id_of(self, cursor: Cursor, optimizer: Value) -> Value:
        """A scaler keeps its notes by this. Dynamo's own stand-in for an id finds nothing in a dict."""
        find = cursor.recipe(optimizer)
        self.attempt.stages.append(Lookup(lambda scope: id(find(scope))))
        return cursor.wrap(cursor.specialized(cursor.prepared_input(id(cursor.peek(optimizer)))))

    def _in_a_step(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function, receiver = cursor.peek(callee), cursor.receiver(callee)
        if function is optimizers.READ_COUNTER and self._optimizers and cursor.is_tensor(args[0]):
            return cursor.method(args[0], "double")
        if function is optimizers.NORMS and len(args) == 2 and not kwargs:
            return _separate_norms(cursor, *args)
        is_a_step = receiver is not None and cursor.name_of(callee) == "step"
        if is_a_step and issubclass(cursor.type_of(receiver), LRScheduler) and self.attempt.may_split:
            raise Declined("a scheduler counts in Python, and computes new numbers for each step")
        return scalars.with_tensor_factors(cursor, callee, args, kwargs)

    def _backward(self, cursor: Cursor, given: dict[str, Value]) -> Value | None:
        if cursor.in_subgraph or in_backward(cursor) or self.attempt.loops or self._is_watched:
            return None
        leaves = backward.trace_backward(cursor, given)
        self._leaves.update(cursor.node(leaf.value) for leaf in leaves)
        if others := [leaf.value for leaf in leaves if type(leaf.real) is not torch.nn.Parameter]:
            self.attempt.stages.append(StillLeaves([cursor.reader(value.source) for value in others]))
        self._record(*where(cursor), "backward() is called")
        return cursor.wrap(None)

    def _record(self, frame: Frame | None, site: Site | None, message: str) -> None:
        self._entry = Entry.of(self.name, Cause.UNSUPPORTED_OP, site)
        self.attempt.record(self._entry, frame, message, _ACTION)
        self.attempt.findings[self._entry].under_torch_compile = GRAPH_BREAK

    def finish(self, cursor: Cursor) -> None:
        if self._entry is None and self._latest_grad and gradients.returns_a_freed_history(cursor):
            self._record(*self._latest_grad, "a result's history is used up by torch.autograd.grad")
        if self._entry is not None:
            gradients.take_charge_of_outputs(cursor)

    def prepare(self, graph: GraphModule) -> None:
        if self._optimizers:
            corrections.compute_once(graph)
        if self._entry is None:
            return
        if uses_a_stale_cast(graph, self.attempt.request.modes[1]):
            raise Declined(_STALE_CAST, frames=(), needs_eager=True)
        if why := outputs.why_not_whole(graph):
            raise self.attempt.decline(self._entry, why, Extent.REGION)
        inputs = graph.graph.find_nodes(op="placeholder")
        leaves = [position for position, node in enumerate(inputs) if node in self._leaves]
        self.attempt.inner_backward = InnerBackward(leaves, outputs.cut_histories(graph))


def _may_act(request: TraceRequest) -> bool:
    return (Backprop.name, None) not in request.memory.refused and can("tracing a training step")


def _is_small(optimizer: Optimizer) -> bool:
    return backward.is_small(weight for group in vars(optimizer).get("param_groups", ()) for weight in group["params"])


def _is_a_plain_optimizer(cursor: Cursor, value: Value) -> bool:
    return issubclass(type(cursor.peek(value)), Optimizer) and optimizers.is_plain(value.realize())


def _touch_weights(optimizer: Optimizer) -> list[torch.dtype]:
    """Traced. Of a weight that Dynamo first meets as a key of the state, it would guard even ``.grad`` by its id."""
    return [weight.dtype for group in optimizer.param_groups for weight in group["params"]]


def _separate_norms(cursor: Cursor, tensors: Value, order: Value) -> Value | None:
    """On a CPU that is how eager computes them, and Inductor can fuse only these."""
    parts = cursor.tensors_in(tensors)
    if not parts or not all(cursor.example(part).is_cpu for part in parts):
        return None
    return cursor.wrap(tuple(cursor.call(torch.linalg.vector_norm, part, order) for part in parts))
