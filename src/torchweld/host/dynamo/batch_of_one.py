"""Letting a symbolic batch size be 1.

torch gives a symbolic size the range from 2 up, so a batch of one compiles again. Here an input's first size starts at
1. Whatever then depends on the difference becomes a guard, as any other question about a size does, and a batch of one
gets its own variant.

One question is not guarded: "is this size 1?", where torch asks only to take a shortcut and has a general way too. The
general way differs from eager's in three places, each of which brings the guard back: ``squeeze``, a copy that eager
would spare, and Python that reads strides. An error that eager raises at size 1 alone shows in the check of the first
such call, without which the variant serves none.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.graphs import example_value, graphs_in, operator_name
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.values import Value, is_written
from torchweld.host.eager.memory import is_dense
from torchweld.host.eager.tensors import flatten, storage_key
from torchweld.host.patching import patched
from torchweld.host.requirements import can

_MAY_BE_ONE = "torchweld_may_be_one"
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)
_LAYING_OUT = (
    "_collapse_view_helper",
    "_compute_stride",
    "compare_sizes",
    "should_expand",
    "matmul",
    "_get_output_tensor_from_cache_entry",
    "_is_non_overlapping_and_dense_or_false",
)
"""torch's functions that only choose strides, indices or a broadcast. Their choice for a larger size is right for 1."""
_PASSING_ON = ("torchweld.", "torch.fx.experimental.", "torch._inductor.sizevars")
_ABOUT_LAYOUT = ("stride", "is_contiguous", "dim_order", "storage_offset", "_base", "_is_view")
_COPY_IF_THEY_MUST = frozenset(
    "contiguous reshape reshape_as flatten ravel to float half bfloat16 double rearrange repeat pack".split()  # noqa: SIM905
)


@contextmanager
def batches_of_one() -> Iterator[None]:
    """For a trace, and for the compile of its graph."""
    with ExitStack() as stack:
        if can("serving a batch of one"):
            stack.enter_context(patched(ShapeEnv, "create_symbol", _create_symbol))
            stack.enter_context(patched(ShapeEnv, "evaluate_expr", _evaluate))
            stack.enter_context(patched(FakeTensorMode, "dispatch", _dispatch))
        yield


def _symbols(shapes: Any) -> set[sympy.Symbol]:
    return getattr(shapes, _MAY_BE_ONE, set())


def may_be_one(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.free_symbols.isdisjoint(_symbols(size.node.shape_env))


def _create_symbol(create: Any, shapes: Any, val: Any, source: Any, *rest: Any, **options: Any) -> Any:
    known = len(shapes.var_to_range)
    symbol = create(shapes, val, source, *rest, **options)
    is_a_first_size = getattr(source, "idx", None) == 0 and source.prop.name == "SIZE"
    if is_a_first_size and len(shapes.var_to_range) > known and shapes.var_to_range.get(symbol):
        usual = shapes._default_value_range()
        if shapes.var_to_range[symbol] == usual and type(val) is int:
            shapes.var_to_range[symbol] = type(usual)(1, usual.upper)
            setattr(shapes, _MAY_BE_ONE, {*_symbols(shapes), symbol})
    return symbol


def _evaluate(evaluate: Any, shapes: Any, question: Any, *rest: Any, **options: Any) -> Any:
    """``fallback_value`` is the answer with which torch takes its general way."""
    general = options.get("fallback_value", rest[3] if len(rest) > 3 else None)
    if symbols := _symbols(shapes):
        asked = shapes.replace(question)
        # A difference of sizes may come to 0, which is another matter.
        if (batches := symbols & asked.free_symbols) and isinstance(asked, Boolean) and not asked.has(sympy.Add):
            answer = shapes._maybe_evaluate_static(asked.xreplace({size: size + 1 for size in batches}))
            if answer in (sympy.true, sympy.false) and (bool(answer) is general or _is_about_layout()):
                return answer
    return evaluate(shapes, question, *rest, **options)


def _is_about_layout() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        home = str(frame.f_globals.get("__name__"))
        if not home.startswith(_PASSING_ON) and frame.f_code.co_name not in ("__bool__", "__lt__"):
            return home.startswith("torch.") and frame.f_code.co_name in _LAYING_OUT
    return False


def _dispatch(dispatch: Any, mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if getattr(operator, "overloadpacket", None) in _SQUEEZES and _symbols(mode.shape_env) and args[0].dim():
        tensor, *dims = args
        _guard_sizes(tensor, flatten(dims)[0] if dims else range(tensor.dim()))
    return dispatch(mode, operator, types, args, kwargs)


def _guard_sizes(tensor: torch.Tensor, dims: Any) -> None:
    for size in filter(may_be_one, map(tensor.size, dims)):
        for symbol in size.node.expr.free_symbols & _symbols(size.node.shape_env):  # type: ignore[attr-defined]
            size.node.shape_env.evaluate_expr(symbol > 1)  # type: ignore[attr-defined]


class LayoutReads(Listener):
    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        if name in _ABOUT_LAYOUT and cursor.is_tensor(receiver):
            tensor = cursor.example(receiver.realize())
            if is_dense(tensor):
                _guard_sizes(tensor, range(tensor.dim()))


def guard_copies(module: GraphModule, shapes: Any) -> None:
    """A dimension of 1 can make a tensor contiguous, and a copy then a view. That shows in a write, or in a result."""
    for graph in (part.graph for part in graphs_in(module) if _symbols(shapes)):
        ends = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="output")[0].all_input_nodes]
        outside = {storage_key(tensor) for node in ends for tensor in _tensors(node)}
        for node in graph.nodes:
            if node.op.startswith("call") and _may_spare_a_copy(node):
                for copy, original in ((c, o) for c in _tensors(node) for o in _tensors(*node.all_input_nodes)):
                    memory = {storage_key(copy), storage_key(original)}
                    is_seen = memory <= outside or is_written(copy) or is_written(original)
                    if is_seen and len(memory) == 2 and copy.dtype is original.dtype:
                        _guard_sizes(original, range(original.dim()))


def _may_spare_a_copy(node: torch.fx.Node) -> bool:
    return operator_name(node).removeprefix("wrapped_") in _COPY_IF_THEY_MUST


def _tensors(*nodes: torch.fx.Node) -> list[torch.Tensor]:
    values = flatten([example_value(node) for node in nodes])[0]
    return [value for value in values if isinstance(value, torch.Tensor) and is_dense(value)]
