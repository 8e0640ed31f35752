"""A shuffle, as a draw of the new order. What it takes from its generator depends on the length alone."""

from dataclasses import dataclass
from typing import Any

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import PREPARED, Value
from torchweld.runtime.stages import Stage, StagedCall

MOST_INTEGERS = 128
"""Each is an input of the graph."""
MAKING_A_LIST = ("shuffle", "sample", "choices")
"""A list that any other draw gives, as ``choice`` may, is one of the program's and must stay that."""


def shuffled(shuffle: Any, items: list[int]) -> list[int]:
    copy = list(items)
    shuffle(copy)
    return copy


def shuffled_by(generator: Any, items: list[int]) -> list[int]:
    return shuffled(generator.shuffle, items)


def are_few_integers(found: Any) -> bool:
    return type(found) is list and 0 < len(found) <= MOST_INTEGERS and all(type(item) is int for item in found)


@dataclass(frozen=True)
class SpreadIntegers(Stage):
    """Makes an input of each integer in the list that was drawn last."""

    length: int

    def enter(self, call: StagedCall) -> bool:
        prepared = call.scope[PREPARED]
        if fits := are_few_integers(prepared[-1]) and len(prepared[-1]) == self.length:
            prepared += prepared[-1]
        return fits


def spread(cursor: Cursor, stages: list[Stage], found: list[int]) -> list[Value]:
    """A symbol for each."""
    cursor.scope[PREPARED].append(found)
    stages.append(SpreadIntegers(len(found)))
    return [cursor.prepared_input(item, varying=True) for item in found]
