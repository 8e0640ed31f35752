"""Leaving to Python a custom backward, or a tensor's hook, that reads what may change after its forward.

Dynamo traces a backward along with its forward, and a hook where it is registered. So a number, a flag or a tensor that
either takes from outside is fixed at that time, where eager reads it when the backward runs.
"""

import builtins
import collections
import enum
import inspect
from types import FunctionType, ModuleType
from typing import Any

import torch

from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import provenance
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import is_a_librarys_file
from torchweld.host.dynamo.values import Value

_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_A_TENSOR = torch.empty(0)
_LOOKING_UP = (getattr, hasattr)


def _read_too_early(what: str, cursor: Cursor) -> Declined:
    """The call of ``apply`` or ``register_hook`` is the line that Python must run."""
    return Declined(f"the backward reads {what}, which may change after the forward", frames=cursor.frames_to_apply())


class BackwardReads(Listener):
    def __init__(self) -> None:
        self._made_in_call: list[tuple[Value, list[Value], Declined]] = []
        """The call's own objects that a backward has looked into, with what they held then."""
        self._tensors: list[tuple[Value, int, Declined]] = []
        """The call's own tensors that it has read, with the count of their writes."""
        self._written_before_backward = 0

    def outer_variable(self, cursor: Cursor, name: str) -> None:
        frame = cursor.frames(with_variables=False)[-1]
        if cursor.loads_a_global:
            _require_fixed(cursor, frame.file, name, frame.namespace.get(name, vars(builtins).get(name)))
        elif (cell := cursor.outer_cell(name)) is not None and (value := cursor.held_in(cell)) is not None:
            if cursor.is_from_outside(cell) or cursor.is_from_outside(value):
                _require_fixed(cursor, frame.file, name, _A_TENSOR if cursor.is_tensor(value) else cursor.peek(value))
            else:
                self._require_kept(cursor, value, name)
            # The call may yet assign to the variable, unless it is of a closure that the backward has made.
            is_backwards = cursor.is_first_written_after(cell, self._written_before_backward)
            if cell is not value and not cursor.is_from_outside(cell) and not is_backwards:
                self._watch(cursor, cell, name)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if _traces_a_hook(cursor, callee):
            for hook in (*args, *kwargs.values()):
                _require_fixed_defaults(cursor, cursor.peek(hook))
                for bound in provenance.bound_arguments(hook):
                    self._require_kept(cursor, bound, "a bound argument")
        if not cursor.in_backward:
            self._written_before_backward = cursor.objects_written()
            return None
        function = cursor.peek(callee)
        if any(function is looking for looking in _LOOKING_UP) and len(args) > 1:
            self.attribute(cursor, args[0], str(cursor.peek(args[1])))
        elif function is vars and args:
            self.attribute(cursor, args[0], "__dict__")
        _require_fixed_defaults(cursor, function)
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if not cursor.in_backward or cursor.is_tensor(receiver):
            return None
        if cursor.is_function_context(receiver):
            if (kept := cursor.stored_on(receiver).get(name)) is not None:
                self._require_kept(cursor, kept, f"ctx.{name}")
        elif not cursor.is_from_outside(receiver):
            if (held := cursor.stored_on(receiver).get(name)) is not None:
                self._watch(cursor, receiver, name)
                self._require_kept(cursor, held, name)
        elif (owner := cursor.peek(receiver)) is not None and not _is_fixed_attribute(owner, name):
            raise _read_too_early(f"the attribute {name}", cursor)
        return None

    def _require_kept(self, cursor: Cursor, value: Value, what: str) -> None:
        """The forward chose this value, but it is kept by reference. An object's attributes are judged as read."""
        kind = cursor.type_of(value)
        if cursor.is_tensor(value):
            self._require_kept_tensor(cursor, value, _read_too_early(f"the tensor {what}", cursor))
        elif issubclass(kind, _CONTAINERS) and cursor.is_from_outside(value):
            raise _read_too_early(what, cursor)
        elif issubclass(kind, (tuple, *_CONTAINERS)):
            if issubclass(kind, _CONTAINERS):
                self._watch(cursor, value, what)
            for part in cursor.contents_of(value.realize()):
                self._require_kept(cursor, part, what)

    def _require_kept_tensor(self, cursor: Cursor, tensor: Value, declined: Declined) -> None:
        if is_a_librarys_file(cursor.frames(with_variables=False)[-1].file):
            return
        if cursor.is_from_outside(tensor) or cursor.is_input_memory(tensor):
            raise declined
        self._tensors.append((tensor, cursor.writes_so_far(tensor), declined))

    def _watch(self, cursor: Cursor, value: Value, what: str) -> None:
        kind = cursor.type_of(value)
        if issubclass(kind, _CONTAINERS) or cursor.stored_on(value):
            self._made_in_call.append((value, cursor.contents_of(value), _read_too_early(what, cursor)))

    def finish(self, cursor: Cursor) -> None:
        lasting = cursor.lasting_values() if self._made_in_call or self._tensors else {}
        for value, held, declined in self._made_in_call:
            if id(value) in lasting or list(map(id, cursor.contents_of(value))) != list(map(id, held)):
                raise declined
        handed_out = [value for value in lasting.values() if self._tensors and cursor.is_tensor(value)]
        for tensor, writes, declined in self._tensors:
            if cursor.writes_so_far(tensor) != writes or any(cursor.shares_memory(tensor, t) for t in handed_out):
                raise declined


