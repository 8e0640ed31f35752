"""Keeping a number that changes symbolic in an f-string, where the text goes straight into a call.

Dynamo fixes the number, so ``print(f"step {step}")`` would compile once for each step. Text that stays symbolic cannot
serve as a key or a name, which is why only some callees are given it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import StringFormatVariable

from torchweld.host.dynamo.values import Value, unwrapped
from torchweld.host.patching import patched

_CONVERSION = 0x03
"""The flags for ``!r``, ``!s`` and ``!a``."""


def symbolic_text_for(takes_text: Callable[[object], bool]) -> AbstractContextManager[None]:
    """A repair's callback is given it too."""

    def format_value(original: Any, tx: Any, spec: Value, flags: int) -> None:
        if isinstance(tx.stack[-1], variables.tensor.SymNodeVariable) and not flags & _CONVERSION:
            # From Python 3.13 on, an empty place lies between a function and its arguments.
            below = (value for value in reversed(tx.stack[:-1]) if type(value) is not variables.misc.NullVariable)
            callee = next((value for value in below if not _is_text(value)), None)
            if type(callee).__name__ == "_Callback" or takes_text(_function_in(callee)):
                return tx.push(StringFormatVariable.create(f"{{:{spec.as_python_constant()}}}", [tx.pop()], {}))
        return original(tx, spec, flags)

    return patched(InstructionTranslatorBase, "_format_value", format_value)


def _is_text(value: Value) -> bool:
    value = unwrapped(value)
    return type(value) is StringFormatVariable or (
        type(value) is variables.ConstantVariable and type(value.value) is str
    )


def _function_in(value: Value) -> object:
    if type(value) is LazyVariableTracker and not value.is_realized():
        return value._cache.value
    fields = getattr(unwrapped(value), "__dict__", {})
    return fields.get("value", fields.get("fn"))
