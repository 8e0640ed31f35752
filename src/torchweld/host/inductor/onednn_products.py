"""Giving float32 matrix products to oneDNN. Inductor gives them to BLAS, which is half as fast on some processors."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_ATEN = torch.ops.aten
# Below these, oneDNN's set-up or the speed of memory decides.
_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 2**20, 8


@dataclass(frozen=True)
class OneDnnProducts(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                _replace(node)

    def uuid(self) -> str:
        return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _replace(node: Node) -> None:
    arguments: Any = node.args
    is_packed = str(node.target).startswith("mkl._mkl_linear")
    if node.kwargs or not (is_packed or node.target in (_ATEN.mm.default, _ATEN.addmm.default)):
        return
    if is_packed:
        rows, _, weight, bias, _ = arguments
    else:
        bias, rows, weight = (None, *arguments)[-3:]
    if not _gains(rows.meta.get("val"), node.meta.get("val")) or "val" not in weight.meta:
        return
    if not is_packed:
        transposed = node.graph.call_function(_ATEN.permute.default, (weight, [1, 0]))
        transposed.meta["val"] = weight.meta["val"].t()
        weight = transposed
    result = node.graph.call_function(torch.ops.mkldnn._linear_pointwise.default, (rows, weight, None, "none", [], ""))
    # Inductor's own lowering would copy a transposed weight on each call.
    result.meta.update(node.meta, should_fallback=True)
    if bias is not None:
        # oneDNN ignores a bias's strides.
        result = node.graph.call_function(_ATEN.add.Tensor, (result, bias))
        result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _gains(rows: torch.Tensor | None, product: torch.Tensor | None) -> bool:
    if rows is None or product is None or product.dtype != torch.float32 or not product.is_cpu:
        return False
    sides = math.prod(rows.shape[:-1]), rows.shape[-1], product.shape[-1]
    hints = [side.node.hint or 0 if isinstance(side, torch.SymInt) else side for side in sides]
    is_large = min(hints) >= _SHORTEST_SIDE and math.prod(hints) >= _FEWEST_MULTIPLICATIONS
    # oneDNN raises for an empty sum.
    return is_large and statically_known_true(rows.shape[-1] > 0)
