"""``GradScaler``'s two native operators, which no compiler knows, in ordinary ones. All are traced."""

import torch


def unscale(gradients: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    found.copy_(torch.where(finite, found, 1.0))
    for gradient in gradients:
        gradient.mul_(factor.reshape(()))


def update_scale(
    scale: torch.Tensor, successes: torch.Tensor, found: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    has_failed = (found != 0).reshape(())
    is_due = successes + 1 == interval
    grown = (scale.double() * growth).float()
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(has_failed, (scale.double() * backoff).float(), kept))
    successes.copy_(torch.where(has_failed | is_due, 0, successes + 1))
    return scale
