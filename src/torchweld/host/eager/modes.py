"""The state of torch round a call: modes, stances, checkpoints and hooks."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import DisableContext, OptimizedModule
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

from torchweld.host.patching import patched

set_frame_hook: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
"""An enclosing torch.compile must not trace torchweld's own frames."""

_dispatch_modes = torch._C._len_torch_dispatch_stack
_transform = torch._C._functorch.peek_interpreter_stack
_jit_tracing = torch._C._is_tracing
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_hooks_allowed = getattr(torch._C._autograd, "_saved_tensors_hooks_is_enabled", lambda: True)
_HAS_STANCES = hasattr(eval_frame, "_stance")
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_OTHER_DEVICES = [kind for kind in ("xpu", "mps") if getattr(torch, kind).is_available()]
AUTOCAST_DEVICES = ("cpu", "cuda", *_OTHER_DEVICES)


def stance() -> str:
    return eval_frame._stance.stance if _HAS_STANCES else "default"


def forced_backend() -> Any:
    """What ``set_stance`` was given as ``force_backend``."""
    return eval_frame._stance.backend if _HAS_STANCES else None


@contextmanager
def default_stance() -> Iterator[None]:
    """A stance is obeyed before a trace is asked for. Inside one it would skip the frame, or replace our backend."""
    with ExitStack() as stack:
        stack.enter_context(patched(eval_frame, "_callback_from_stance", lambda original, callback: callback))
        # Only where it is needed, since torch 2.6 calls this with its frame hook on, and would trace the patch.
        if _HAS_STANCES and getattr(eval_frame._stance, "skip_guard_eval_unsafe", False):
            stack.enter_context(patched(eval_frame, "_is_skip_guard_eval_unsafe_stance", lambda original: False))
        yield


def on_dynamo_reset(listener: Any) -> None:
    """The next ``torch.compiler.reset()`` calls ``listener.reset()``, as it does for each backend that it knows."""
    getattr(eval_frame, "cached_backends", {})[id(listener)] = listener


def wants_eager() -> bool:
    """Something is watching each operator, or transforming them, or the user has switched compiling off."""
    if _dispatch_modes() or _jit_tracing() or _transform() is not None or forward_ad._current_level >= 0:
        return True
    return _HAS_STANCES and eval_frame._stance.stance == "force_eager"


def is_symbolic_tracing() -> bool:
    tracing = torch.fx._symbolic_trace
    ask = getattr(tracing, "is_fx_symbolic_tracing", None) or tracing.is_fx_tracing
    return bool(ask())


class Routes:
    """The routes that one checkpoint's forward took, which its recomputation must take again."""

    def __init__(self) -> None:
        self.taken: list[Any] = []
        self._pass: Any = None
        self._position = 0

    def next(self, recomputation: Any) -> Any:
        if self._pass is not recomputation:
            self._pass = recomputation
            self._position = 0
        self._position += 1
        return self.taken[self._position - 1] if self._position <= len(self.taken) else None


_routes: "weakref.WeakKeyDictionary[Any, Routes]" = weakref.WeakKeyDictionary()


def enclosing_checkpoints() -> tuple[list[Routes], Any]:
    """The non-reentrant checkpoints round this call, innermost first. The second item is set where the last of
    them is being recomputed, and tells one recomputation from the next.

    torch keeps no record of them, so they are read from its local variables, whose names ``requirements`` probes.
    """
    found: list[Routes] = []
    if _saved_tensor_hooks is not None and _saved_tensor_hooks(False) is None:
        return found, None
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _CHECKPOINT_FILE:
            if code.co_name == "unpack_hook" and "frame" in frame.f_locals:
                record = frame.f_locals["frame"]
                return [*found, _routes.setdefault(record, Routes())], frame.f_locals.get("gid")
            steps = frame.f_locals.get("gen")
            if (record := steps and steps.gi_frame and steps.gi_frame.f_locals.get("new_frame")) is not None:
                found.append(_routes.setdefault(record, Routes()))
        frame = frame.f_back
    return found, None


