"""Guards on what an object's or a class's ``__dict__`` holds, and on an attribute whose lookup raises.

Dynamo guards the values that it reads there, but not which names it found.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards, source, variables

from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special.tensor_attributes import guard_hasattr
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.key_order import guard_dir, guard_keys
from torchweld.host.dynamo.lookup_guards import guard_not_in_instance, may_change
from torchweld.host.dynamo.values import Value, is_new, unwrapped
from torchweld.host.eager.tensors import RELEASE
from torchweld.host.patching import patched

_INSTANCE_DICT = getattr(variables.dicts, "SideEffectsProxyDict", None)
"""Stands for an instance's ``__dict__`` in newer releases."""
_MISSING = object()


class Namespaces(Listener):
    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if function is vars and args:
            self.attribute(cursor, args[0], "__dict__")
        elif function is dir and args and cursor.is_from_outside(args[0]):
            if isinstance(found := cursor.peek(args[0]), (type, FunctionType, ModuleType)):
                guard_dir(cursor._origin(args[0]), dir(found))
        elif (function is getattr or function is hasattr) and type(name := cursor.peek(args[1])) is str:
            # Of any other object, Dynamo guards the answer to a question.
            if (function is getattr and len(args) == 2) or cursor.type_of(args[0]) is functools.partial:
                self.attribute(cursor, args[0], name)
            if function is getattr and RELEASE < (2, 13):
                return cursor.class_constant(args[0], name)
        elif function is isinstance and len(args) == 2 and cursor.is_tensor(args[0]):
            _guard_mark(cursor, *args)
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        if not cursor.is_from_outside(receiver):
            return
        if (kind := cursor.type_of(receiver)) is functools.partial or cursor.is_tensor(receiver):
            if not hasattr(kind, name):
                _guard_own_attribute(cursor, receiver, name)
            return
        if (found := cursor.peek(receiver)) is None:
            return
        if name != "__dict__":
            _guard_absence(receiver, found, name)
        elif may_change(found) if issubclass(type(found), type) else _is_unwatched(cursor, receiver, found):
            _guard_names(receiver.realize().source, vars(found))


def _guard_own_attribute(cursor: Cursor, receiver: Value, name: str) -> None:
    """Of a tensor or a partial."""
    origin = cursor._origin(receiver)
    if not hasattr(found := cursor.reader(origin)(cursor.scope), name):
        guard_hasattr(origin, name)
    elif type(found) is functools.partial:
        raise Declined(f"Dynamo would not see the attribute {name} of a partial")


def _guard_mark(cursor: Cursor, tensor: Value, classes: Value) -> None:
    """A buffer is a plain tensor with a mark."""
    named = cursor.items(classes) if cursor.type_of(classes) is tuple else [classes]
    if cursor.is_from_outside(tensor) and any(cursor.peek(kind) is torch.nn.Buffer for kind in named):
        guard_hasattr(cursor._origin(tensor), "_is_buffer")


def _is_an_instance(value: Value) -> bool:
    return issubclass(type(unwrapped(value.realize())), variables.UserDefinedObjectVariable)


def _is_unwatched(cursor: Cursor, receiver: Value, found: Any) -> bool:
    """A module's own methods look there only for its tables."""
    if _INSTANCE_DICT is not None or not type(found).__dictoffset__ or not _is_an_instance(receiver):
        return False
    return cursor.frames(with_variables=False)[-1].namespace is not vars(torch.nn.modules.module)


def _guard_absence(receiver: Value, found: Any, name: str) -> None:
    """The class's side of the lookup is guarded with its other members."""
    kind = type(found)
    if issubclass(kind, type) or (not may_change(kind) and not kind.__dictoffset__):
        return
    member = inspect.getattr_static(found, name, _MISSING)
    is_slot = type(member) is MemberDescriptorType
    if not (member is _MISSING or is_slot) or not _is_an_instance(receiver) or is_new(value := receiver.realize()):
        return
    if is_slot or getattr(kind, "__getattr__", None) is torch.nn.Module.__getattr__:
        if not hasattr(found, name):
            guard_hasattr(value.source, name)
    elif kind.__dictoffset__:
        guard_not_in_instance(value.source, name)


def _guard_names(owner: Any, names: Any) -> None:
    if owner is not None and all(type(name) is str for name in names):
        guard_keys(source.AttrSource(owner, "__dict__"), tuple(names))


@contextmanager
def instance_dicts_guarded() -> Iterator[None]:
    with ExitStack() as stack:
        if _INSTANCE_DICT is not None:
            stack.enter_context(patched(_INSTANCE_DICT, "__contains__", _contains))
            stack.enter_context(patched(_INSTANCE_DICT, "__iter__", _iterate))
        yield


def _owner_of(mapping: Any) -> Any:
    return None if is_new(mapping.item) else mapping.item.source


def _contains(contains: Any, mapping: Any, key: Any) -> bool:
    name = mapping._maybe_unwrap_key(key)
    if (owner := _owner_of(mapping)) is not None and name not in mapping.side_effects_table():
        if name not in mapping.get_example_value_dict(mapping.item):
            guard_not_in_instance(owner, name)
        else:
            is_there = functools.partial(guards.GuardBuilder.DICT_CONTAINS, key=name)
            guards.install_guard(source.AttrSource(owner, "__dict__").make_guard(is_there))
    return contains(mapping, key)


def _iterate(iterate: Any, mapping: Any) -> Any:
    """Dynamo would put the names that the call has assigned first."""
    if (owner := _owner_of(mapping)) is not None:
        _guard_names(owner, mapping.get_example_value_dict(mapping.item))
    places = {name: place for place, name in enumerate(mapping.item_dict)}
    return iter(sorted(iterate(mapping), key=lambda key: places.get(mapping._maybe_unwrap_key(key), len(places))))
