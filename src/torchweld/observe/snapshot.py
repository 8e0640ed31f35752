"""The Python state that a call can reach, copied one level deep so that changes show and can be undone."""

import collections
import ctypes
import io
import logging
import operator
import queue
import random
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from torchweld.host.tensors import version

_LIMIT = 500_000
_ATOMS = {int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size, slice, range}
# From Python 3.12 on, an iterator over a range forgets where it began, and cannot be wound back.
_STEPPERS = tuple(type(it) for it in map(iter, ([0], (0,), range(1))) if it.__reduce__()[2] is not None)
_CHANNELS = (io.IOBase, socket.socket, queue.Queue, queue.SimpleQueue, Iterator)
_FOREIGN = (ctypes.CDLL, ctypes._CFuncPtr)  # type: ignore[attr-defined]
_EMPTY = object()


@dataclass(frozen=True)
class Kind:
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
        try:
            values[slot.__name__] = slot.__get__(owner)
        except AttributeError:
            continue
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


DICT = Kind(
    lambda d: dict(collections.OrderedDict.items(d) if isinstance(d, collections.OrderedDict) else dict.items(d)),
    _write_dict,
)
SET = Kind(lambda s: dict.fromkeys(set.__iter__(s)), _refill(set.clear, set.update))
NAMESPACE = Kind(_read_namespace, _write_namespace)
CLASS = Kind(lambda cls: dict(vars(cls)), _write_class)
SLOTS = Kind(_read_slots, _write_slots)
GRADIENT = Kind(lambda tensor: [tensor.grad], lambda tensor, saved: setattr(tensor, "grad", saved[0]))
ARRAY = Kind(
    lambda array: [array.tobytes()],
    lambda array, saved: array.__setitem__(..., sys.modules["numpy"].ndarray(array.shape, array.dtype, saved[0])),
)
_KINDS: list[tuple[Any, Kind]] = [
    (dict, DICT),
    (list, Kind(list.copy, lambda target, items: list.__setitem__(target, slice(None), items))),
    (set, SET),
    (collections.deque, Kind(list, _refill(collections.deque.clear, collections.deque.extend))),
    (CellType, Kind(_read_cell, _write_cell)),
    (_STEPPERS, Kind(lambda it: list(it.__reduce__()[2:]), lambda it, at: it.__setstate__(*at))),
]


def is_generator(value: Any) -> bool:
    return _generator_kind(value) is not None


def _generator_kind(value: Any) -> Kind | None:
    """Random generators that the program owns. The global ones are saved as streams."""
    if type(value) is random.Random and value is not random.getstate.__self__:  # type: ignore[attr-defined]
        return Kind(lambda own: [own.getstate()], lambda own, state: own.setstate(state[0]))
    if isinstance(value, torch.Generator):
        return Kind(
            lambda own: [_bytes_of(own.get_state())],
            lambda own, state: own.set_state(torch.frombuffer(bytearray(state[0]), dtype=torch.uint8)),
        )
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, (numpy.Generator, numpy.RandomState)) and value is not numpy.get_state.__self__:
        legacy = isinstance(value, numpy.RandomState)
        return Kind(
            lambda own: [_Opaque(own.get_state() if legacy else own.bit_generator.state)],
            lambda own, s: own.set_state(s[0].value) if legacy else setattr(own.bit_generator, "state", s[0].value),
        )
    return None


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


class _Opaque(str):
    """A state that is compared by its text."""

    value: Any

    def __new__(cls, value: Any) -> "_Opaque":
        self = super().__new__(cls, repr(value))
        self.value = value
        return self


@dataclass(frozen=True)
class Change:
    target: Any
    kind: Kind
    before: Any
    after: Any
    label: str

    @property
    def key(self) -> tuple[int, int]:
        return id(self.target), id(self.kind)


