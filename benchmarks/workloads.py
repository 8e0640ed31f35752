"""The programs that are measured. Weights are random, so nothing is downloaded."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn


@dataclass
class Workload:
    title: str
    build: Callable[[], Callable[..., Any]]
    """Makes a model for one contender."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@cache
def _soft_cap_kernel() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("soft_cap.c"), Path(folder, "soft_cap.so")
        subprocess.run([os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        kernel = ctypes.CDLL(str(library)).soft_cap
    kernel.argtypes, kernel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_float], None
    return kernel


def _foreign_soft_cap() -> Callable[[torch.Tensor], torch.Tensor]:
    kernel = _soft_cap_kernel()

    def soft_cap(x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        output = torch.empty_like(x)
        kernel(x.data_ptr(), output.data_ptr(), x.numel(), 4.0)
        return output

    return soft_cap


def _torch_soft_cap(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs() / 4.0)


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
    def __init__(self, width: int, mixer: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, mixer) for _ in range(12))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def foreign() -> Workload:
    title = "12 layers of width 64 with one ctypes call each, 1 token"
    return Workload(title, lambda: Decoder(64, _foreign_soft_cap()).eval(), (torch.randn(1, 1, 64),))


def clean() -> Workload:
    title = "The same 12 layers in plain torch, 1 token"
    return Workload(title, lambda: Decoder(64, _torch_soft_cap).eval(), (torch.randn(1, 1, 64),))


def longformer() -> Workload:
    from transformers import LongformerConfig, LongformerModel

    config = LongformerConfig(
        vocab_size=1000,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        attention_window=16,
    )
    inputs = {"input_ids": torch.randint(3, 1000, (1, 64))}
    title = "transformers' Longformer, 2 layers of width 64, 64 tokens"
    return Workload(title, lambda: LongformerModel(config).eval(), kwargs=inputs)


def longformer_global() -> Workload:
    """The number of global tokens is read from a tensor, so sizes throughout the model depend on data."""
    workload = longformer()
    workload.title += ", one of them global"
    workload.kwargs["global_attention_mask"] = (torch.arange(64) == 0).long()[None]
    return workload


def trivial() -> Workload:
    def increment(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    return Workload("x + 1 on 4 numbers: the cost of the wrapper itself", lambda: increment, (torch.randn(4),))


WORKLOADS = {workload.__name__: workload for workload in (foreign, clean, longformer, longformer_global, trivial)}
