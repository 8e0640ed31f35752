"""One folder for each repair, listed from the most to the least transparent."""

from torchweld.repairs.assume.trace import Assume
from torchweld.repairs.backprop.trace import Backprop
from torchweld.repairs.configure.trace import STATIC_FOR_NOW, Configure
from torchweld.repairs.contract import Repair
from torchweld.repairs.defer.trace import Defer
from torchweld.repairs.fence.trace import Fence
from torchweld.repairs.generalize.trace import Generalize
from torchweld.repairs.hoist.trace import Hoist
from torchweld.repairs.reseed.trace import Reseed
from torchweld.repairs.restructure.trace import Restructure
from torchweld.repairs.seal.trace import Seal
from torchweld.repairs.unwrap.trace import Unwrap

REPAIRS: tuple[type[Repair], ...] = (
    Backprop,
    Configure,
    Defer,
    Unwrap,
    Reseed,
    Hoist,
    Restructure,
    Assume,
    Generalize,
    Seal,
    Fence,
)
LAST_RESORT = Fence.name
"""The name in plans and reports for splitting a region, which is done where no repair helps."""
STATIC_SIZES = STATIC_FOR_NOW
"""The entry that the search falls back on when symbolic sizes take too long to compile."""
