"""How a repair says no."""

from enum import Enum

from torchweld.causes import Cause
from torchweld.host.dynamo.places import Frame
from torchweld.internal import Signal


class Extent(Enum):
    """How far the reason for declining reaches."""

    ENTRY = "this entry does not hold for this call"
    LARGER_PIECES = "nor does any larger piece round the obstacle, as where the piece has an effect"
    SITE = "the repair keeps away from the entry's site from now on"
    REGION = "the repair acts nowhere in this region from now on"


class Declined(Signal):
    """A repair cannot be sure of itself here, so the trace stops.

    ``frames`` lead to the line that Python must run, where that is not the one at which the trace stands.
    """

    def __init__(
        self,
        why: str,
        cause: Cause = Cause.SIDE_EFFECT,
        frames: tuple[Frame, ...] | None = None,
        extent: Extent = Extent.ENTRY,
        is_a_block: bool = False,
        needs_eager: bool = False,
    ) -> None:
        super().__init__(why)
        self.cause = cause
        self.frames = frames
        self.extent = extent
        self.is_a_block = is_a_block
        self.needs_eager = needs_eager
