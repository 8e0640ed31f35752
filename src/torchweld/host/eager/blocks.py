"""Closing the ``with`` blocks that a graph has left open.

In a graph a block is two plain calls with no ``finally``, so an error or a miss between them skips the second.
"""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule, Interpreter
from torch.nn import attention

from torchweld.host.dynamo.graphs import graphs_in, operator_name, switches_state, transform_depth_change
from torchweld.host.eager.modes import leave_transforms, save_ban_on_hooks, save_modes

Restore = Callable[[], object]
Saver = Callable[[], Restore]


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _save_autocast_blocks() -> Restore:
    depth, caches = _autocast_depth(), torch.is_autocast_cache_enabled()

    def restore() -> None:
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)

    return restore


def _save_transforms() -> Restore:
    functorch = torch._C._functorch
    depth, allowed = len(functorch.get_interpreter_stack() or ()), functorch.get_inplace_requires_grad_allowed()

    def restore() -> None:
        leave_transforms(depth)
        functorch.set_inplace_requires_grad_allowed(allowed)

    return restore


def _save_forward_ad() -> Restore:
    level, enabled = forward_ad._current_level, torch._C._is_fwd_grad_enabled()

    def restore() -> None:
        # A graph opens its level behind Python's back, so only trying tells whether it is still open.
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=level + 1)
        torch._C._set_fwd_grad_enabled(enabled)

    return restore


def _save_attention_kernels() -> Restore:
    kernels = attention._cur_sdpa_kernel_backends()
    order = torch._C._get_sdp_priority_order() if hasattr(torch._C, "_get_sdp_priority_order") else None

    def restore() -> None:
        attention._sdpa_kernel(kernels)
        if order is not None:
            torch._C._set_sdp_priority_order(order)

    return restore


def _save_determinism() -> Restore:
    wanted, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    return functools.partial(torch._C._set_deterministic_algorithms, wanted, warn_only=warns)


_SAVERS: dict[str, Saver] = {
    "_increment_nesting": _save_transforms,
    "_dual_level|_fwd_grad_": _save_forward_ad,
    "_saved_tensors_hooks_": save_ban_on_hooks,
    "_sdpa_kernel": _save_attention_kernels,
    "_deterministic_": _save_determinism,
    "autocast": _save_autocast_blocks,
    ".": save_modes,
}
"""By the calls that need them. Some switches are shared by all threads, so only a graph that sets one puts it back."""


def savers_for(graph: GraphModule) -> list[Saver]:
    nodes = (node for part in graphs_in(graph) for node in part.graph.nodes)
    names = " ".join(operator_name(node) for node in nodes if switches_state(node) or transform_depth_change(node))
    return [saver for pattern, saver in _SAVERS.items() if re.search(pattern, names)]


def close_blocks(error: BaseException, restores: list[Restore]) -> None:
    """``restores``: what the savers gave before the graph began."""
    leave_inference_blocks(_values_of_graphs(error))
    for restore in restores:
        restore()


def leave_inference_blocks(values: Iterable[object]) -> None:
    """One that is merely dropped ends whenever it is freed, and puts its thread's state on the thread that frees it."""
    for value in reversed(list(values)):
        if type(value) is torch._C._InferenceMode:
            value.__exit__(None, None, None)


def _values_of_graphs(error: BaseException) -> Iterator[object]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Interpreter.run.__code__:
            yield from frame.f_locals["self"].env.values()
        elif frame.f_code.co_name == "forward":
            yield from frame.f_locals.values()


@contextlib.contextmanager
def blocks_closed(savers: list[Saver]) -> Iterator[None]:
    restores = [save() for save in savers]
    try:
        yield
    except BaseException as error:
        close_blocks(error, restores)
        raise
