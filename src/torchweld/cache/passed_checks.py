"""What a variant's compiled code has been checked with, so that a restart goes on from there."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torchweld.host.eager.tensors import is_all_zeros
from torchweld.runtime.calls import Values
from torchweld.runtime.novelty import Novelty


@dataclass(frozen=True)
class PassedChecks:
    """Of the graph checks that were conclusive. Inputs are given by their positions."""

    unvaried: list[tuple[int, float]]
    """The numbers that have had one value in all of them."""
    ones: list[list[int]]
    """Which batch sizes were 1 together, in each."""
    zeros: list[int]
    """The inputs that held only zeros in the first."""
    checked: list[str]
    unchecked: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> "PassedChecks | None":
        if fields is None:
            return None
        return cls(**{**fields, "unvaried": [tuple(pair) for pair in fields["unvaried"]]})

    def resume(self, novelty: Novelty) -> None:
        """``novelty`` then asks for those checks alone that the earlier process still had to make."""
        for ones in self.ones:
            sizes = [1 if at in ones else 2 for at in range(max(novelty.batch_sizes, default=-1) + 1)]
            novelty.note_check(sizes, is_first=False)
        novelty.checked_with = dict(self.unvaried)

    def cover(self, novelty: Novelty, inputs: Values) -> bool:
        """Whether the earlier process would have served these sizes and numbers with no further check."""
        ones = _ones(novelty, inputs)
        return (not ones or ones in self.ones) and all(bool(inputs[at] == number) for at, number in self.unvaried)


def _ones(novelty: Novelty, inputs: Values) -> list[int]:
    return [at for at in novelty.batch_sizes if inputs[at] == 1]


def with_one_more(
    earlier: PassedChecks | None, novelty: Novelty, inputs: Values, checked: list[str], unchecked: list[str]
) -> PassedChecks:
    """Once ``novelty`` has noted that check."""
    ones = _ones(novelty, inputs)
    unvaried = list(novelty.checked_with.items())
    if earlier is None:
        return PassedChecks(
            unvaried, [ones], [at for at, v in enumerate(inputs) if is_all_zeros(v)], checked, unchecked
        )
    all_ones = earlier.ones if ones in earlier.ones else [*earlier.ones, ones]
    return PassedChecks(unvaried, all_ones, earlier.zeros, earlier.checked, earlier.unchecked)
