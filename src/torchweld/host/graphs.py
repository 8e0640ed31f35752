"""Dynamo's graphs: the private notes that a copy must keep, and the exceptions that steer Dynamo."""

from torch.fx import Graph, GraphModule, Node

_GRAPH_NOTES = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason", "_backend_id")
_HOOK_GRAPHS = ("saved_tensors_hooks_pack_0", "saved_tensors_hooks_unpack_0")


def copy_graph(module: GraphModule) -> GraphModule:
    """A copy that a backend may change at will. Tensors are shared, not copied."""
    graph = Graph()
    twins: dict[Node, Node] = {}
    for node in module.graph.nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
        if hasattr(node, "_dynamo_source"):
            vars(twins[node])["_dynamo_source"] = node._dynamo_source
    copy = GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, copy_graph(child))
    for name in (*_GRAPH_NOTES, *_HOOK_GRAPHS):
        if hasattr(module, name):
            setattr(copy, name, getattr(module, name))
    copy.meta.update(module.meta)
    return copy


def is_dynamo_signal(error: BaseException) -> bool:
    """Backends raise these to make Dynamo trace again or skip the frame. They are not failures."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, (RestartAnalysis, SkipFrame))
