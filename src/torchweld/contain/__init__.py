"""Compiling one captured graph so that the compiler's own faults stay as small as they can be made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from torchweld.causes import Cause, Finding
from torchweld.host.backends import Backend
from torchweld.host.graphs import copy_graph, is_dynamo_signal
from torchweld.plan.entry import Entry
from torchweld.verify.graph_check import Verdict, check_graph, describe


@dataclass
class CompiledGraph:
    run: Callable[..., Any]
    verdict: Verdict | None = None
    findings: list[Finding] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    plain_nodes: int = 0
    graphs: int = 1
    faults: list[Any] = field(default_factory=list)


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    real_inputs: Sequence[Any] | None,
    backend: Backend,
    *,
    known: Sequence[Entry] = (),
    progress: Callable[[str], None] = lambda message: None,
    distrust: bool = False,
) -> CompiledGraph:
    settings = {"functorch.force_non_lazy_backward_lowering": True, "inductor.force_disable_caches": distrust}
    try:
        run = backend.compile(copy_graph(graph), example_inputs, settings)
    except Exception as error:
        if is_dynamo_signal(error):
            raise
        cause, failure = Cause.BACKEND_CRASH, describe(error)
    else:
        if real_inputs is None:
            return CompiledGraph(run)
        verdict = check_graph(graph, run, real_inputs, eager_random=backend.eager_random)
        if verdict.failure is None:
            return CompiledGraph(run, verdict)
        cause, failure = Cause.WRONG_RESULT, verdict.failure
    finding = Finding(cause, None, None, failure, repair="contain", action="runs the whole graph plainly")
    nodes = sum(node.op.startswith("call") for node in graph.graph.nodes)
    return CompiledGraph(copy_graph(graph).forward, Verdict(), [finding], plain_nodes=nodes, graphs=0)
