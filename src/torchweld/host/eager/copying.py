"""Copying many tensors at once."""

from collections.abc import Sequence

import torch


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Unseen by autograd. ``no_grad`` would take as long as several of the copies."""
    has_gradients = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
    finally:
        torch._C._set_grad_enabled(has_gradients)
