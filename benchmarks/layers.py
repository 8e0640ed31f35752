"""A small decoder with one troublesome step in each layer, and the same step with its trouble removed by hand."""

import ctypes
import logging
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

_LIBRARY = torch.library.Library("benchmarks", "FRAGMENT")
_LOG, _LOCK, _SETTINGS = logging.getLogger(__name__), threading.Lock(), {"scale": 1.0}


@cache
def _soft_cap_kernel() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("soft_cap.c"), Path(folder, "soft_cap.so")
        subprocess.run([os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        kernel = ctypes.CDLL(str(library)).soft_cap
    kernel.argtypes, kernel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_float], None
    return kernel


def foreign_soft_cap() -> Callable[[torch.Tensor], torch.Tensor]:
    kernel = _soft_cap_kernel()

    def soft_cap(x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        output = torch.empty_like(x)
        kernel(x.data_ptr(), output.data_ptr(), x.numel(), 4.0)
        return output

    return soft_cap


def torch_soft_cap(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs() / 4.0)


def registered_soft_cap() -> Callable[[torch.Tensor], torch.Tensor]:
    """The same C kernel as a custom operator, by the cheapest route."""
    _LIBRARY.define("soft_cap(Tensor x) -> Tensor")
    _LIBRARY.impl("soft_cap", foreign_soft_cap(), "CPU")
    torch.library.register_fake("benchmarks::soft_cap", lambda x: x.new_empty(x.shape), lib=_LIBRARY)
    return torch.ops.benchmarks.soft_cap.default


def validating_soft_cap(x: torch.Tensor) -> torch.Tensor:
    if not x.isfinite().all():
        raise ValueError("the activations are not finite")
    return torch_soft_cap(x)


def asserting_soft_cap(x: torch.Tensor) -> torch.Tensor:
    torch._assert_async(x.isfinite().all(), "the activations are not finite")
    return torch_soft_cap(x)


def logging_soft_cap(x: torch.Tensor) -> torch.Tensor:
    _LOG.debug("capping %s", x.shape)
    return torch_soft_cap(x)


def locking_soft_cap(x: torch.Tensor) -> torch.Tensor:
    with _LOCK:
        scale = _SETTINGS["scale"]
    return torch_soft_cap(x) * scale


def _rms_norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain


class Layer(nn.Module):
    """A decoder layer's shape, with ``mixer`` where attention would be."""

    def __init__(self, width: int, mixer: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.mixer = mixer
        self.mixer_gain, self.mlp_gain = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.into, self.out_of = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.out_of(self.mixer(self.into(_rms_norm(x, self.mixer_gain))))
        gate, value = self.up(_rms_norm(x, self.mlp_gain)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * value)


class Decoder(nn.Module):
    def __init__(self, width: int, mixer: Callable[[torch.Tensor], torch.Tensor], depth: int = 12) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, mixer) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
