"""Triton kernels without a GPU: torch sees real kernels and an sm_90 driver, and the interpreter runs each launch.

``TRITON_INTERPRET=1`` would not do, since Dynamo then no longer takes the kernels for Triton's.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from systems.contest import TORCH
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction


@contextmanager
def _language_restored():
    """The interpreter replaces Triton's built-ins and leaves them so. torch needs the real ones to analyse a kernel."""
    before = {owner: dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype)}
    try:
        yield
    finally:
        for owner, members in before.items():
            for name in vars(owner).keys() - members.keys():
                delattr(owner, name)
            for name in [name for name, member in members.items() if vars(owner)[name] is not member]:
                setattr(owner, name, members[name])


def _interpret(kernel, grid, given):
    values = {name: given[name] for name in kernel.arg_names if name in given}
    values |= {name: value.detach() for name, value in values.items() if isinstance(value, torch.Tensor)}
    with _language_restored(), patch.object(JITFunction, "__call__", lambda callee, *a, **k: callee.fn(*a, **k)):
        InterpretedFunction(kernel.fn)[grid](**values)


@torch.compiler.disable
def _launch(kernel, *args, grid, warmup=False, **kwargs):
    _interpret(kernel, grid, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)


def _launch_for_inductor(tuner, *args, stream=None, grid=None, **kwargs):
    kernel = tuner.fn
    if grid is None:
        *args, x, y, z = args
        grid = (x, y, z)
    constants = {kernel.arg_names[k] if type(k) is int else k: v for k, v in tuner.triton_meta["constants"].items()}
    passed = [p.name for p in kernel.params if len(args) == len(kernel.params) or not p.is_constexpr]
    _interpret(kernel, grid, constants | dict(zip(passed, args, strict=False)) | kwargs)


@contextmanager
def interpreted():
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.hints import DeviceProperties
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    patches = [
        patch("torch.utils._triton.has_triton", lambda: True),
        patch.object(JITFunction, "run", _launch),
        patch.multiple(CachingAutotuner, precompile=lambda *args, **kwargs: None, run=_launch_for_inductor),
    ]
    if TORCH < (2, 6):
        streams = SimpleNamespace(import_get_raw_stream_as=lambda name: f"{name} = bool")
        patches += [
            patch.object(DeviceProperties, "create", lambda device: DeviceProperties("cuda", 0, 90, 9)),
            patch.object(GraphLowering, "device_ops", property(lambda _: streams, lambda *_: None), create=True),
        ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield
