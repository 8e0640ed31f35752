"""What Dynamo knows about a captured graph and its inputs."""

import operator
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo import external_utils
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from torchweld.host.dynamo.batch_of_one import may_be_one
from torchweld.host.dynamo.graphs import example_value, graphs_in, hint, is_higher_order, is_symbolic, operator_name
from torchweld.host.dynamo.places import FRAMES, frames_of
from torchweld.host.eager.devices import devices_of
from torchweld.host.eager.memory import is_dense
from torchweld.host.eager.tensors import flatten, history_of, is_thin_subclass, may_draw_at, storage_key

_FUSED_DRAWS = re.compile(r"dropout$|rand(n|int)?(_like)?$|bernoulli")
_HOOK_AS_A_FUNCTION = getattr(external_utils, "_ApplyBackwardHook", None)


def python_floats(graph: GraphModule) -> list[int]:
    """The positions of the inputs that are Python floats, passed as tensors."""
    arguments = [node.meta.get("grapharg") for node in graph.graph.nodes if node.op == "placeholder"]
    return [i for i, a in enumerate(arguments) if getattr(a, "pass_arg_as_tensor", False) and not a.is_tensor]


def batch_sizes(graph: GraphModule) -> list[int]:
    """The positions of the inputs that are symbolic sizes and may be 1."""
    return [at for at, node in enumerate(graph.graph.find_nodes(op="placeholder")) if may_be_one(example_value(node))]


def takes_python_numbers(graph: GraphModule) -> bool:
    """Other than the sizes of its tensors."""
    examples = [example_value(node) for node in graph.graph.find_nodes(op="placeholder")]
    of_tensors = free_symbols([value for value in examples if isinstance(value, torch.Tensor)])
    integers = free_symbols([value for value in examples if isinstance(value, torch.SymInt)])
    return bool(python_floats(graph) or set(integers) - set(of_tensors))


def fixed_sizes(graph: GraphModule) -> set[int]:
    """The positions of the inputs whose sizes and strides are the same on every call that passes the guards."""
    examples = map(example_value, graph.graph.find_nodes(op="placeholder"))
    dense = {i: value for i, value in enumerate(examples) if isinstance(value, torch.Tensor) and is_dense(value)}
    return {position for position, value in dense.items() if not is_symbolic(value)}


def subclass_placeholders(graph: GraphModule) -> dict[torch.fx.Node, type]:
    examples = {node: node.meta["grapharg"].example for node in graph.graph.nodes if "grapharg" in node.meta}
    return {node: type(example) for node, example in examples.items() if has_own_behaviour(example)}


def has_own_behaviour(value: Any) -> bool:
    return is_thin_subclass(value) and type(value).__torch_function__ is not torch._C._disabled_torch_function_impl


