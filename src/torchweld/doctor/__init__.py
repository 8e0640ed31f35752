"""Whether this machine can run torch.compile, and what to do where it cannot."""

from torchweld.doctor.checks import Check, Status
from torchweld.doctor.examination import examine

__all__ = ["Check", "Status", "examine"]
