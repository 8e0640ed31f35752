"""The errors that torchweld raises to its users."""


class WeldError(RuntimeError):
    """``fullgraph=True`` was asked for, and no repair makes the program one graph."""


class PlanError(ValueError):
    """A plan file cannot be read."""
