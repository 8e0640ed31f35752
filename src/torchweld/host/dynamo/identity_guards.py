"""Guards on which objects are one, where the program compares them.

Dynamo guards the type of an ordinary object, and takes two that were apart in the trace to stay so.
"""

import enum
import functools
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards
from torch._dynamo.variables import builder as inputs

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import is_infrastructure
from torchweld.host.dynamo.values import Value, path_helpers, source_name
from torchweld.host.patching import patched

_GUARDED_OTHERWISE = (
    *(type(None), int, float, complex, str, bytes, tuple, frozenset, slice, range, type(...), type, enum.Enum),
    *(ModuleType, BuiltinFunctionType, MethodType, torch.Tensor, torch.dtype, torch.device, torch.layout),
)
_SEARCHING = frozenset({"get", "pop", "setdefault", "index", "count", "remove", "add", "discard"})


class Identities(Listener):
    def __init__(self) -> None:
        self._pairs: dict[tuple[str, str], tuple[Any, bool]] = {}
        self._sought: dict[type, dict[int, Any]] = {}
        """The objects that were looked for in a container, by type and id, with their sources."""

    def compares(self, cursor: Cursor, left: Value, right: Value, by_identity: bool) -> None:
        kind = cursor.type_of(left)
        if kind is not cursor.type_of(right) or not (by_identity or _equals_by_identity(kind)):
            return
        if (one := _outside(cursor, left)) and (other := _outside(cursor, right)):
            paths = source_name(one[1]), source_name(other[1])
            if paths[0] != paths[1]:
                self._pairs[paths] = one[1], one[0] is other[0]

    def looks_for(self, cursor: Cursor, key: Value) -> None:
        if _equals_by_identity(cursor.type_of(key)) and (sought := _outside(cursor, key)):
            self._sought.setdefault(type(sought[0]), {})[id(sought[0])] = sought[1]

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> None:
        self.looks_for(cursor, index)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        if args and cursor.is_method(callee) and cursor.name_of(callee) in _SEARCHING:
            self.looks_for(cursor, args[0])

    def finish(self, cursor: Cursor) -> None:
        for (left, right), (origin, are_one) in self._pairs.items():
            _install(origin, f"({left} is {right}) is {are_one}")
        for kind, sought in self._sought.items():
            alike = {id(found): origin for found, _, origin in cursor._tracked() if type(found) is kind} | sought
            if len(alike) > 1:
                ids = ", ".join(sorted(f"id({source_name(origin)})" for origin in alike.values()))
                _install(next(iter(sought.values())), f"len({{{ids}}}) == {len(alike)}")


def classes_in_closures_guarded() -> AbstractContextManager[None]:
    """Dynamo guards no class that it reaches through a closure, as if each were the one behind ``super()``."""
    return patched(inputs, "is_from_closure_source", lambda ask, origin: False)


def _equals_by_identity(kind: type) -> bool:
    return kind.__eq__ is object.__eq__


def _outside(cursor: Cursor, value: Value) -> tuple[Any, Any] | None:
    """The object and its source. torch's own walks over a model are left out: each call would pay for all modules."""
    if issubclass(cursor.type_of(value), _GUARDED_OTHERWISE) or (origin := cursor._origin(value)) is None:
        return None
    if is_infrastructure(cursor.frames(with_variables=False)[-1].file):
        return None
    try:
        return cursor.reader(origin)(cursor.scope), origin
    except Exception:
        # It is a constant of the trace's, to which no path leads.
        return None


def _install(origin: Any, test: str) -> None:
    guards.install_guard(origin.make_guard(functools.partial(_guard, test=test)))


def _guard(builder: Any, guard: Any, test: str) -> None:
    builder.add_python_lambda_leaf_guard_to_root([test], [test], path_helpers())
