"""A sparse matrix times a dense one, as a gather and a sum by rows."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.cursor.special import functions
from torchweld.host.dynamo.values import PREPARED, Recipe, Value
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.layouts import sparse_parts
from torchweld.repairs.contract import Attempt
from torchweld.repairs.restructure.translations import dense_forms
from torchweld.repairs.restructure.translations.tokens import WithTokens
from torchweld.repairs.restructure.translations.translation import by_name
from torchweld.runtime.stages import Stage, StagedCall

_METHODS = {"mm": (2,), "mv": (1,), "matmul": (1, 2)}
"""With the ranks that each takes for its dense operand."""
_PRODUCTS = [(torch.sparse.mm, "mm"), (torch.spmm, "mm"), *((getattr(torch, name), name) for name in _METHODS)]
_AS_FOR_THE_TOKEN = ("shape", "size", "dim", "ndim", "dtype", "device", "is_cuda")
_CONSTRUCTOR = ("indices", "values", "size", "dtype", "device")


@dataclass(frozen=True)
class Matrix:
    layout: torch.layout
    rows: Value
    columns: Value
    values: Value
    sizes: list[Value]
    find: Recipe | None = None
    """For one from before the call."""
    is_unmerged: bool = False
    """Eager has merged the entries at one place. Here they add up only in the product."""


@dataclass(frozen=True)
class SparseInput(Stage):
    """Takes a matrix apart on every call, since a change in place can give it other memory."""

    find: Recipe
    layout: torch.layout

    def enter(self, call: StagedCall) -> bool:
        matrix = self.find(call.scope)
        if fits := _is_plain(matrix) and matrix.layout is self.layout:
            call.scope[PREPARED].append((*matrix.shape, *sparse_parts(matrix)))
        return fits


@dataclass(frozen=True)
class SameMerging(Stage):
    """``coalesce()`` gives the matrix itself, or else a copy."""

    find: Recipe
    is_coalesced: bool

    def enter(self, call: StagedCall) -> bool:
        return self.find(call.scope).is_coalesced() is self.is_coalesced


def _is_plain(matrix: Any) -> bool:
    is_a_matrix = type(matrix) in (torch.Tensor, torch.nn.Parameter) and matrix.dim() == 2
    return is_a_matrix and not matrix.requires_grad


def _copied(cursor: Cursor, matrix: Matrix) -> Matrix:
    """As in eager, a later write to the original's parts does not reach it."""
    rows, columns, values = (cursor.method(part, "clone") for part in (matrix.rows, matrix.columns, matrix.values))
    return replace(matrix, rows=rows, columns=columns, values=values, find=None)