def saves_elsewhere() -> bool:
    """Whether hooks take what autograd saves. Older releases show only those of a checkpoint."""
    if _saved_tensor_hooks is None:
        return bool(enclosing_checkpoints()[0])
    return _saved_tensor_hooks(False) is not None


def is_checkpoint_signal(error: BaseException) -> bool:
    """A recomputation ends early by raising this through the user's code."""
    return type(error).__name__ == "_StopRecomputationError"


current_backward_node: Callable[[], Any] = torch._C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running backward has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep what is done here from an outer checkpoint, which counts the tensors that are saved."""
    with ExitStack() as stack:
        if _hooks_allowed() and (_saved_tensor_hooks is None or _saved_tensor_hooks(False) is not None):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


@contextmanager
def modes_kept() -> Iterator[None]:
    """A graph may switch grad mode or autocast, or enter a transform, and one that fails half-way never goes back."""
    restores = [save() for save in (save_transforms, save_ban_on_hooks, save_autocast_blocks, save_modes)]
    try:
        yield
    finally:
        for restore in restores:
            restore()


def save_transforms() -> Callable[[], None]:
    functorch = torch._C._functorch
    depth, allowed = len(functorch.get_interpreter_stack() or ()), functorch.get_inplace_requires_grad_allowed()

    def restore() -> None:
        # torch's own function for this ends each transform twice on older releases.
        for transform in reversed((functorch.get_interpreter_stack() or [])[depth:]):
            {
                "Vmap": functorch._vmap_decrement_nesting,
                "Grad": functorch._grad_decrement_nesting,
                "Jvp": functorch._jvp_decrement_nesting,
                "Functionalize": functorch._func_decrement_nesting,
            }[transform.key().name]()
        functorch.set_inplace_requires_grad_allowed(allowed)

    return restore


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def save_autocast_blocks() -> Callable[[], None]:
    depth, caches = _autocast_depth(), torch.is_autocast_cache_enabled()

    def restore() -> None:
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)

    return restore


def save_ban_on_hooks() -> Callable[[], None]:
    """``torch.func`` bans saved-tensor hooks while it runs, and older releases leave that so when a trace fails."""
    autograd = torch._C._autograd
    if (message := autograd._saved_tensors_hooks_get_disabled_error_message()) is None:
        return autograd._saved_tensors_hooks_enable
    return lambda: autograd._saved_tensors_hooks_disable(message)


def save_modes() -> Callable[[], None]:
    """The result puts grad mode and autocast back as they are now."""
    grad = torch.is_grad_enabled()
    autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES]

    def restore() -> None:
        torch._C._set_grad_enabled(grad)
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    return restore


@contextmanager
def autograd_enabled() -> Iterator[None]:
    """Inside an operator, autograd's dispatch keys are switched off."""
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, name), False))
        stack.enter_context(torch.enable_grad())
        yield


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or has_global_hooks()


def has_global_hooks() -> bool:
    try:
        forward = modules._global_forward_hooks or modules._global_forward_pre_hooks
        return bool(forward or modules._global_backward_hooks or modules._global_backward_pre_hooks)
    except AttributeError:
        # Nothing is compiled on such a release, but its report still asks.
        return False


call_with_hooks: Any = torch.nn.Module._call_impl


def compiled_call(module: torch.nn.Module) -> Any:
    """What ``module.compile()`` installed."""
    return module._compiled_call_impl


def is_disabled(function: Any) -> bool:
    """Wrapped by ``torch.compiler.disable``."""
    return getattr(function, "_torchdynamo_disable", False) is True


def uncompiled(program: Any) -> Any:
    """What ``torch.compile`` was given, where ``program`` came from it."""
    if isinstance(program, OptimizedModule):
        return program if isinstance(program.dynamo_ctx, DisableContext) else program._orig_mod
    original = getattr(program, "__dict__", {}).get("_torchdynamo_orig_callable")
    is_wrapper = getattr(getattr(program, "__code__", None), "co_filename", None) == eval_frame.__file__
    return original if original is not None and is_wrapper and not is_disabled(program) else program
