"""How torch hands an operator to a tensor subclass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchweld.host.graphs import graphs_in

PLAIN_DISPATCH = (torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction)
"""Under these, operators ignore ``__torch_function__``."""
_SPELLINGS = {"truediv": ("div", "true_divide"), "floordiv": ("floor_divide",), "mod": ("remainder",)}


def leaves_results_plain(function: Any) -> bool:
    """The ``__torch_function__`` of a Parameter, which stands for having none."""
    return function is torch._C._disabled_torch_function_impl


def users_of(graph: GraphModule, example: torch.Tensor) -> Iterator[Node]:
    """The operators that are given a fake tensor, in subgraphs too."""
    for node in (node for part in graphs_in(graph) for node in part.graph.nodes if node.op.startswith("call")):
        is_given = any(given.meta.get("example_value") is example for given in node.all_input_nodes)
        if is_given and not isinstance(node.target, torch._ops.HigherOrderOperator):
            yield node


def methods_behind(node: Node) -> list[str] | None:
    """The names of the tensor methods that eager may call for a node. None for a function of torch."""
    if node.op == "call_method":
        return [str(node.target)]
    if node.target is getattr:
        return [str(node.args[1])]
    if getattr(node.target, "__module__", None) not in ("_operator", "builtins"):
        return None
    name = node.target.__name__.rstrip("_")  # type: ignore[union-attr]
    stems = {name, name.removeprefix("i")}
    stems |= {spelling for stem in stems for spelling in _SPELLINGS.get(stem, ())}
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return [method for stem in sorted(stems) for form in forms if hasattr(torch.Tensor, method := form.format(stem))]


def operator_named(name: str) -> Any:
    """What ``__torch_function__`` is given for a tensor's method or attribute."""
    member = getattr(torch.Tensor, name)
    return member if callable(member) else member.__get__
