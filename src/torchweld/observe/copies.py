"""One-level copies of Python objects, so that changes to them show and can be undone."""

import collections
import functools
import operator
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pickle import dumps, loads
from types import CellType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch

from torchweld.host.eager.tensors import gradient_hooks, is_leaf, plain_tensors, version
from torchweld.purity.generators import OWN, bytes_of, stream_of
from torchweld.purity.reach import ATOMS

# From Python 3.12 on, an iterator over a range forgets where it began, and cannot be wound back.
_STEPPERS = tuple(type(it) for it in map(iter, ([0], (0,), range(1))) if it.__reduce__()[2] is not None)
_COPIED_WHOLE = (type, torch.Tensor, CellType)
_EMPTY = object()


@dataclass(frozen=True)
class Copier:
    """How to copy and restore one kind of mutable thing. A copy is a list or a dict."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]


def _write_dict(target: Any, items: dict[Any, Any]) -> None:
    base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    # Other threads may be reading, so the dict is emptied only where its order is wrong.
    for key in [key for key in dict.keys(target) if key not in items]:
        base.__delitem__(target, key)
    if list(base.keys(target)) != list(items)[: len(target)]:
        base.clear(target)
    for key, value in items.items():
        base.__setitem__(target, key, value)


def _refill(clear: Callable[..., Any], fill: Callable[..., Any]) -> Callable[[Any, Any], None]:
    def write(target: Any, items: Any) -> None:
        clear(target)
        fill(target, items)

    return write


def _read_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _write_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _slots(owner: Any) -> list[MemberDescriptorType]:
    classes = [cls for cls in type(owner).__mro__ if "__slots__" in vars(cls)]
    return [slot for cls in classes for slot in vars(cls).values() if isinstance(slot, MemberDescriptorType)]


def _read_slots(owner: Any) -> dict[Any, Any]:
    values = {}
    for slot in _slots(owner):
        with suppress(AttributeError):
            values[slot.__name__] = slot.__get__(owner)
    return values


def _write_slots(owner: Any, values: dict[Any, Any]) -> None:
    present = _read_slots(owner)
    for slot in _slots(owner):
        if slot.__name__ in values:
            slot.__set__(owner, values[slot.__name__])
        elif slot.__name__ in present:
            slot.__delete__(owner)


def _write_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in vars(cls).keys() - attributes.keys():
        type.__delattr__(cls, name)
    for name, value in attributes.items():
        if vars(cls).get(name, _EMPTY) is not value and name not in ("__dict__", "__weakref__"):
            type.__setattr__(cls, name, value)


def _read_namespace(namespace: dict[str, Any]) -> dict[str, Any]:
    # Tracing and warning leave their own bookkeeping in a module's globals.
    return {name: value for name, value in list(namespace.items()) if not name.startswith("__")}


def _write_namespace(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name in _read_namespace(namespace).keys() - values.keys():
        del namespace[name]
    namespace.update(values)


def _read_autograd(tensor: torch.Tensor) -> dict[str, Any]:
    with plain_tensors():
        gradient = tensor.grad if is_leaf(tensor) or tensor.retains_grad else None
        hooks = tuple(len(table or ()) for table in gradient_hooks(tensor))
        return {"grad": gradient, "requires_grad": tensor.requires_grad, "hooks": hooks}


def _write_autograd(tensor: torch.Tensor, state: dict[str, Any]) -> None:
    with plain_tensors():
        if is_leaf(tensor):
            tensor.requires_grad = state["requires_grad"]
            tensor.grad = state["grad"]
        for table, count in zip(gradient_hooks(tensor), state["hooks"], strict=True):
            while table and len(table) > count:
                table.popitem()


@functools.cache
def _native_attribute(name: str) -> Copier:
    """For an attribute that no ``__dict__`` holds, such as a function's defaults."""
    return Copier(lambda owner: [getattr(owner, name)], lambda owner, saved: setattr(owner, name, saved[0]))


DICT = Copier(
    lambda d: dict(collections.OrderedDict.items(d) if isinstance(d, collections.OrderedDict) else dict.items(d)),
    _write_dict,
)
SET = Copier(lambda s: dict.fromkeys(set.__iter__(s)), _refill(set.clear, set.update))
NAMESPACE = Copier(_read_namespace, _write_namespace)
CLASS = Copier(lambda cls: dict(vars(cls)), _write_class)
SLOTS = Copier(_read_slots, _write_slots)
AUTOGRAD = Copier(_read_autograd, _write_autograd)
ARRAY = Copier(
    lambda array: [array.tobytes()],
    lambda array, saved: array.__setitem__(..., sys.modules["numpy"].ndarray(array.shape, array.dtype, saved[0])),
)
_COPIERS: list[tuple[Any, Copier]] = [
    (dict, DICT),
    (list, Copier(list.copy, lambda target, items: list.__setitem__(target, slice(None), items))),
    (set, SET),
    (collections.deque, Copier(list, _refill(collections.deque.clear, collections.deque.extend))),
    (bytearray, Copier(lambda data: [bytes(data)], lambda data, saved: data.__setitem__(slice(None), saved[0]))),
    (torch.Tensor, AUTOGRAD),
    (CellType, Copier(_read_cell, _write_cell)),
    (_STEPPERS, Copier(lambda it: list(it.__reduce__()[2:]), lambda it, at: it.__setstate__(*at))),
]


