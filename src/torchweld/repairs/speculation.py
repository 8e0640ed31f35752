"""The one owner of "this path may be wrong": what a trace has assumed, and which assumption a miss is due to."""

import re
from dataclasses import dataclass, field

from torchweld.host.values import Value
from torchweld.internal import Signal
from torchweld.plan.entry import Entry

FIRST_STATUS = 1 << 30
"""A graph's status is this, less the number of the first assumption that failed; or 0."""


class Miss(Signal):
    """Something that a variant relies on does not hold for this call. Eager answers instead."""

    def __init__(self, entry: Entry | None = None, *, final: bool = False, status: int = 0) -> None:
        self.entry, self.status = entry, status
        self.final = final
        """The variant was built on a wrong rule, and is not to be used again."""


class Failed(Miss):
    """The graph raised, and what it did has been taken back."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error


@dataclass
class Speculation:
    branches: list[Entry] = field(default_factory=list)
    """Assumptions that the graph tests, in order."""
    status: Value | None = None
    """A tensor that is 0 for as long as every tested assumption holds."""
    guesses: dict[str, Entry] = field(default_factory=dict)
    """Assumptions that the graph asserts, by the name of the symbol that each is about."""

    @property
    def assumptions(self) -> set[Entry]:
        return {*self.branches, *self.guesses.values()}

    def blame(self, miss: Miss) -> Entry | None:
        """The entry whose assumption or rule failed. None where the graph raised for another reason."""
        if miss.status:
            return self.branches[FIRST_STATUS - miss.status]
        if not isinstance(miss, Failed):
            return miss.entry
        text = str(miss.error)
        named = [self.guesses[name] for name in re.findall(r"\bz?uf?\d+\b", text) if name in self.guesses]
        is_assertion = re.search(r"\bz?uf?\d+\b|[Aa]ssert|Expected cond", text)
        return next(iter(named or (self.guesses.values() if is_assertion else ())), None)

    def end_trace(self) -> None:
        """A variant keeps this object, and must not keep the trace alive."""
        self.status = None