class Snapshot:
    def __init__(self, roots: Iterable[Any] = (), copies_array: Callable[[Any], bool] = lambda array: False) -> None:
        """``copies_array`` picks the NumPy arrays whose values are kept too."""
        self._copies_array = copies_array
        self._copies: list[tuple[Any, Kind, Any, str]] = []
        self._seen: dict[int, Any] = {}
        self._classes: set[int] = set()
        self.tensors: list[tuple[torch.Tensor, int | None]] = []
        self.channels: list[Any] = []
        """Files, sockets, queues and iterators: using one cannot be undone."""
        self.generators: list[Any] = []
        self.reaches_foreign_code = False
        self.add(roots)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def ids(self) -> Iterable[int]:
        return self._seen.keys()

    def add_written(self, target: Any) -> bool:
        """Add an object that a call is known to write to. False where that could not be undone."""
        if isinstance(target, ModuleType):
            self.add_namespace(vars(target))
        elif isinstance(target, type):
            self.add_class(target)
        elif isinstance(target, torch.Tensor):
            self.add([vars(target)])
            if target.is_leaf:
                self._copy(target, GRADIENT, "a tensor's gradient")
        else:
            self.add([target])
        return not any(target is channel for channel in self.channels)

    def add_class(self, cls: type) -> None:
        """A class's own attributes, which instances share."""
        if id(cls) not in self._classes:
            self._classes.add(id(cls))
            self.add(value for value, _ in self._copy(cls, CLASS, cls.__name__) if not callable(value))

    def add_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self._copy(namespace, NAMESPACE, f"module {namespace.get('__name__')}")

    def add(self, roots: Iterable[Any]) -> None:
        pending = [(root, "") for root in roots]
        while pending and len(self._seen) < _LIMIT:
            value, label = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                try:
                    pending += self._visit(value, label)
                except Exception:
                    # An object that will not be looked into is treated as having no state.
                    continue

    def _visit(self, value: Any, label: str) -> list[tuple[Any, str]]:
        cls = type(value)
        # Every module has a dozen containers, so these go first.
        if cls is dict or cls is set or cls is collections.OrderedDict:
            items = self._copy(value, SET if cls is set else DICT, label or f"a {cls.__name__}")
            return [*items, (value.__dict__, cls.__name__)] if cls.__dictoffset__ else items
        if issubclass(cls, torch.Tensor):
            self.tensors.append((value, version(value)))
            return []
        if issubclass(cls, _FOREIGN):
            self.reaches_foreign_code = True
            return []
        if issubclass(cls, (type, ModuleType, logging.Logger)) or str(cls.__module__).startswith("torchweld."):
            return []
        if cls is FunctionType:
            return [(cell, value.__name__) for cell in value.__closure__ or ()]
        if issubclass(cls, weakref.ref):
            return [(weakref.ref.__call__(value), label)]
        if cls is MethodType:
            return [(value.__self__, label), (value.__func__, label)]
        if kind := _generator_kind(value):
            self.generators.append(value)
            self._copy(value, kind, "a random generator")
            return []
        if hasattr(cls, "__array_interface__") and hasattr(cls, "fill") and self._copies_array(value):
            self._copy(value, ARRAY, label or "an array")
            return []
        found: list[tuple[Any, str]] = []
        kind = next((kind for classes, kind in _KINDS if issubclass(cls, classes)), None)
        if kind is not None:
            found += self._copy(value, kind, label or f"a {cls.__name__}")
        if issubclass(cls, _CHANNELS):
            if kind is None:
                self.channels.append(value)
            return []
        if issubclass(cls, (tuple, frozenset)):
            found += [(item, label) for item in value]
        elif cls is partial:
            found += [(part, label) for part in (value.func, value.args, value.keywords)]
        if cls.__dictoffset__:
            found.append((object.__getattribute__(value, "__dict__"), cls.__name__))
        if hasattr(cls, "__slots__") and _slots(value):
            found += self._copy(value, SLOTS, cls.__name__)
        return found

    def _copy(self, target: Any, kind: Kind, label: str) -> list[tuple[Any, str]]:
        copy = kind.read(target)
        self._copies.append((target, kind, copy, label))
        if not copy:
            return []
        if isinstance(copy, dict):
            return [(item, f"{label}.{key}" if type(key) is str else label) for key, item in copy.items()]
        return [(item, label) for item in copy]

    def refresh(self) -> None:
        """Take the state as it is now for the state before. Random generators keep theirs."""
        drawn = set(map(id, self.generators))
        self._copies = [
            (target, kind, copy if id(target) in drawn else kind.read(target), label)
            for target, kind, copy, label in self._copies
        ]

    def changes(self) -> list[Change]:
        now = ((target, kind, copy, kind.read(target), label) for target, kind, copy, label in self._copies)
        return [Change(*entry) for entry in now if not _same(entry[2], entry[3])]

    def written_tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, before in self.tensors if version(tensor) != before]


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.kind.write(change.target, change.before)


def redo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.kind.write(change.target, change.after)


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
    return type(value) in _ATOMS or type(value) is _Opaque or (type(value) is tuple and all(map(_is_plain, value)))
