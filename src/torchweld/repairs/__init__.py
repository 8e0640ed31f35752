"""One file for each repair, listed from the most to the least transparent."""

from torchweld.repairs.assume import Assume
from torchweld.repairs.base import Repair
from torchweld.repairs.configure import Configure
from torchweld.repairs.defer import Defer
from torchweld.repairs.fence import Fence
from torchweld.repairs.generalize import Generalize
from torchweld.repairs.hoist import Hoist
from torchweld.repairs.restructure import Restructure
from torchweld.repairs.seal import Seal
from torchweld.repairs.unwrap import Unwrap

REPAIRS: tuple[type[Repair], ...] = (Configure, Defer, Unwrap, Hoist, Restructure, Assume, Generalize, Seal, Fence)
