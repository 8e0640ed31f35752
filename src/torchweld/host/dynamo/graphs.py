"""Dynamo's graphs: the private notes that a copy must keep, and the nodes that only switch torch's state."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torchweld.host.eager.tensors import flatten

set_grad_enabled = torch._C._set_grad_enabled
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
VARIES = "symbolic"
"""In a graph that was saved, this stands for the example of a result with symbolic sizes."""

_GRAPH_NOTES = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason", "_backend_id")
_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")
_HOOK_GRAPHS = ("saved_tensors_hooks_pack_0", "saved_tensors_hooks_unpack_0")
_STATE = re.compile(
    r"_enter_|_exit_|_?set_|_sdpa_kernel|_backend_from_string|.*autocast|_saved_tensors_hooks_|lazy_load"
)
_TRANSFORM_OPENS = re.compile(r"_(vmap|grad|jvp|func)_increment_nesting|_?enter_dual_level")
_TRANSFORM_CLOSES = re.compile(r"_(vmap|grad|jvp|func)_decrement_nesting|_?exit_dual_level")


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """The graph and its subgraphs."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def copy_graph(module: GraphModule, lazily: bool = False) -> GraphModule:
    """A copy that a backend may change at will. Tensors are shared, not copied.

    ``lazily``: its Python code is written only when something asks for it.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = copy_node(graph, node, copies)
        if hasattr(node, "_dynamo_source"):
            vars(copies[node])["_dynamo_source"] = node._dynamo_source
    copy = module_of(module, graph, lazily)
    for name in (*_GRAPH_NOTES, *_HOOK_GRAPHS):
        if hasattr(module, name):
            setattr(copy, name, getattr(module, name))
    copy.meta.update(module.meta)
    return copy


def mark_as_part_of(whole: GraphModule, part: GraphModule, sources: list[Node]) -> None:
    """Only in a graph that it knows for Dynamo's does torch look for weights, which a CUDA graph need not copy."""
    if all(hasattr(node, "_dynamo_source") for node in whole.graph.find_nodes(op="placeholder")):
        for node, source in zip(part.graph.find_nodes(op="placeholder"), sources, strict=True):
            vars(node)["_dynamo_source"] = getattr(source, "_dynamo_source", None)
        vars(part)["_param_name_to_source"] = getattr(whole, "_param_name_to_source", {})
        part.meta.update(whole.meta)


def copy_node(graph: Graph, node: Node, copies: dict[Node, Any]) -> Node:
    """Keeps the node's name, which ``node_copy`` may number afresh."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
    copy.meta = dict(node.meta)
    return copy


def module_of(owner: GraphModule, graph: Graph, lazily: bool = False) -> GraphModule:
    """A module for ``graph`` with ``owner``'s tensors and its own copies of the subgraphs."""
    module = (_LazyGraphModule if lazily else GraphModule)(owner, graph)
    for name, child in list(module.named_children()):
        if isinstance(child, GraphModule):
            setattr(module, name, copy_graph(child))
    return module


