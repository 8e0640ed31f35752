"""What waits for a tensor's gradient."""

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_accumulation_hooks(leaf: torch.Tensor) -> bool:
    """Hooks that only ``backward()`` runs. A node shows its own only to one that joins them, so this adds a hook."""
    node = get_gradient_edge(leaf).node
    handles = node.register_hook(_nothing), node.register_prehook(_nothing)
    others = [len(handle.hooks_dict_ref() or ()) > 1 for handle in handles]
    for handle in handles:
        handle.remove()
    return any(others) or bool(leaf._post_accumulate_grad_hooks)


def _nothing(*gradients: object) -> None:
    return None


def hooks_ever_added() -> int:
    """From Python, to any tensor, autograd node or module of the process."""
    return int(RemovableHandle.next_id)
