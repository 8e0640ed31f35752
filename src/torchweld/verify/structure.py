"""Comparing two results of any shape: containers, objects, tensors and what shares memory with what."""

import collections
import math
from collections.abc import Iterable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchweld.host.eager.tensors import is_leaf, storage_key
from torchweld.observe.copies import SLOTS, Copies
from torchweld.verify.numerics import tensor_difference
from torchweld.verify.rerun import Rerun
from torchweld.verify.strides import Strides
from torchweld.verify.uninitialized import MarkingRun


class Comparison:
    """``before`` holds what existed before the call: such an object must be the very same on both sides."""

    def __init__(self, before: Copies, marks: MarkingRun | None = None, rerun: Rerun | None = None) -> None:
        self._before = before
        self._marks = marks
        self._rerun = rerun
        self._old_memory = {storage_key(tensor) for tensor, _ in before.tensors}
        self._memory: dict[tuple[bool, int], int] = {}
        """For each storage of ours (True) or of eager's (False), the one that it was first compared with."""
        self._visited: dict[tuple[int, int], Any] = {}

    def difference(self, got: Any, want: Any, path: str) -> str | None:
        if got is want or (id(got), id(want)) in self._visited:
            return None
        self._visited[id(got), id(want)] = got, want
        if isinstance(got, Mapping) and isinstance(want, Mapping) and type(got) is type(want):
            found = self._mappings(got, want, path)
            return found or (self._attributes(got, want, path) if hasattr(got, "__dict__") else None)
        if type(got) is not type(want):
            return f"{path} is a {type(got).__name__}, and in eager a {type(want).__name__}"
        if isinstance(got, torch.Tensor):
            return self._tensors(got, want, path)
        if hasattr(got, "__array_interface__"):
            return self._arrays(got, want, path)
        if isinstance(got, (list, tuple, collections.deque)):
            if len(got) != len(want):
                return f"{path} has {len(got)} items, and in eager {len(want)}"
            return self._first((a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip(got, want, strict=True)))
        if isinstance(got, float):
            close = math.isclose(got, want, rel_tol=1e-5, abs_tol=1e-9) or (math.isnan(got) and math.isnan(want))
            return None if close else f"{path} is {got}, and in eager {want}"
        if isinstance(got, (bool, int, str, bytes, complex, set, frozenset, range, slice, torch.dtype, torch.device)):
            return None if got == want else f"{path} is {got!r:.60}, and in eager {want!r:.60}"
        if isinstance(got, (FunctionType, MethodType, CellType, partial)):
            return None
        if isinstance(got, (type, ModuleType)) or got in self._before or want in self._before:
            return f"{path} is another object than in eager"
        return self._attributes(got, want, path)

    def _first(self, triples: Iterable[tuple[Any, Any, str]]) -> str | None:
        return next(filter(None, (self.difference(*triple) for triple in triples)), None)

    def _mappings(self, got: Mapping[Any, Any], want: Mapping[Any, Any], path: str, dotted: bool = False) -> str | None:
        if all(map(_compares_by_value, [*got, *want])):
            if odd := [key for key in [*want, *got] if (key in got) != (key in want)]:
                return f"{path} {'lacks' if odd[0] in want else 'has, unlike eager,'} {odd[0]!r}"
            return self._first((got[key], want[key], f"{path}.{key}" if dotted else f"{path}[{key!r}]") for key in want)
        return self.difference(list(got.values()), list(want.values()), path)

    def _attributes(self, got: Any, want: Any, path: str) -> str | None:
        fields = [{**getattr(side, "__dict__", {}), **SLOTS.read(side)} for side in (got, want)]
        return self._mappings(fields[0], fields[1], path, dotted=True)

    def _tensors(self, got: torch.Tensor, want: torch.Tensor, path: str) -> str | None:
        if got.requires_grad != want.requires_grad:
            return f"{path} {'requires a' if got.requires_grad else 'has no'} gradient, unlike eager's"
        ours, theirs = storage_key(got), storage_key(want)
        if got.is_nested or want.is_nested:
            return self.difference(list(got.unbind()), list(want.unbind()), path)
        if got.numel() and got.layout is torch.strided:
            old = ours in self._old_memory or theirs in self._old_memory
            paired = self._memory.setdefault((True, ours), theirs), self._memory.setdefault((False, theirs), ours)
            if (old and ours != theirs) or paired != (theirs, ours):
                return f"{path} shares memory with other tensors than in eager"
            if got.shape == want.shape and want.layout is torch.strided:
                mine, eagers = (Strides(tuple(side.shape), side.stride()) for side in (got, want))
                if mine.significant != eagers.significant:
                    return f"{path} has the strides {mine.strides}, and in eager {eagers.strides}"
        are_leaves = got.requires_grad and is_leaf(got) and is_leaf(want)
        if are_leaves and (found := self.difference(got.grad, want.grad, path)):
            return f"the gradient of {found}"
        return self.values(got, want, path)

    def values(
        self, got: torch.Tensor, want: torch.Tensor, path: str, made_as: torch.Tensor | None = None
    ) -> str | None:
        """``made_as``: the tensor of which ``got`` is a copy."""
        found = tensor_difference(self._marks.written_part(got, want) if self._marks else got, want)
        if found and self._rerun and (others := self._rerun.other_values(got if made_as is None else made_as)):
            # Eager may lie about as far from the trial as the trial does from itself.
            found = tensor_difference(want, got, others=others) and found
        return found and f"{path}: {found}"

    def _arrays(self, got: Any, want: Any, path: str) -> str | None:
        if got.dtype != want.dtype:
            return f"{path} has dtype {got.dtype}, and in eager {want.dtype}"
        if got.dtype.kind not in "biufc":
            return self.difference(got.tolist(), want.tolist(), path)
        return self.values(torch.tensor(got), torch.tensor(want), path)


def _compares_by_value(key: Any) -> bool:
    return all(map(_compares_by_value, key)) if isinstance(key, tuple) else isinstance(key, (str, int, type(None)))