def plain_forward(module: GraphModule) -> Callable[..., Any]:
    """The graph as a function that does what eager does.

    Dynamo's checkpoint node is only meant to be traced: run as it is, it recomputes with other random numbers.
    """
    if not any(is_checkpoint(node) for part in graphs_in(module) for node in part.graph.nodes):
        return quiet_forward(module)
    module = copy_graph(module)
    has_blocks = any(block_edges(part) for part in graphs_in(module) if part is not module)
    for part in graphs_in(module):
        for node in filter(is_checkpoint, part.graph.nodes):
            node.target = _checkpointed_to_the_end if has_blocks else _checkpointed
            node.kwargs = {name: value for name, value in node.kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        part.recompile()
    return quiet_forward(module)


def quiet_forward(module: GraphModule) -> Callable[..., Any]:
    """Until its code has been generated, a lazy graph's ``forward`` prints each error that passes through it."""
    _ = module.code
    return module.forward


def _checkpointed(body: GraphModule, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(body.forward, *args, use_reentrant=False, **kwargs)


def _checkpointed_to_the_end(body: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A recomputation that stops early would leave the body's blocks open."""
    with set_checkpoint_early_stop(False):
        return _checkpointed(body, *args, **kwargs)


def block_edges(module: GraphModule) -> list[Node]:
    """The nodes that begin or end a ``with`` block or a transform, or that set a switch."""
    nodes = (node for part in graphs_in(module) for node in part.graph.nodes)
    return [node for node in nodes if switches_state(node) or transform_depth_change(node)]


def is_checkpoint(node: Node) -> bool:
    return is_higher_order(node) and operator_name(node) in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def module_path(node: Node) -> tuple[str, ...]:
    """The names of the classes of the modules that were running when the node was made, from the outermost."""
    return tuple(getattr(kind, "__name__", str(kind)) for _, kind in node.meta.get("nn_module_stack", {}).values())


def qualified_name(function: Any) -> str:
    return str(torch.fx.node._get_qualified_name(function))


def operator_name(node: Node) -> str:
    """Like ``softmax``, whether it is called as a method, a function or an overload."""
    if isinstance(node.target, str):
        return node.target
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", type(target).__name__))


def example_value(node: Node) -> Any:
    example = node.meta.get("example_value", node.meta.get("val"))
    if example is None and node.target is operator.getitem and type(node.args[1]) is int:
        # Dynamo gives none to the nodes with which ``tolist`` picks its items.
        whole = example_value(node.all_input_nodes[0])
        return whole[node.args[1]] if isinstance(whole, torch.Tensor) else None
    return example


def _shaped(value: Any) -> list[Any]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]


def is_symbolic(value: Any) -> bool:
    return (type(value) is str and value == VARIES) or any(free_symbols(leaf) for leaf in _shaped(value))


def is_data_dependent(value: Any) -> bool:
    return any(free_unbacked_symbols(leaf) for leaf in _shaped(value))


def hint(value: Any) -> Any:
    """What a symbolic number is on this call, read without adding a guard. None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def switches_state(node: Node) -> bool:
    """Grad mode, autocast and their like."""
    module = getattr(node.target, "__module__", None) or ""
    return (
        node.op == "call_function"
        and module.startswith("torch")
        and not module.startswith("torchweld")
        and not isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
        and bool(_STATE.match(operator_name(node)))
        and not transform_depth_change(node)
        and all(map(switches_state, node.all_input_nodes))
    )


def transform_depth_change(node: Node) -> int:
    """+1 where a ``torch.func`` transform begins, -1 where it ends. No tensor may leave one half-way."""
    name = operator_name(node) if node.op == "call_function" else ""
    return bool(_TRANSFORM_OPENS.fullmatch(name)) - bool(_TRANSFORM_CLOSES.fullmatch(name))


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def separate_function_outputs(module: GraphModule) -> None:
    """torch 2.11 returns the intermediate values of an ``autograd.Function``'s forward beside its results.

    After a write in place, one of them is the result itself. Autograd then gives that one the gradient, and the
    backward gets zeros. So each value that nothing uses is made a tensor of its own.
    """
    for part in graphs_in(module):
        for node in [node for node in part.graph.nodes if str(node.target) == "autograd_function_apply"]:
            if any(user.target is not operator.getitem for user in node.users):
                continue
            used = {user.args[1] for user in node.users if user.users}
            forward = getattr(part, node.args[0].target)
            (output,) = forward.graph.find_nodes(op="output")
            results, saved = list(output.args[0][0]), output.args[0][1]
            for position, result in enumerate(results):
                if position not in used and isinstance(result, Node) and torch.is_tensor(example_value(result)):
                    with forward.graph.inserting_before(output):
                        results[position] = forward.graph.call_method("detach", (result,))
                    results[position].meta["example_value"] = example_value(result)
            output.args = ((tuple(results), saved),)
            forward.recompile()
