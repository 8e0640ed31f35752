"""The catalogue of what goes wrong under torch.compile, shared by live diagnosis and by logs."""

from torchweld.causes.classification import classify, classify_guard
from torchweld.causes.finding import Finding
from torchweld.causes.names import Cause
from torchweld.causes.pages import Page, page

__all__ = ["Cause", "Finding", "Page", "classify", "classify_guard", "page"]