class SparseProducts(WithTokens[Matrix]):
    name = "sparse"
    errors = r"[Ss]parse"
    what = "a sparse tensor"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._built_from: list[tuple[Value, int]] = []
        """The parts of each matrix, with the count of their writes. Its copies would not follow a later one."""

    def sparse(self, cursor: Cursor, origin: Any, tensor: torch.Tensor) -> Value | None:
        if tensor.layout not in (torch.sparse_coo, torch.sparse_csr) or not _is_plain(tensor) or tensor.dense_dim():
            raise self.decline("a sparse tensor is no COO or CSR matrix, or requires a gradient")
        self.attempt.stages.append(SparseInput(cursor.reader(origin), tensor.layout))
        parts = cursor.prepared_input((*tensor.shape, *sparse_parts(tensor)))
        height, width, *indices, values = (part.realize() for part in cursor.items(parts))
        form = dense_forms.coo_indices if tensor.layout is torch.sparse_coo else dense_forms.csr_indices
        rows, columns = cursor.items(cursor.call(form, *indices))
        return self._token(cursor, Matrix(tensor.layout, rows, columns, values, [height, width], cursor.reader(origin)))

    def _token(self, cursor: Cursor, matrix: Matrix) -> Value:
        self._built_from += [(part, cursor.writes_so_far(part)) for part in (matrix.columns, matrix.values)]
        message = "Dynamo cannot trace a sparse tensor"
        self.record(cursor, message, "multiplies by gathering and summing, from its indices and values")
        return self.token(cursor, matrix, matrix.sizes, matrix.values)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        if (matrix := self.meaning_of(cursor, receiver)) is None or name in _AS_FOR_THE_TOKEN:
            return None
        is_coo = matrix.layout is torch.sparse_coo
        facts = {"layout": matrix.layout, "is_sparse": is_coo, "is_sparse_csr": not is_coo}
        if name in facts:
            return cursor.wrap(facts[name])
        if name == "T" and is_coo:
            return self._transposed(cursor, matrix)
        if name not in (*_METHODS, "t", "coalesce"):
            raise self.decline(f"the call uses {name} of a sparse tensor")
        return cursor.callback(lambda inner, args, kwargs: self._method(inner, matrix, name, args, kwargs))

    def _method(self, cursor: Cursor, matrix: Matrix, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
        if name in _METHODS and len(args) == 1 and not kwargs:
            return self._times(cursor, matrix, args[0], _METHODS[name])
        if name in _METHODS or args or kwargs or matrix.layout is not torch.sparse_coo:
            raise self.decline(f"the call uses {name} of a sparse tensor in an unusual way")
        if name == "t":
            return self._transposed(cursor, matrix)
        if matrix.find is not None:
            self.attempt.stages.append(stage := SameMerging(matrix.find, matrix.find(cursor.scope).is_coalesced()))
            if stage.is_coalesced:
                return self._token(cursor, matrix)
        return self._token(cursor, replace(_copied(cursor, matrix), is_unmerged=True))

    def _transposed(self, cursor: Cursor, matrix: Matrix) -> Value:
        copy = _copied(cursor, matrix)
        return self._token(cursor, replace(copy, rows=copy.columns, columns=copy.rows, sizes=copy.sizes[::-1]))

    def product(self, cursor: Cursor, left: Value, right: Value) -> Value | None:
        matrix = self.meaning_of(cursor, left)
        return matrix and self._times(cursor, matrix, right, _METHODS["matmul"])

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if function is torch.sparse_coo_tensor:
            return self._built(cursor, by_name(_CONSTRUCTOR, args, kwargs))
        ranks = next((_METHODS[name] for known, name in _PRODUCTS if function is known), None)
        if ranks and len(args) == 2 and not kwargs and (matrix := self.meaning_of(cursor, args[0])):
            return self._times(cursor, matrix, args[1], ranks)
        if function is not isinstance and function is not torch.is_tensor:
            self.require_only_passed_on(cursor, callee, [*args, *kwargs.values()])
        elif function is isinstance and self.meaning_of(cursor, args[0]) and cursor.peek(args[1]) is not torch.Tensor:
            raise self.decline("the call asks for the class of a sparse tensor")
        return None

    def _built(self, cursor: Cursor, given: dict[str, Value] | None) -> Value:
        if not given or "size" not in given or not all(cursor.is_tensor(given[name]) for name in _CONSTRUCTOR[:2]):
            raise self.decline("a sparse tensor is made in an unusual way")
        indices, values = (cursor.example(given[name].realize()) for name in _CONSTRUCTOR[:2])
        sizes = cursor.items(given["size"])
        is_kept = all(
            cursor.specialized(given[name]) in (None, getattr(values, name)) for name in given.keys() & _CONSTRUCTOR[3:]
        )
        is_a_matrix = indices.dim() == 2 == len(sizes) and values.dim() == 1 and indices.dtype is torch.int64
        if not (is_kept and is_a_matrix and indices.device == values.device):
            raise self.decline("a sparse tensor is made that is no plain matrix")
        rows, columns = cursor.items(
            self.form(cursor, dense_forms.checked_indices, given["indices"], given["values"], *sizes)
        )
        return self._token(cursor, Matrix(torch.sparse_coo, rows, columns, given["values"], sizes))

    def _times(self, cursor: Cursor, matrix: Matrix, dense: Value, ranks: tuple[int, ...]) -> Value:
        if cursor.kind(dense) != "tensor" or self.meaning_of(cursor, dense):
            raise self.decline("a sparse tensor is multiplied by what is no dense one")
        values, other = cursor.example(matrix.values), cursor.example(dense.realize())
        is_alike = (values.dtype, values.device, values.dim()) == (other.dtype, other.device, 1)
        if not is_alike or other.dtype not in (torch.float32, torch.float64) or other.dim() not in ranks:
            raise self.decline("a sparse tensor is multiplied by one of another type or rank")
        if active_autocast() or other.is_nested or functions.is_transformed():
            raise self.decline("a sparse tensor is multiplied under autocast or a transform")
        if not cursor.holds(operator.eq, matrix.sizes[1], cursor.method(dense, "size", 0)):
            raise self.decline("the sizes of a sparse product do not match")
        parts = matrix.rows, matrix.columns, matrix.values, matrix.sizes[0]
        form = dense_forms.finite_product if matrix.is_unmerged else dense_forms.sparse_product
        return self.form(cursor, form, *parts, dense)

    def finish(self, cursor: Cursor) -> None:
        if any(cursor.writes_so_far(part) != writes for part, writes in self._built_from):
            raise self.decline("a part of a sparse tensor is changed in place")
