"""A ``backward()`` as gradients for the leaves that it reaches, and their accumulation in ``.grad``."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import gradients
from torchweld.host.dynamo.cursor.special.gradients import ReachedLeaf
from torchweld.host.dynamo.graphs import is_higher_order, operator_name
from torchweld.host.dynamo.values import Value
from torchweld.policy import POLICY
from torchweld.repairs.backprop.outputs import is_sealed, takes_gradients
from torchweld.runtime.autograd.inner_backward import is_awaited, why_autograd_is_needed

_OF_THE_METHOD = ("tensors", "gradient", "retain_graph", "create_graph", "inputs")
_OF_THE_FUNCTION = ("tensors", "grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def arguments_of(cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value] | None:
    """None unless this is a call of ``backward``. Those that are None are left out."""
    function, receiver = cursor.peek(callee), cursor.receiver(callee)
    if function is torch.autograd.backward:
        names: tuple[str, ...] = _OF_THE_FUNCTION
    elif function is torch.Tensor.backward:
        names = _OF_THE_METHOD
    elif receiver is not None and cursor.name_of(callee) == "backward" and cursor.is_tensor(receiver):
        names, args = _OF_THE_METHOD, [receiver, *args]
    else:
        return None
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]) - {"grad_variables"}:
        raise _declined("its arguments are unusual")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: value for name, value in given.items() if cursor.type_of(value) is not type(None)}


def is_small(weights: Iterable[torch.Tensor]) -> bool:
    """A large step gains little from being one graph, and its check would hold several copies of its state."""
    sizes = [weight.numel() * weight.element_size() for weight in weights]
    return len(sizes) <= POLICY.most_weights_in_a_step and sum(sizes) <= POLICY.most_bytes_in_a_step


def trace_backward(cursor: Cursor, given: dict[str, Value]) -> list[ReachedLeaf]:
    """Gives the leaves from before the call that the backward reaches."""
    roots = cursor.tensors_in(given["tensors"]) if "tensors" in given else []
    seeds = _seeds(cursor, given.get("gradient", given.get("grad_tensors")), len(roots))
    if "create_graph" in given and cursor.specialized(given["create_graph"]):
        raise _declined("it keeps a graph in .grad")
    if not roots or not all(cursor.example(root).requires_grad for root in roots):
        raise Declined("backward() is called on what has no gradient", Cause.NOT_A_COMPILE_BUG)
    if why := why_autograd_is_needed() or _why_not_static(cursor.nodes_since(None)):
        raise _declined(why)
    if (reached := gradients.leaves_behind(cursor, roots)) is None:
        raise _declined("it reaches tensors that were computed before the graph")
    _vet(reached)
    leaves = reached if "inputs" not in given else _chosen(cursor, given["inputs"], reached)
    retain = "retain_graph" in given and bool(cursor.specialized(given["retain_graph"]))
    found = gradients.trace_grad(cursor, roots, [leaf.value for leaf in leaves], seeds, retain)
    pairs = [(leaf.value, gradient) for leaf, gradient in zip(leaves, found, strict=True) if cursor.is_tensor(gradient)]
    if any(cursor.example(gradient).layout is not torch.strided for _, gradient in pairs):
        raise _declined("a gradient is sparse")
    cursor.call(_accumulate, [leaf for leaf, _ in pairs], [gradient for _, gradient in pairs])
    return [leaf for leaf in reached if leaf.real is not None]


def _accumulate(leaves: list[torch.Tensor], found: list[torch.Tensor]) -> None:
    """Traced. As in autograd, a first gradient has its leaf's strides and shares memory with nothing."""
    with torch.no_grad():
        for leaf, gradient in zip(leaves, found):  # noqa: B905
            if leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient)
            else:
                leaf.grad.add_(gradient)


def _seeds(cursor: Cursor, given: Value | None, count: int) -> list[Value]:
    if given is None:
        return [cursor.wrap(None)] * count
    return [given] if cursor.is_tensor(given) else list(cursor.items(given))


def _chosen(cursor: Cursor, inputs: Value, reached: list[ReachedLeaf]) -> list[ReachedLeaf]:
    asked = cursor.tensors_in(inputs)
    if not all(cursor.example(tensor).is_leaf and cursor.example(tensor).requires_grad for tensor in asked):
        raise _declined("it is asked for the gradient of what is no leaf")
    nodes = set(map(cursor.node, asked))
    if not (chosen := [leaf for leaf in reached if cursor.node(leaf.value) in nodes]):
        raise _declined("it reaches none of its inputs")
    return chosen


def _why_not_static(nodes: Iterable[Node]) -> str | None:
    """Which leaves get a gradient must be the same on every call."""
    for node in filter(takes_gradients, nodes):
        if is_higher_order(node) and operator_name(node) != "autograd_function_apply":
            return "the graph holds a checkpoint, a hook, a branch or a loop"
        if is_sealed(node):
            return "the graph holds a sealed piece"
    return None


def _vet(leaves: list[ReachedLeaf]) -> None:
    real = [leaf.real for leaf in leaves if leaf.real is not None]
    if not is_small(real):
        raise _declined("the weights are too many or too large for one graph to pay")
    for leaf in real:
        if type(leaf) not in _PLAIN or getattr(leaf, "grad_dtype", leaf.dtype) != leaf.dtype:
            raise _declined("a weight is a tensor subclass, or has a gradient of another type")
        if not leaf.is_leaf:
            raise _declined("it reaches tensors that were computed before the graph")
        if is_awaited(leaf):
            raise _declined("a hook waits for a gradient")


def _declined(why: str) -> Declined:
    return Declined(f"backward() is left to autograd, as {why}", Cause.UNSUPPORTED_OP)
