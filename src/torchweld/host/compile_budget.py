"""Stopping Inductor where symbolic sizes have sent it into algebra that takes many minutes."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.hooks import patched

TOO_SLOW = "compiling for symbolic sizes takes several times as long as usual"
_SECONDS, _SECONDS_FOR_A_NODE = 30.0, 0.15
_BACKWARD_FACTOR = 3


@contextmanager
def symbolic_budget(graph: GraphModule, examples: list[Any]) -> Iterator[Callable[[], None]]:
    """Yields a function that lifts the budget. Only this thread's processor time counts, so load does not."""
    from torch._inductor.sizevars import SizeVarAllocator

    nodes = sum(len(part.graph.nodes) for part in graph.modules() if isinstance(part, GraphModule))
    seconds = _SECONDS + _SECONDS_FOR_A_NODE * nodes * (_BACKWARD_FACTOR if torch.is_grad_enabled() else 1)
    deadline = time.thread_time() + seconds

    def within_budget(simplify: Any, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > deadline:
            raise TimeoutError(TOO_SLOW)
        return simplify(*args, **kwargs)

    with ExitStack() as stack:
        for name in ("_simplify_with_ranges", "_stride_vars"):
            if hasattr(SizeVarAllocator, name) and any(isinstance(value, torch.SymInt) for value in examples):
                stack.enter_context(patched(SizeVarAllocator, name, within_budget))
        yield stack.close
