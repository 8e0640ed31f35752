"""Guards on which object stands in a place, and on which objects are one, where Dynamo has none.

It guards the type of an ordinary object and the code of a function, and takes two that were apart in the trace to stay
so. It does not guard a method of a class written in C, such as ``Tensor.sin``, nor some classes.
"""

import enum
import functools
import types
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards, source
from torch._dynamo.variables import builder as inputs

from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import is_infrastructure
from torchweld.host.dynamo.values import Value, path_helpers, source_name, unwrapped
from torchweld.host.patching import patched

_GUARDED_BY_VALUE = (
    *(type(None), int, float, complex, str, bytes, tuple, frozenset, slice, range, type(...)),
    *(torch.dtype, torch.device, torch.layout),
)
_GUARDED_BY_ID = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType)
_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_SEARCHING = frozenset({"get", "pop", "setdefault", "index", "count", "remove", "add", "discard"})
_PARTIALS = "Dynamo would take one partial that it finds in two places for two"
_MISSING = object()


class _Outside(NamedTuple):
    """An object from before the call."""

    found: Any
    origin: Any

    @property
    def path(self) -> str:
        return source_name(self.origin)

    @property
    def is_on_a_class(self) -> bool:
        return self.path.startswith(("type(", "dict(type("))


class Identities(Listener):
    def __init__(self) -> None:
        self._tests: dict[str, Any] = {}
        """Each with a source that it is about."""
        self._sought: dict[type, dict[int, Any]] = {}
        """The objects that were looked for among others, by type and id, with their sources."""

    def takes(self, cursor: Cursor, origin: Any, found: Any) -> None:
        is_a_tensor_class = issubclass(type(found), type) and issubclass(found, torch.Tensor)
        if (is_a_tensor_class or type(found) in _DESCRIPTORS) and _at(cursor, origin) is found:
            guards.install_guard(origin.make_guard(guards.GuardBuilder.ID_MATCH))
        elif type(found) is types.MethodWrapperType and _at(cursor, origin) == found:
            # It is made anew for each lookup, and Dynamo guards only what it is bound to.
            guards.install_guard(source.AttrSource(origin, "__name__").make_guard(guards.GuardBuilder.CONSTANT_MATCH))

    def compares(self, cursor: Cursor, left: Value, right: Value, by_identity: bool) -> None:
        kind = cursor.type_of(left)
        if kind is not cursor.type_of(right) or issubclass(kind, (*_GUARDED_BY_VALUE, *_GUARDED_BY_ID, torch.Tensor)):
            return
        if not (by_identity or _equals_by_identity(kind)):
            return
        if (one := _outside(cursor, left)) and (other := _outside(cursor, right)) and one.path != other.path:
            if kind is functools.partial and one.found is other.found:
                raise Declined(_PARTIALS)
            if kind is types.FunctionType and one.found is other.found and (one.is_on_a_class or other.is_on_a_class):
                # A method lasts, and these guards take less time than a test in Python.
                guards.install_guard(*(side.origin.make_guard(guards.GuardBuilder.ID_MATCH) for side in (one, other)))
                return
            relation, holds = ("is", one.found is other.found) if by_identity else ("==", one.found == other.found)
            self._tests[f"({one.path} {relation} {other.path}) is {holds}"] = one.origin

    def looks_for(self, cursor: Cursor, key: Value, container: Value) -> None:
        kind = cursor.type_of(key)
        is_a_tensor = issubclass(kind, torch.Tensor)
        if issubclass(kind, _GUARDED_BY_VALUE) or cursor.is_tensor(container):
            return
        if issubclass(kind, _GUARDED_BY_ID):
            # Dynamo would hash it without a look, and so without a guard.
            for value in (key, *(() if cursor.is_from_outside(container) else _members(container))):
                value.realize()
        elif (is_a_tensor or _equals_by_identity(kind)) and (sought := _outside(cursor, key)):
            if kind is functools.partial:
                raise Declined(_PARTIALS)
            if (held_in := _outside(cursor, container)) and (test := _search(sought, held_in)):
                self._tests[test] = sought.origin
            if not is_a_tensor:
                self._tell_from_members(cursor, key, sought, container, is_tested=bool(held_in and test))

    def _tell_from_members(
        self, cursor: Cursor, key: Value, sought: _Outside, container: Value, is_tested: bool
    ) -> None:
        """``is_tested``: against those that the container had before the call."""
        container = unwrapped(container.realize())
        if is_tested and not cursor._output.side_effects.is_modified(container):
            return
        self._sought.setdefault(type(sought.found), {})[id(sought.found)] = sought.origin
        # Dynamo follows ordinary objects, and those are compared at the end.
        if _is_unfollowed(sought.found):
            for member in _members(container):
                self.compares(cursor, key, member, by_identity=False)

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> None:
        self.looks_for(cursor, index, container)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        if args and cursor.is_method(callee) and cursor.name_of(callee) in _SEARCHING:
            self.looks_for(cursor, args[0], cursor.receiver(callee))

    def finish(self, cursor: Cursor) -> None:
        for kind, sought in self._sought.items():
            alike = {id(found): origin for found, _, origin in cursor._tracked() if type(found) is kind} | sought
            if len(alike) > 1 and kind is not types.MethodType:
                ids = ", ".join(sorted(f"id({source_name(origin)})" for origin in alike.values()))
                self._tests[f"len({{{ids}}}) == {len(alike)}"] = next(iter(sought.values()))
        for test, origin in self._tests.items():
            guards.install_guard(origin.make_guard(functools.partial(_guard, test=test)))


