"""Backends with faults planted in them, so that the tests do not depend on torch's own."""

import operator

import torch

from torchweld.contain import compile_graph
from torchweld.host.backends import Backend

aot_eager = torch._dynamo.lookup_backend("aot_eager")


def nodes_of(graph):
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for part in parts for node in part.graph.nodes if node.op.startswith("call")]


def calls(name):
    return lambda node: getattr(node.target, "__name__", node.target) == name


def _wrong_gradient(value):
    return 3 * value - 2 * value.detach()


def planted(guilty, kind="value", then=aot_eager):
    """A backend that goes wrong on every node that ``guilty`` picks."""

    def faulty(graph, inputs):
        faulty.compiles += 1
        for node in filter(guilty, nodes_of(graph)):
            if kind == "crash":
                raise KeyError("planted")
            with node.graph.inserting_after(node):
                if kind == "gradient":
                    wrong = node.graph.call_function(_wrong_gradient, (node,))
                else:
                    wrong = node.graph.call_function(operator.add, (node, 0.37))
            node.replace_all_uses_with(wrong, delete_user_cb=lambda user, wrong=wrong: user is not wrong)
            node.graph.owning_module.recompile()
        return then(graph, inputs)

    faulty.compiles = 0
    return faulty


def as_it_is(graph, inputs):
    return graph.forward


class Contained:
    """A function under torch.compile whose graphs go through compile_graph."""

    def __init__(self, function, backend, *, execute=True, dynamic=None, **options):
        self.results, self.graphs = [], []
        backend = backend if isinstance(backend, Backend) else Backend(backend)

        def contain(graph, examples):
            real = [value.node.hint if isinstance(value, torch.SymInt) else value for value in examples]
            code = graph.code
            self.results.append(compile_graph(graph, examples, real if execute else None, backend, **options))
            assert graph.code == code
            return self.results[-1].run

        torch._dynamo.reset()
        self._compiled = torch.compile(function, backend=contain, fullgraph=True, dynamic=dynamic)

    def __call__(self, *args):
        return self._compiled(*args)

    @property
    def last(self):
        return self.results[-1]


def captured(function, *args):
    """Dynamo's graph of a function, and its inputs."""
    seen = []

    def capture(graph, inputs):
        seen.append((graph, list(inputs)))
        raise LookupError("captured")

    torch._dynamo.reset()
    try:
        torch.compile(function, backend=capture, fullgraph=True, dynamic=False)(*args)
    except Exception:
        if not seen:
            raise
    return seen[0]
