"""fence while tracing: it stops at the lines that Dynamo would trace, but wrongly."""

import re
import sys
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import functions, provenance
from torchweld.host.dynamo.gaps import draws_that_may_be_merged
from torchweld.host.dynamo.graph_inputs import hooks_moved_with_tensors, views_cut_from_autograd
from torchweld.host.dynamo.places import Frame, frames_of
from torchweld.host.dynamo.switches import sets_a_switch
from torchweld.host.dynamo.untraced_python import call_of_a_replaced_function
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.modes import enclosing_checkpoints
from torchweld.repairs.contract import Attempt, Repair, about_block
from torchweld.repairs.fence.checkpoints import Checkpoints
from torchweld.repairs.fence.depths import Depths

_QUERIES = ("get_", "is_")


class Fence(Repair):
    name = "fence"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_recomputed = not attempt.request.is_whole_program and bool(enclosing_checkpoints()[0])
        self._latest_line: tuple[Frame, ...] = ()
        self._checkpoints = Checkpoints()
        self._depths = Depths()
        self._has_gradients = torch.is_grad_enabled()

    def line(self, cursor: Cursor) -> None:
        if self._is_recomputed:
            self._require_no_recomputed_writes(cursor)
            self._latest_line = cursor.frames()

    def relies_on(self, cursor: Cursor, expression: Any) -> None:
        if not self.attempt.request.is_whole_program:
            self._depths.relies_on(cursor, expression)

    def finish(self, cursor: Cursor) -> None:
        self._require_no_recomputed_writes(cursor)

    def _require_no_recomputed_writes(self, cursor: Cursor) -> None:
        if self._is_recomputed and cursor.changed_objects():
            # The recomputation stops in the middle of the graph, ahead of the Python writes that follow it.
            why = "a checkpointed block changes state, and does so again in backward"
            raise Declined(why, Cause.ACTIVATION_CHECKPOINT, self._latest_line)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        if name == "move_to_end" and cursor.is_from_outside(receiver):
            raise Declined("a key of an OrderedDict is moved, which Dynamo would leave where it was")

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if torch.is_grad_enabled():
            self._checkpoints.call(cursor, callee, args, kwargs)
        if "torch.distributed" in sys.modules and _communicates(function := cursor.peek(callee)):
            # A trial must never communicate, so every rank makes its collectives in Python, in eager's order.
            raise Declined(f"{function.__name__} communicates with other ranks", Cause.DISTRIBUTED)
        # Under fullgraph a refusal is an error, which only the switch that changes the types of results is worth.
        setter = cursor.peek(callee)
        if sets_a_switch(setter) and (self.attempt.may_split or setter is torch.set_default_dtype):
            raise Declined(f"{setter.__name__} sets a switch of torch's, which the backend would drop from the graph")
        request = self.attempt.request
        if request.blocks and id(cursor.peek(callee)) in request.blocks and cursor.frames(with_variables=False):
            raise Declined(about_block(cursor.peek(callee)), is_a_block=True)
        if args and cursor.peek(callee) is next and provenance.is_outside_iterator(cursor, args[0]):
            raise Declined("an iterator from outside the call advances, which no trial could take back")
        if cursor.name_of(callee) in ("sub", "subn") and _calls_back_from_re(cursor, callee, [*args, *kwargs.values()]):
            raise Declined("a regular expression calls back into Python, which Dynamo would do once, while tracing")
        if not request.is_whole_program and cursor.name_of(callee) == "data_ptr" and cursor.is_method(callee):
            why = "a tensor's address is taken, and the graph would free the tensor before it is used"
            raise Declined(why, Cause.FOREIGN_FUNCTION)
        return None

    def applies(self, cursor: Cursor, function: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        if torch.is_grad_enabled() and functions.tells_none_from_zeros(functions.class_of(cursor, function, False)):
            raise Declined("a Function asks for None as an unused result's gradient, and a graph would give it zeros")
        if functions.is_transformed():
            raise Declined("under a transform, Dynamo would differentiate a Function's forward and skip its rules")

    def prepare(self, graph: GraphModule) -> None:
        self._checkpoints.require_no_writes(graph)
        if (node := call_of_a_replaced_function(graph)) is not None:
            why = "a patch of torch calls the function that it has replaced, which a graph would find by its name"
            raise Declined(why, frames=frames_of(node))
        for draw in draws_that_may_be_merged(graph):
            why = "the compiler may take a second draw from a Dirichlet or a Beta for the first"
            raise Declined(why, Cause.UNSUPPORTED_OP, frames_of(draw))
        for hook in hooks_moved_with_tensors(graph):
            raise Declined("this release of torch cannot trace a hook that reads a tensor", Cause.HOOK, frames_of(hook))
        for view in views_cut_from_autograd(graph) if self._has_gradients else ():
            raise Declined("a view made under no_grad would leave the graph with a gradient", frames=frames_of(view))

    def ignores_bases(self) -> bool | None:
        """A region is compiled on eager's inputs, which may be views where those of the graph before it are not."""
        return not self.attempt.request.is_whole_program


def _calls_back_from_re(cursor: Cursor, callee: Value, given: list[Value]) -> bool:
    is_a_patterns = cursor.is_method(callee) and isinstance(cursor.peek(cursor.receiver(callee)), re.Pattern)
    is_res = is_a_patterns or getattr(cursor.peek(callee), "__module__", None) == "re"
    return is_res and any(not isinstance(cursor.peek(value), (str, bytes, int, re.Pattern)) for value in given)


def _communicates(function: Any) -> bool:
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    if not (callable(function) and isinstance(module, str) and isinstance(name, str)) or isinstance(function, type):
        return False
    homes = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives", "torch.distributed.nn")
    return module.startswith(homes) and not name.lstrip("_").startswith((*_QUERIES, "rank_", "resolve_"))