def _require_fixed(cursor: Cursor, file: str, name: str, found: Any) -> None:
    if not (_is_code(found) or (is_a_librarys_file(file) and not isinstance(found, torch.Tensor))):
        raise _read_too_early(name, cursor)


def _traces_a_hook(cursor: Cursor, callee: Value) -> bool:
    """A hook on a tensor from before the call stays Python's."""
    tensor = cursor.receiver(callee) if cursor.name_of(callee) == "register_hook" else None
    return tensor is not None and not cursor.is_from_outside(tensor)


def _require_fixed_defaults(cursor: Cursor, function: Any) -> None:
    if isinstance(function, FunctionType):
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if isinstance(default, (torch.Tensor, *_CONTAINERS)):
                _require_fixed(cursor, function.__code__.co_filename, f"a default of {function.__name__}", default)


def _is_code(found: Any) -> bool:
    """A function, a class, a module or a Triton kernel. What they read in turn is judged as they are traced."""
    return callable(found) or isinstance(found, ModuleType) or _is_tritons(found)


def _is_tritons(found: Any) -> bool:
    return type(found).__module__.startswith("triton.")


def _is_fixed_attribute(owner: Any, name: str) -> bool:
    found = inspect.getattr_static(owner, name, None)
    if found is None and isinstance(owner, torch.nn.Module):
        found = dict(owner.named_children()).get(name)
    if _is_code(found) or isinstance(found, (property, classmethod, staticmethod, enum.Enum)):
        return not isinstance(found, enum.Enum) or isinstance(owner, enum.EnumMeta)
    if isinstance(owner, (ModuleType, type)):
        home = owner if isinstance(owner, ModuleType) else inspect.getmodule(owner)
        file = vars(home).get("__file__") if home else None
        is_a_librarys = is_a_librarys_file(file) if file else home is not None and home.__name__ != "__main__"
        return (is_a_librarys or isinstance(owner, enum.EnumMeta)) and not isinstance(found, torch.Tensor)
    if getattr(getattr(owner, "__dataclass_params__", None), "frozen", False) or isinstance(owner, tuple):
        return not isinstance(getattr(owner, name, None), (torch.Tensor, *_CONTAINERS))
    # Such as a dtype, an operator of torch, or a table in an installed package's globals.
    is_native = not hasattr(owner, "__dict__") and not hasattr(type(owner), "__slots__")
    return is_native or isinstance(owner, enum.Enum) or _is_torchs_own(owner) or _is_tritons(owner)


def _is_torchs_own(owner: Any) -> bool:
    return type(owner).__module__.startswith("torch.") and callable(owner) and not isinstance(owner, torch.nn.Module)
