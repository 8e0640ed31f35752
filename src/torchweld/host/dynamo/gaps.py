"""Places where Dynamo stumbles over torch's own objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import sympy
import torch
from torch._dynamo import variables
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._prims_common import infer_size
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchweld.host.dynamo.graphs import graphs_in
from torchweld.host.dynamo.real_values import symbol_hints
from torchweld.host.patching import patched

_GRAD_MODES = (torch.no_grad, torch.enable_grad)
_SAMPLING = ("binomial", "_sample_dirichlet", "_dirichlet_grad", "_standard_gamma_grad")
_WITHOUT_FAKES = {getattr(torch.ops.aten, name).default for name in _SAMPLING}


@contextmanager
def gaps_filled() -> Iterator[None]:
    with (
        patched(SourcelessBuilder, "create", _decorator),
        patched(ShapeEnv, "produce_guards_verbose", _size_guards),
        patched(FakeTensorMode, "dispatch", _samplers),
        _fake_views_of_zeros(),
    ):
        yield


@contextmanager
def _fake_views_of_zeros() -> Iterator[None]:
    """In forward AD a constant's tangent is a zero tensor. ``vmap`` takes a view of it, and that of a fake is no fake.

    Only Python's dispatcher, which is on while tracing, calls these kernels.
    See https://github.com/pytorch/pytorch/issues/183015
    """
    key = torch._C.DispatchKey.ZeroTensor
    views = [
        op for op in (torch.ops.aten.view.default, torch.ops.aten._reshape_alias.default) if key not in op.py_kernels
    ]
    for view in views:
        view.py_impl(key)(_zeros_of_size)
    try:
        yield
    finally:
        for view in views:
            del view.py_kernels[key]
            view._dispatch_cache.clear()


def _zeros_of_size(zeros: torch.Tensor, sizes: Any, *strides: Any) -> torch.Tensor:
    return torch._efficientzerotensor(infer_size(sizes, zeros.numel()), dtype=zeros.dtype, device=zeros.device)


def draws_that_may_be_merged(module: GraphModule) -> list[Node]:
    """torch does not count this operator as random, and makes one of two calls whose operands are equal."""
    nodes = (node for part in graphs_in(module) for node in part.graph.nodes if node.op == "call_function")
    return [node for node in nodes if "sample_dirichlet" in str(node.target)][1:]


def _samplers(dispatch: Any, mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """These have no fake kernel. Each gives a contiguous tensor that is otherwise like its operands."""
    if operator in _WITHOUT_FAKES:
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        first = tensors[0]
        if all(
            (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device) for other in tensors
        ):
            return dispatch(mode, torch.ops.aten.new_empty.default, types, (first, first.shape), {})
    return dispatch(mode, operator, types, args, kwargs)


def _decorator(create: Any, tx: Any, value: Any, *rest: Any, **options: Any) -> Any:
    """``@torch.no_grad()`` keeps the bound method ``clone``, which only calls the class."""
    if type(value) is MethodType and type(value.__self__) in _GRAD_MODES and value.__name__ == "clone":
        return variables.TorchCtxManagerClassVariable(type(value.__self__))
    return create(tx, value, *rest, **options)


def _size_guards(produce: Any, shapes: Any, *rest: Any, **options: Any) -> Any:
    """The ragged size of a jagged tensor that the call makes has no source, so Dynamo crashes on a guard about it.

    See https://github.com/pytorch/pytorch/issues/183369
    """
    ragged = {symbol for symbol, hint in symbol_hints(shapes).items() if type(hint).__name__ == "SingletonInt"}
    if ragged:
        shapes.guards[:] = [guard for guard in shapes.guards if not _always_holds(guard.expr, ragged)]
    return produce(shapes, *rest, **options)


def _always_holds(relation: Any, ragged: set[sympy.Symbol]) -> bool:
    """A ragged size equals no integer."""
    if not isinstance(relation, sympy.Ne):
        return False
    sides = (relation.lhs, relation.rhs), (relation.rhs, relation.lhs)
    return any(one in ragged and ragged.isdisjoint(other.free_symbols) for one, other in sides)
