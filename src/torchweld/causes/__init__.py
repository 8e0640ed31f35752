"""The catalogue of what goes wrong under torch.compile, shared by live diagnosis and by logs."""

from torchweld.causes.finding import Finding
from torchweld.causes.names import Cause

__all__ = ["Cause", "Finding"]
