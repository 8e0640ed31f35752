"""Learning what a piece does, by running it on copies of this call's values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchweld.host.cursor import Declined
from torchweld.host.tensors import TreeSpec, copy_with_layout, storage_key
from torchweld.observe.rehearsal import Rehearsal, rehearse
from torchweld.observe.snapshot import Snapshot
from torchweld.repairs.sealing.body import Builder, Leaf, shares_memory, take_apart

_OTHER_TENSOR = "it can reach a tensor that is not among its arguments"


@dataclass(frozen=True)
class Probe:
    rehearsal: Rehearsal
    structure: TreeSpec
    leaves: list[Leaf]
    outputs: list[torch.Tensor]
    written: list[bool]


def probe(
    piece: Callable[..., Any],
    builders: Sequence[Builder],
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[int],
    wants_gradient: Sequence[bool],
) -> Probe:
    def run() -> Probe:
        copies = [copy_with_layout(t).requires_grad_(wants) for t, wants in zip(tensors, wants_gradient, strict=True)]
        with torch.set_grad_enabled(any(wants_gradient)):
            inputs = [build(copies, numbers) for build in builders]
            # Native code could write to such a tensor through a pointer, where no journal sees it.
            if any(all(tensor is not copy for copy in copies) for tensor, _ in Snapshot(inputs).tensors):
                raise Declined(_OTHER_TENSOR)
            rehearsal = rehearse(piece, inputs, foreign=True, scratch=copies)
        structure, leaves, outputs = take_apart(rehearsal.result, copies)
        if shares_memory(outputs, copies):
            raise Declined("its result is a view of an argument")
        given = {storage_key(copy) for copy in copies}
        if any(storage_key(tensor) not in given for tensor, _ in rehearsal.reached.tensors):
            raise Declined(_OTHER_TENSOR)
        written = [not _identical(copy, tensor) for copy, tensor in zip(copies, tensors, strict=True)]
        return Probe(rehearsal, structure, leaves, outputs, written)

    first, second = run(), run()
    if {t.data_ptr() for t in first.outputs if t.numel()} & {t.data_ptr() for t in second.outputs}:
        raise Declined("it returns memory that it keeps")
    if first.leaves != second.leaves or first.written != second.written:
        raise Declined("it behaves differently each time")
    for one, other in zip(first.outputs, second.outputs, strict=True):
        if not _identical(one, other) and not _is_rounding(one, other):
            raise Declined("it gives another result each time, so it has state of its own")
    return first


def _identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def _is_rounding(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Kernels that add atomically differ in their last bits."""
    if one.shape != other.shape or not one.is_floating_point() or one.device.type == "cpu":
        return False
    return torch.allclose(one, other, rtol=8 * torch.finfo(one.dtype).eps, atol=1e-5, equal_nan=True)
