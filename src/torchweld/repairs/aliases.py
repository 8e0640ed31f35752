"""What is one object in eager must be one in the trace, and on every later call."""

from collections.abc import Sequence

import torch

from torchweld.host.cursor import Cursor, Declined
from torchweld.host.graphs import is_data_dependent
from torchweld.host.hooks import Listener
from torchweld.host.places import Frame
from torchweld.host.tensors import storage_key
from torchweld.host.values import Recipe, Value
from torchweld.repairs.base import Attempt
from torchweld.repairs.stages import Stage, StagedCall

_COPY_IF_THEY_MUST = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_MOST_COMPARED = 256


class ViewOrCopy(Declined):
    """It counts as a side effect, so that no seal hides it."""

    def __init__(self, frames: tuple[Frame, ...]) -> None:
        super().__init__(
            "a size from data decides whether this is a view or a copy, and one of the two is then changed"
        )
        self.frames = frames


class Apart(Stage):
    """Dynamo takes two objects that were apart in the trace to stay so, and would miss a write through one of them."""

    def __init__(self, objects: Sequence[Recipe]) -> None:
        self._objects = objects

    def enter(self, call: StagedCall) -> bool:
        scope = call.scope
        return len({id(find(scope)) for find in self._objects}) == len(self._objects)


class SameLeaf(Stage):
    """No guard of Dynamo's tells a leaf from a tensor with a history."""

    def __init__(self, find: Recipe, is_leaf: bool) -> None:
        self._find, self._is_leaf = find, is_leaf

    def enter(self, call: StagedCall) -> bool:
        return self._find(call.scope).is_leaf is self._is_leaf


class Aliases(Listener):
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._copies: list[tuple[list[tuple[Value, int]], tuple[Frame, ...]]] = []
        """Each tensor with its copy, how often each had been written, and where the copy was made."""

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if cursor.name_of(callee) == "requires_grad_" and cursor.is_method(callee):
            _require_same_flag(cursor, cursor.receiver(callee), [*args, *kwargs.values()])
        if cursor.name_of(callee) not in _COPY_IF_THEY_MUST or not cursor.is_torch_operator(callee):
            return None
        tensor = cursor.receiver(callee) if cursor.is_method(callee) else next(iter(args), None)
        if tensor is None or cursor.kind(tensor) != "tensor" or not is_data_dependent(cursor.example(tensor)):
            return None
        if any(cursor.kind(size) == "tensor" for size in args if size is not tensor):
            return None
        result = cursor.call(callee, *args, **kwargs)
        if storage_key(cursor.example(result)) != storage_key(cursor.example(tensor)):
            self._copies.append(([(side, cursor.writes_so_far(side)) for side in (tensor, result)], cursor.frames()))
        return result

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if name == "_version" and cursor.is_tensor(receiver):
            raise Declined("a graph does not count a tensor's versions as eager does")
        if name in ("grad_fn", "is_leaf") and cursor.is_tensor(receiver) and cursor.is_from_outside(receiver):
            find = cursor.recipe(receiver)
            if isinstance(tensor := find(cursor.scope), torch.Tensor) and tensor.requires_grad:
                self._attempt.stages.append(SameLeaf(find, tensor.is_leaf))
        return None

    def finish(self, cursor: Cursor) -> None:
        for sides, frames in self._copies:
            if any(cursor.writes_so_far(side) != writes for side, writes in sides):
                raise ViewOrCopy(frames)
        written = {id(found): (found, find) for found, find in cursor.changed_objects()}
        kinds = {type(found) for found, _ in written.values() if not isinstance(found, torch.Tensor)}
        read = {id(found): (found, find) for found, find in cursor.objects_read(kinds, but_for_tables=True)}
        for kind in kinds:
            alike = [find for found, find in {**written, **read}.values() if type(found) is kind]
            if 1 < len(alike) <= _MOST_COMPARED:
                self._attempt.stages.append(Apart(alike))


def _require_same_flag(cursor: Cursor, tensor: Value, given: list[Value]) -> None:
    """Compiled code differentiates an input by the flag that it had at the start."""
    if cursor.is_tensor(tensor) and cursor.is_from_outside(tensor):
        wanted = bool(cursor.specialized(given[0])) if given else True
        if wanted != cursor.example(tensor.realize()).requires_grad:
            raise Declined("the call changes whether a tensor from outside requires a gradient")
