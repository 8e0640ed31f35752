"""A piece that only fills fresh ``empty`` tensors, turned into one that makes and returns them.

In a training graph Inductor can run the readers of an ``empty`` buffer ahead of the operator that writes it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchweld.repairs.sealing.body import Builder
from torchweld.repairs.sealing.shape_rules import Feature

AS_GIVEN: list[Builder] = [lambda tensors, numbers: list(tensors), lambda tensors, numbers: numbers]


def returning(piece: Callable[..., Any], builders: Sequence[Builder], filled: Sequence[int]) -> Callable[..., Any]:
    """Its inputs are built by ``AS_GIVEN``."""

    def make_and_fill(tensors: list[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
        tensors = [torch.empty_like(tensor) if at in filled else tensor for at, tensor in enumerate(tensors)]
        piece(*[build(tensors, numbers) for build in builders])
        return [tensors[at] for at in filled]

    return make_and_fill


def rules_for(tensors: Sequence[torch.Tensor], filled: Sequence[int]) -> list[Feature]:
    starts = [sum(tensor.dim() for tensor in tensors[:at]) for at in filled]
    return [Feature(start + dim) for at, start in zip(filled, starts, strict=True) for dim in range(tensors[at].dim())]
