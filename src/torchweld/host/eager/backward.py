"""Autograd's private state: its nodes, the hooks on tensors, and the backward that is running."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch

from torchweld.host.eager.modes import after_backward
from torchweld.host.eager.tensors import history_of, tensors_in

Edge = tuple[Any, int]
"""A node, and which of its outputs."""

backward_id: Callable[[], int] = torch._C._current_graph_task_id
reaches_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""False in ``autograd.grad`` and in ``backward(inputs=...)``."""

_ENGINE_ENTRY = getattr(getattr(torch.autograd.graph, "_engine_run_backward", None), "__code__", None)
_BACKWARD_METHODS = ("apply", "apply_boxed")


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def saves_tensors(node: Any) -> bool:
    """Whether the node can run only once, unless the graph is retained."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return bool(node._raw_saved_tensors)
    kind: type = type(node)
    return _has_saved_tensors(kind)


def saved_by(node: Any) -> Sequence[Any]:
    """What a custom function's node has saved. Nothing, once its backward is bound to raise."""
    try:
        return node.saved_tensors
    except RuntimeError:
        return ()


@cache
def _has_saved_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def answer_instead(node: Any, gradients: Sequence[torch.Tensor | None]) -> None:
    """From a pre-hook: a custom function's node gives ``gradients``, one for each edge, and skips its backward."""
    along_edges = (g for g, (child, _) in zip(gradients, node.next_functions, strict=True) if child is not None)
    answer = tuple([next(along_edges) if needed else None for needed in node.needs_input_grad])
    methods = vars(node)

    def backward(*_: Any) -> tuple[torch.Tensor | None, ...]:
        for name in _BACKWARD_METHODS:
            del methods[name]
        return answer

    methods.update(dict.fromkeys(_BACKWARD_METHODS, backward))


def asked_of_grad() -> Sequence[torch.Tensor] | None:
    """The tensors whose gradients the running backward was asked for by name. None where that cannot be told."""
    if reaches_every_leaf():
        return []
    calls = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _ENGINE_ENTRY:
            calls.append(frame.f_locals.get("args", ()))
        frame = frame.f_back
    # A device's worker thread has no such frame, and a nested backward has several.
    if len(calls) != 1 or len(calls[0]) < 4 or not isinstance(calls[0][3], tuple):
        return None
    return calls[0][3] if all(map(torch.is_tensor, calls[0][3])) else None


def _unless_none(hook: Callable[..., Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _skipping_none(hook: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_unless_none, hook)


def wants_gradient(hook: Any) -> bool:
    """FSDP's hooks on a module's outputs only want to know that its backward begins."""
    while isinstance(hook, partial):
        hook = hook.args[0] if hook.func is _unless_none else hook.func
    return not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")


def hooks_of(tensor: Any) -> dict[int, Any]:
    return tensor._backward_hooks or {}


class _Hooks(OrderedDict[int, Any]):
    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, _skipping_none(hook))


def future_hooks(tensor: Any) -> dict[int, Any]:
    """The hooks that will be registered on a new result, which outlive it. None of them is called with None."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = _Hooks()
        tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def spare_hooks_none(tensors: Iterable[Any]) -> None:
    """Until the running backward ends, these tensors' hooks are not called for a gradient of None."""
    wrapped = [
        (hooks, key, hook, _skipping_none(hook))
        for hooks in (tensor._backward_hooks for tensor in tensors)
        if hooks and type(hooks) is not _Hooks
        for key, hook in hooks.items()
    ]
    for hooks, key, _, wrapper in wrapped:
        hooks[key] = wrapper

    def unwrap() -> None:
        for hooks, key, hook, wrapper in wrapped:
            if hooks.get(key) is wrapper:
                hooks[key] = hook

    if wrapped:
        after_backward(unwrap)


def same_view_of(view: Any, base: torch.Tensor) -> torch.Tensor:
    """``base`` stands on the same memory as the view's own base."""
    return view._view_func(base)


def values_in_history(result: object, given: object) -> tuple[int, int]:
    """Of a result that has a backward: how many values were computed on the way, and how many will get a gradient."""
    seen = set(map(history_of, tensors_in(given)))
    pending = list(map(history_of, tensors_in(result)))
    count = gradients = 0
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            gradients += _values_of(node)
            continue
        pending += [earlier for earlier, _ in node.next_functions]
        # A transposed weight is no activation.
        if not (len(node.next_functions) == 1 and hasattr(node.next_functions[0][0], "variable")):
            count += _values_of(node)
    return count, gradients


def _values_of(node: Any) -> int:
    return sum(math.prod(part.shape) for part in node._input_metadata if not part.is_nested_tensor)
