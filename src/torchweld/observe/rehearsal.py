"""Running a piece once, to see what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchweld.host.cursor import Declined
from torchweld.observe.snapshot import Snapshot
from torchweld.purity.reading import Stopped
from torchweld.purity.run import PureRun


@dataclass(frozen=True)
class Rehearsal:
    result: Any
    reached: Snapshot
    streams: tuple[str, ...] = ()


def rehearse(piece: Callable[..., Any], inputs: Sequence[Any], *, foreign: bool) -> Rehearsal:
    try:
        return Rehearsal(PureRun([], ()).result_of(piece, inputs), Snapshot(inputs))
    except (Stopped, Exception) as error:
        raise Declined(str(error)) from None
