"""differentiate while tracing: the parts of a training step, and the end of a graph that holds one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.fx import GraphModule, Node
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchweld.causes import Cause
from torchweld.host.dynamo import optimizers
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import gradients
from torchweld.host.dynamo.values import Value
from torchweld.host.requirements import can
from torchweld.plan.entry import Entry
from torchweld.repairs.contract import Attempt, Repair, TraceRequest, in_backward, where
from torchweld.repairs.differentiate import backward, corrections, outputs, scalars
from torchweld.runtime.autograd.inner_backward import InnerBackward

_WATCHERS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook", "grad_fn")


class Differentiate(Repair):
    name = "differentiate"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_on = self._may_act(attempt.request)
        self._entry: Entry | None = None
        """Set once the graph holds a backward."""
        self._leaves: set[Node] = set()
        self._has_an_optimizer = False
        self._is_watched = False

    @classmethod
    def _may_act(cls, request: TraceRequest) -> bool:
        return (cls.name, None) not in request.memory.refused and can("tracing autograd calls")

    @classmethod
    @contextmanager
    def while_tracing(cls, request: TraceRequest) -> Iterator[None]:
        def is_wanted(optimizer: Optimizer) -> bool:
            groups = vars(optimizer).get("param_groups", ())
            return backward.is_small(weight for group in groups for weight in group["params"])

        with ExitStack() as stack:
            if cls._may_act(request):
                stack.enter_context(optimizers.plain_optimizers(is_wanted))
                stack.enter_context(optimizers.symbolic_bases())
            yield

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        self._is_watched |= name in _WATCHERS and cursor.is_tensor(receiver)
        self._has_an_optimizer |= name == "param_groups" and optimizers.is_plain(receiver.realize())

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if not self._is_on:
            return None
        if (given := backward.arguments_of(cursor, callee, args, kwargs)) is not None:
            return self._backward(cursor, given)
        function, receiver = cursor.peek(callee), cursor.receiver(callee)
        if receiver is not None and optimizers.is_plain(receiver) and (own := optimizers.kept_from_dynamo(function)):
            return cursor.call(own, receiver, *args, **kwargs)
        if not (self._has_an_optimizer or self._entry):
            return None
        if function is optimizers.READ_COUNTER and self._has_an_optimizer and cursor.is_tensor(args[0]):
            return cursor.method(args[0], "double")
        is_a_schedule = receiver is not None and issubclass(cursor.type_of(receiver), LRScheduler)
        if is_a_schedule and cursor.name_of(callee) == "step" and self.attempt.may_split:
            raise Declined("a scheduler counts in Python, and computes new numbers for each step")
        if function is optimizers.NORMS and len(args) == 2 and not kwargs:
            return _separate_norms(cursor, *args)
        return scalars.with_tensor_factors(cursor, callee, args, kwargs)

    def _backward(self, cursor: Cursor, given: dict[str, Value]) -> Value | None:
        if cursor.in_subgraph or in_backward(cursor) or self.attempt.loops or self._is_watched:
            return None
        self._leaves.update(backward.trace_backward(cursor, given))
        self._record(cursor, "backward() is called", "computes the gradients inside the graph")
        return cursor.wrap(None)

    def _record(self, cursor: Cursor, message: str, action: str) -> None:
        frame, site = where(cursor)
        self._entry = Entry.of(self.name, Cause.UNSUPPORTED_OP, site)
        self.attempt.record(self._entry, frame, message, action)

    def finish(self, cursor: Cursor) -> None:
        if self._entry is not None:
            gradients.take_charge_of_outputs(cursor)

    def prepare(self, graph: GraphModule) -> None:
        if self._has_an_optimizer:
            corrections.compute_once(graph)
        if self._entry is None:
            return
        if why := outputs.why_history_lives_on(graph):
            raise self.attempt.decline(self._entry, why, Extent.REGION)
        inputs = graph.graph.find_nodes(op="placeholder")
        leaves = [position for position, node in enumerate(inputs) if node in self._leaves]
        self.attempt.inner_backward = InnerBackward(leaves, outputs.cut_histories(graph))


def _separate_norms(cursor: Cursor, tensors: Value, order: Value) -> Value | None:
    """On a CPU that is how eager computes them, and Inductor can fuse only these."""
    parts = cursor.tensors_in(tensors)
    if not parts or not all(cursor.example(part).is_cpu for part in parts):
        return None
    return cursor.wrap(tuple(cursor.call(torch.linalg.vector_norm, part, order) for part in parts))
