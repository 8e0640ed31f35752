"""torch's process-wide switches that Dynamo does not guard, or whose setting a backend drops from the graph."""

import re
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.dynamo.graphs import graphs_in, operator_name

_SETTER = re.compile(
    r"_?set_(default_dtype|float32_matmul_precision|deterministic_\w+|cublas_allow_\w+|sdp_use_\w+|warn_always)"
    r"|use_deterministic_algorithms|(enable|allow)_\w+_sdp"
)
_CHOOSES_A_KERNEL = re.compile(r"scaled_dot_product|multi_head_attention|transformer_encoder_layer|_sdpa_kernel")
_flash, _efficient = torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled
_math, _cudnn = torch._C._get_math_sdp_enabled, torch._C._get_cudnn_sdp_enabled


def sets_a_switch(function: Any) -> bool:
    """AOTAutograd keeps only operators. Those that follow would run with the old setting, and the caller keep it."""
    if type(function) not in (FunctionType, BuiltinFunctionType):
        return False
    return bool(_SETTER.fullmatch(function.__name__)) and str(function.__module__).partition(".")[0] == "torch"


def attention_kernels() -> tuple[bool, ...]:
    return _flash(), _efficient(), _math(), _cudnn()


def fixes_attention_kernels(graph: GraphModule, names: Iterable[str] = ()) -> bool:
    """Whether a trace has built in which kernels are allowed. ``names``: all that the traced code spells."""
    nodes = (node for part in graphs_in(graph) for node in part.graph.nodes if node.op == "call_function")
    chooses = any(_CHOOSES_A_KERNEL.search(operator_name(node)) for node in nodes)
    return chooses or any(name.endswith("_sdp_enabled") for name in names)
