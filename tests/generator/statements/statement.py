from dataclasses import dataclass, field
from textwrap import dedent


@dataclass(frozen=True, eq=False)
class Statement:
    """Lines of a program, and all that they need round them.

    ``body`` has holes. ``$u`` is a tensor of n by 4 to read and ``$v`` one to assign, ``$s`` is a scalar tensor within
    1% of the argument ``level``, and ``$net`` is the model. In a block, ``$body`` is the statement that it encloses.
    """

    name: str
    body: str = field(repr=False)
    setup: str = field(default="", repr=False)
    """Runs once, at the top of the module."""
    state: str = field(default="", repr=False)
    """An expression for the Python state that ``body`` changes."""
    changes: tuple = field(default=(), repr=False)
    """The late changes that bear on it."""
    training: bool | None = field(default=None, repr=False)
    """Whether it needs autograd on, or off. None if either will do."""
    needs_functionalization: bool = field(default=False, repr=False)
    """The ``eager`` backend would hide the faults that it is after."""
    returns: str = field(default="", repr=False)
    """A variable that becomes one of the call's results."""
    afterwards: str = field(default="", repr=False)
    """What the caller does with that result, before the backward of the others."""
    is_costly: bool = field(default=False, repr=False)
    """Takes seconds to compile, so it is drawn less often."""

    def __post_init__(self):
        for name in ("body", "setup", "afterwards"):
            object.__setattr__(self, name, dedent(getattr(self, name)).strip("\n").rstrip())
