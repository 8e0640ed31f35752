"""Reports for people and for programs."""

from torchweld.report.document import Report

__all__ = ["Report"]