def classes_in_closures_guarded() -> AbstractContextManager[None]:
    """Dynamo guards no class that it reaches through a closure, as if each were the one behind ``super()``."""
    return patched(inputs, "is_from_closure_source", lambda ask, origin: False)


def _members(container: Value) -> list[Value]:
    """The items of a sequence or a set, or the keys of a dict."""
    items = vars(unwrapped(container)).get("items")
    return [getattr(item, "vt", item) for item in items] if isinstance(items, dict) else list(items or ())


def _equals_by_identity(kind: type) -> bool:
    """A bound method does so with its two halves."""
    return kind.__eq__ is object.__eq__ or kind is types.MethodType


def _at(cursor: Cursor, origin: Any) -> Any:
    try:
        return cursor.reader(origin)(cursor.scope)
    except Exception:
        # It is a constant of the trace's, to which no path leads.
        return _MISSING


def _outside(cursor: Cursor, value: Value) -> _Outside | None:
    """torch's own walks over a model are left out: each call would pay for all its modules."""
    origin = cursor._origin(value)
    if origin is None or is_infrastructure(cursor.frames(with_variables=False)[-1].file):
        return None
    return None if (found := _at(cursor, origin)) is _MISSING else _Outside(found, origin)


def _search(key: _Outside, container: _Outside) -> str | None:
    """A test that a search of a plain container goes as it does now."""
    kind = type(container.found)
    is_hashed = issubclass(kind, (dict, set, frozenset)) and kind.__module__ in ("builtins", "collections")
    if not is_hashed and (kind not in (list, tuple) or isinstance(key.found, torch.Tensor)):
        return None
    # Where an object that Dynamo follows is found in a dict, it guards that the two are one.
    if is_hashed and not (isinstance(container.found, dict) and _is_unfollowed(key.found)):
        return f"({key.path} in {container.path}) is {key.found in container.found}"
    return f"places_of({key.path}, {container.path}) == {_places_of(key.found, container.found)}"


def _is_unfollowed(found: Any) -> bool:
    return type(found) in (types.FunctionType, types.MethodType, object)


def _places_of(key: Any, container: Any) -> list[int]:
    is_bound = type(key) is types.MethodType
    return [
        place
        for place, member in enumerate(container)
        if member is key or (is_bound and type(member) is type(key) and member == key)
    ]


def _guard(builder: Any, guard: Any, test: str) -> None:
    builder.add_python_lambda_leaf_guard_to_root([test], [test], {**path_helpers(), "places_of": _places_of})
