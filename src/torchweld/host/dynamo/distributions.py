"""Keeping the checks that torch's distributions make of their arguments.

Dynamo switches them off for the whole process when it is first used, and so has never learnt to trace them.
"""

import functools
import inspect
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import variables
from torch._dynamo.eval_frame import TorchPatcher
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.values import Value
from torchweld.host.patching import patched


def validation_kept() -> AbstractContextManager[None]:
    return patched(TorchPatcher, "patch", _prepare_torch)


@functools.cache
def _prepare_torch(patch: Any) -> None:
    """It goes round the cache, so that a later ``torch.compile`` finds what it would find without torchweld."""
    if not patch.cache_info().currsize:
        with patched(Distribution, "set_default_validate_args", lambda switch, value: None):
            patch.__wrapped__()


class Validation(Listener):
    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if function is constraints.is_dependent:
            return cursor.call(isinstance, *args, type(constraints.dependent))
        if function is getattr and cursor._tx.f_code is Distribution.__init__.__code__:
            owner = cursor.peek(args[0])
            member = inspect.getattr_static(owner, cursor.peek(args[1]), None) if inspect.isclass(owner) else None
            # That method asks only for the class of this value.
            return variables.UserDefinedObjectVariable(member) if isinstance(member, lazy_property) else None
        return None
