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

from torchweld.host.dynamo.graphs import block_edges, operator_name
from torchweld.host.eager.modes import save_autocast_blocks, save_ban_on_hooks, save_modes, save_transforms

Restore = Callable[[], object]
Saver = Callable[[], Restore]


def _save_forward_ad() -> Restore:
    level, enabled = forward_ad._current_level, torch._C._is_fwd_grad_enabled()

    def restore() -> None:
        # A graph opens its level behind Python's back, so only trying tells whether it is still open.
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=level + 1)
        torch._C._set_fwd_grad_enabled(enabled)

    return restore


def _save_switch(read: Callable[[], object], write: Callable[[object], object]) -> Restore:
    try:
        return functools.partial(write, read())
    except RuntimeError:
        # torch refuses the older questions about TF32 once ``fp32_precision`` says something else.
        return lambda: None


def _switch_savers(accessors: Iterable[tuple[str, str]]) -> list[Saver]:
    """For those pairs of a getter and a setter that this release has."""
    found = [(getattr(torch._C, read, None), getattr(torch._C, write, None)) for read, write in accessors]
    return [functools.partial(_save_switch, read, write) for read, write in found if read and write]


def _save_determinism() -> Restore:
    wanted, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    return functools.partial(torch._C._set_deterministic_algorithms, wanted, warn_only=warns)


_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_PLAIN_SWITCHES = (
    *("float32_matmul_precision", "cublas_allow_tf32", "mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
    *("cudnn_allow_tf32", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
)
_SAVERS: dict[str, list[Saver]] = {
    "_increment_nesting": [save_transforms],
    "_dual_level|_fwd_grad_": [_save_forward_ad],
    "_saved_tensors_hooks_": [save_ban_on_hooks],
    "_sdpa_kernel|_set_sdp_": _switch_savers(
        [(f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in _ATTENTION_KERNELS]
        + [("_get_sdp_priority_order", "_set_sdp_priority_order")]
    ),
    **{f"set_{name}": _switch_savers([(f"_get_{name}", f"_set_{name}")]) for name in _PLAIN_SWITCHES},
    "_deterministic_": [_save_determinism],
    "autocast": [save_autocast_blocks],
    ".": [save_modes],
}
"""By the calls that need them. Some switches are shared by all threads, so only a graph that sets one puts it back."""


def savers_for(graph: GraphModule) -> list[Saver]:
    names = " ".join(map(operator_name, block_edges(graph)))
    return [saver for pattern, savers in _SAVERS.items() if re.search(pattern, names) for saver in savers]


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
