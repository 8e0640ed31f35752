"""Autograd on the trace's fake tensors, whose graph has the nodes that eager's has."""

from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.autograd.graph import get_gradient_edge

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import Value


class ReachedLeaf(NamedTuple):
    value: Value
    real: torch.Tensor | None
    """None for one that the call has made."""


def leaves_behind(cursor: Cursor, roots: list[Value]) -> list[ReachedLeaf] | None:
    """None if a backward from ``roots`` would go on outside the graph."""
    output = cursor._output
    known = {id(cursor.example(made)): ReachedLeaf(made, None) for made in output.leaf_var_creation_order}
    for given in output.input_source_to_var.values():
        if isinstance(given, variables.TensorVariable) and (argument := cursor.node(given).meta.get("grapharg")):
            known[id(cursor.example(given))] = ReachedLeaf(given, argument.example)
    with output.fake_mode:
        waiting = [get_gradient_edge(cursor.example(root)).node for root in roots]
    seen = set(waiting)
    reached = set()
    while waiting:
        node = waiting.pop()
        if (fake := getattr(node, "variable", None)) is not None:
            reached.add(id(fake))
        fresh = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= fresh
        waiting += fresh
    return [leaf for key, leaf in known.items() if key in reached] if reached <= known.keys() else None


def trace_grad(
    cursor: Cursor, roots: list[Value], leaves: list[Value], seeds: list[Value], retain: bool
) -> list[Value]:
    """Dynamo's own way refuses a call that returns its loss."""
    operands = [[value.as_proxy() for value in values] for values in (roots, leaves, seeds)]
    call = cursor.proxy_call(torch.autograd.grad, *operands, retain_graph=retain, allow_unused=True)
    return list(cursor.items(wrap_fx_proxy(cursor._tx, call)))


def returns_a_freed_history(cursor: Cursor) -> bool:
    """At the end of a trace in which Dynamo has traced a ``torch.autograd.grad``."""
    if not cursor._output.autograd_grad_consumed_grad_fns:
        return False
    lasting = (value for value in cursor.lasting_values().values() if type(value) is variables.TensorVariable)
    return any(error_of_a_backward(cursor.example(value)) for value in lasting)


def take_charge_of_outputs(cursor: Cursor) -> None:
    """Dynamo would refuse outputs whose history is freed, or begins at a leaf that the call has made."""
    cursor._output.autograd_grad_consumed_grad_fns.clear()
    cursor._output.leaf_var_creation_order.clear()


def error_of_a_backward(fake: Any) -> str | None:
    """What a backward from this tensor would raise now, since something that it saved is freed or has changed."""
    waiting = [fake.grad_fn] if fake.grad_fn is not None else []
    seen = set(waiting)
    with fake.fake_mode:
        for node in waiting:
            try:
                for name in dir(node):
                    if name.startswith("_saved_") or name == "saved_tensors":
                        getattr(node, name)
            except RuntimeError as error:
                return str(error)
            fresh = [following for following, _ in node.next_functions if following and following not in seen]
            seen.update(fresh)
            waiting += fresh
    return None