def is_sharded(value: Any) -> bool:
    """Operators on a distributed tensor may communicate."""
    module = sys.modules.get("torch.distributed.tensor") or sys.modules.get("torch.distributed._tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def communicates(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    targets = (str(node.target) for part in graphs_in(graph) for node in part.graph.nodes)
    return any(map(is_sharded, inputs)) or any("c10d" in target or "_dtensor" in target for target in targets)


def has_opaque_backward(graph: GraphModule) -> bool:
    """Neither an ``autograd.Function``'s backward, as Dynamo traces it, nor a seal's can be differentiated."""
    return any(_is_opaque(node) for part in graphs_in(graph) for node in part.graph.nodes)


def outputs_behind_opaque_code(graph: GraphModule) -> int:
    """A bit for each output whose gradient may pass through such a backward, and all bits beyond the outputs."""
    return _outputs_behind(graph, _holding(graph, _is_opaque)) | -1 << len(_outputs_of(graph))


def hooks_seen_from_outside(graph: GraphModule, sources: int) -> list[torch.fx.Node]:
    """The nodes that put a hook on an output, or on a tensor that leads to one of the outputs ``sources``."""
    returned = set().union(*map(_memory_of, _outputs_of(graph)))
    hooks = _holding(graph, _registers_a_hook)
    return [hook for hook in hooks if returned & _memory_of(hook) or _outputs_behind(graph, [hook]) & sources]


def hooks_moved_with_tensors(graph: GraphModule) -> list[torch.fx.Node]:
    """torch 2.11 moves a hook up the graph with all that its tensors are computed from, and keeps no order."""
    hooks = [] if _HOOK_AS_A_FUNCTION is None else _holding(graph, _registers_a_hook)
    return [hook for hook in hooks if sum(torch.is_tensor(example_value(n)) for n in hook.all_input_nodes) > 1]


def views_cut_from_autograd(graph: GraphModule) -> list[torch.fx.Node]:
    """Outputs that were taken under ``no_grad``. AOTAutograd takes them again, with a gradient to their base."""
    nodes = [node for node in flatten(_outputs_of(graph))[0] if isinstance(node, torch.fx.Node)]
    made = {node: example_value(node) for node in nodes if node.op != "placeholder"}
    given = {id(example_value(node)) for node in graph.graph.find_nodes(op="placeholder")}
    views = {node: value for node, value in made.items() if torch.is_tensor(value) and id(value) not in given}
    return [
        node
        for node, view in views.items()
        if view._base is not None and view._base.requires_grad and view.requires_grad and history_of(view) is None
    ]


def _registers_a_hook(node: torch.fx.Node) -> bool:
    """torch 2.11 has no operator for it, and traces a custom autograd function of its own instead."""
    if is_higher_order(node) and operator_name(node) == "register_hook":
        return True
    return _HOOK_AS_A_FUNCTION is not None and any(
        frame.code is _HOOK_AS_A_FUNCTION.forward.__code__ for frame in frames_of(node)
    )


def _outputs_of(graph: GraphModule) -> Any:
    return graph.graph.find_nodes(op="output")[0].args[0]


def _holding(graph: GraphModule, test: Callable[[torch.fx.Node], bool]) -> list[torch.fx.Node]:
    """The nodes that pass the test, or run a subgraph in which one does."""

    def holds(node: torch.fx.Node) -> bool:
        bodies = [getattr(graph, str(given.target)) for given in node.all_input_nodes if given.op == "get_attr"]
        return test(node) or any(_holding(body, test) for body in bodies if isinstance(body, GraphModule))

    return list(filter(holds, graph.graph.nodes))


def _outputs_behind(graph: GraphModule, starts: Collection[torch.fx.Node]) -> int:
    """A bit for each output whose gradient may pass through one of these nodes."""
    behind: set[int] = set()
    for node in graph.graph.nodes:
        if node in starts or any(not behind.isdisjoint(_memory_of(given)) for given in node.all_input_nodes):
            # An assignment to an item gives nothing, and changes its first operand.
            behind |= _memory_of(node.args[0] if node.target is operator.setitem else node)
    return sum(1 << at for at, output in enumerate(_outputs_of(graph)) if not behind.isdisjoint(_memory_of(output)))


def _is_opaque(node: torch.fx.Node) -> bool:
    target = str(node.target) if node.op == "call_function" else ""
    return "autograd_function_apply" in target or (target.startswith("torchweld") and bool(_memory_of(node)))


def _memory_of(node: Any) -> set[int]:
    """Of those of a node's results that require a gradient."""
    results = flatten(getattr(node, "meta", {}).get("example_value"))[0]
    return {storage_key(result) for result in results if isinstance(result, torch.Tensor) and result.requires_grad}


def has_opaque_operators(graph: GraphModule) -> bool:
    return any(str(node.target).startswith("torchweld") for part in graphs_in(graph) for node in part.graph.nodes)


def has_opaque_draws(graph: GraphModule) -> bool:
    targets = (node.target for part in graphs_in(graph) for node in part.graph.nodes if node.op == "call_function")
    return any(str(t).startswith("torchweld") and torch.Tag.nondeterministic_seeded in t.tags for t in targets)  # type: ignore[union-attr]


def values_drawn(graph: GraphModule) -> int:
    """In one call on an accelerator, by the operators that Inductor could fuse. On a CPU its draws are slower."""
    calls = (node for part in graphs_in(graph) for node in part.graph.nodes if node.op.startswith("call"))
    results = (example_value(node) for node in calls if may_draw_at(node) and _FUSED_DRAWS.match(operator_name(node)))
    return sum(hint(result.numel()) or 0 for result in results if devices_of([result]))


def has_runtime_tests(graph: GraphModule) -> bool:
    return any("_assert" in str(node.target) for part in graphs_in(graph) for node in part.graph.nodes)


def forget_frames(graph: GraphModule) -> None:
    for part in graphs_in(graph):
        for node in part.graph.nodes:
            node.meta.pop(FRAMES, None)


def release_inputs(graph: GraphModule) -> None:
    """A graph that is kept for later checks must not keep the call that it was traced on alive."""
    for part in graphs_in(graph):
        for node in part.graph.nodes:
            node.meta.pop("grapharg", None)
