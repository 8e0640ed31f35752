"""Plans as data, and their file format."""

from torchweld.plan.entry import Entry, Parameter, Site

__all__ = ["Entry", "Parameter", "Site"]
