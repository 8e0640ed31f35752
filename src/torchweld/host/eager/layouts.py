"""The dense parts of sparse and jagged tensors."""

from typing import Any

import torch


def sparse_parts(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Its indices and then its values, as they are stored. They share its memory."""
    if matrix.layout is torch.sparse_coo:
        return matrix._indices(), matrix._values()
    # These are views of the matrix, and Dynamo would look at their base.
    return tuple([part.detach() for part in (matrix.crow_indices(), matrix.col_indices(), matrix.values())])


def ragged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx


def known_extremes(jagged: Any) -> dict[str, Any]:
    """The shortest and the longest length where it has them at hand, as its constructor takes them."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}