def _generator_copier(value: Any) -> Copier | None:
    """Random generators that the program owns. The global ones are saved as streams."""
    if type(value) is random.Random and stream_of(value) == OWN:
        return Copier(lambda own: [own.getstate()], lambda own, state: own.setstate(state[0]))
    if isinstance(value, torch.Generator):
        return Copier(
            lambda own: [bytes_of(own.get_state())],
            lambda own, state: own.set_state(torch.frombuffer(bytearray(state[0]), dtype=torch.uint8)),
        )
    numpy = sys.modules.get("numpy.random")
    # NumPy's states hold arrays, and are kept as bytes so that they can be compared.
    if numpy and isinstance(value, numpy.RandomState) and stream_of(value) == OWN:
        return Copier(lambda own: [dumps(own.get_state())], lambda own, state: own.set_state(loads(state[0])))
    if numpy and isinstance(value, numpy.Generator):
        return Copier(
            lambda own: [dumps(own.bit_generator.state)],
            lambda own, state: setattr(own.bit_generator, "state", loads(state[0])),
        )
    return None


@dataclass(frozen=True)
class StateChange:
    target: Any
    copier: Copier
    before: Any
    after: Any
    label: str

    @property
    def key(self) -> tuple[int, int]:
        return id(self.target), id(self.copier)


class Copies:
    def __init__(self) -> None:
        self._copies: dict[tuple[int, int], tuple[Any, Copier, Any, str]] = {}
        self._known: dict[int, Any] = {}
        self.tensors: list[tuple[torch.Tensor, int | None]] = []

    def __contains__(self, value: object) -> bool:
        """Whether an object has been copied, or is held by one that has."""
        return id(value) in self._known

    def has_copied(self, target: object) -> bool:
        return any(identity == id(target) for identity, _ in self._copies)

    def add(self, target: Any, attributes: Iterable[str] = ()) -> bool:
        """False where a change to ``target`` could not be undone. ``attributes``: those that will be assigned."""
        self._know(target)
        cls = type(target)
        for name in attributes:
            if isinstance(getattr(cls, name, None), GetSetDescriptorType) and not issubclass(cls, _COPIED_WHOLE):
                self.copy(target, _native_attribute(name), f"{cls.__name__}.{name}")
        # Dynamo and the backend leave notes of their own among a tensor's attributes.
        parts = parts_of(target)[: 1 if issubclass(cls, torch.Tensor) and not attributes else None]
        for part, copier, label in parts:
            for value in self.copy(part, copier, label):
                self._know(value)
        return bool(parts) and not (issubclass(cls, Iterator) and not issubclass(cls, _STEPPERS))

    def _know(self, value: Any) -> None:
        if type(value) not in ATOMS and id(value) not in self._known:
            self._known[id(value)] = value
            if issubclass(type(value), torch.Tensor):
                self.tensors.append((value, version(value)))

    def copy(self, target: Any, copier: Copier, label: str) -> Iterable[Any]:
        """Copy ``target`` and return the values that it holds. Nothing is returned if it has been copied before."""
        if (key := (id(target), id(copier))) in self._copies:
            return ()
        copy = copier.read(target)
        self._copies[key] = target, copier, copy, label
        return copy.values() if isinstance(copy, dict) else copy

    def refresh(self) -> None:
        """Take the state as it is now for the state before."""
        for key, (target, copier, _, label) in self._copies.items():
            self._copies[key] = target, copier, copier.read(target), label

    def changes(self) -> list[StateChange]:
        return [
            StateChange(target, copier, before, after, label)
            for target, copier, before, label in self._copies.values()
            if not _same(before, after := copier.read(target))
        ]

    def written_tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, before in self.tensors if version(tensor) != before]


def parts_of(target: Any) -> list[tuple[Any, Copier, str]]:
    """Where an object keeps its own state, how to copy each part, and what to call it."""
    cls = type(target)
    if issubclass(cls, ModuleType):
        return [(vars(target), NAMESPACE, f"module {target.__name__}")]
    if issubclass(cls, type):
        return [(target, CLASS, target.__name__)]
    if copier := _generator_copier(target):
        return [(target, copier, "a random generator")]
    parts = [(target, copier, f"a {cls.__name__}") for classes, copier in _COPIERS if issubclass(cls, classes)][:1]
    if issubclass(cls, threading.local):
        parts.append((threading.local.__getattribute__(target, "__dict__"), DICT, cls.__name__))
    elif cls.__dictoffset__:
        parts.append((object.__getattribute__(target, "__dict__"), DICT, cls.__name__))
    if hasattr(cls, "__slots__") and _slots(target):
        parts.append((target, SLOTS, cls.__name__))
    return parts


def undo(changes: Iterable[StateChange]) -> None:
    for change in changes:
        change.copier.write(change.target, change.before)


def _same(before: Any, after: Any) -> bool:
    if len(before) != len(after):
        return False
    if not before:
        return True
    if isinstance(before, dict):
        return _same(list(before), list(after)) and _same(list(before.values()), list(after.values()))
    if all(map(operator.is_, before, after)):
        return True
    return all(a is b or (type(a) is type(b) and _is_plain(a) and a == b) for a, b in zip(before, after, strict=True))


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_plain, value)))
