"""What a compile function did with a program, seen from outside it."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

_GRAPH = "a compiled graph"


class WatchedBackend:
    """Counts the graphs that it compiles, and marks each run of one for the profiler."""

    def __init__(self, name: str) -> None:
        self._compile, self.compiled = torch._dynamo.lookup_backend(name), 0

    def __call__(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        with torch._inductor.config.patch(fallback_random=True):
            compiled = self._compile(graph, examples)
        self.compiled += 1

        def run(*inputs: Any) -> Any:
            with record_function(_GRAPH):
                return compiled(*inputs)

        return run


def outcome(program: Any, inputs: dict[str, Any], seed: int, round_the_call: Any = None) -> list[Any]:
    """A call's results and, in training, its gradients and buffers."""
    inputs = copy.deepcopy(inputs)
    for reseed in (torch.manual_seed, np.random.seed, random.seed):
        reseed(seed)
    with torch.set_grad_enabled(program.training):
        result = program(**inputs) if round_the_call is None else round_the_call(lambda: program(**inputs))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if losses := [tensor.mean() for tensor in tensors if tensor.requires_grad]:
            program.zero_grad()
            sum(losses).backward()
    kept = (*tensors, *program.buffers(), *(parameter.grad for parameter in program.parameters()))
    return [value if value is None else value.detach().clone() for value in kept]


def agrees(got: list[Any], want: list[Any]) -> bool:
    try:
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


class Profiled:
    """Wraps calls, and adds up their graphs and the operators that ran outside them."""

    def __init__(self) -> None:
        self.most_graphs = self.operators = 0

    def __call__(self, call: Callable[[], Any]) -> Any:
        with profile(activities=[ProfilerActivity.CPU]) as recording:
            result = call()
        events = recording.events()
        self.most_graphs = max(self.most_graphs, sum(event.name == _GRAPH for event in events))
        self.operators += sum(map(_is_uncompiled, events))
        return result


def _is_uncompiled(event: Any) -> bool:
    """An outermost operator that is in no graph, or is hidden in one of torchweld's sealed operators."""
    parent = event.cpu_parent
    while parent is not None and parent.name != _GRAPH and "::" not in parent.name:
        parent = parent.cpu_parent
    return event.name.startswith("aten::") and (parent is None or parent.name.startswith("torchweld::"))
