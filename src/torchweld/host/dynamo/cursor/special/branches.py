"""What a branch of Python's depends on."""

import re
from typing import Any

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import source_name


def is_steered_by_an_argument(cursor: Cursor, symbol: Any) -> bool:
    """Whether the trace stands at a branch, and the symbol is a number among the call's own arguments."""
    origins = cursor.shapes.var_to_sources.get(symbol, ())
    is_given = any(re.fullmatch(r"L\['args'\]\[\d+\]", source_name(origin)) for origin in origins)
    return is_given and "_IF_" in cursor._tx.current_instruction.opname
