"""Where a traced value comes from."""

import random
from collections.abc import Iterator

import torch
from torch._dynamo import variables

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import (
    Recipe,
    Value,
    is_new,
    source_name,
    unwrapped,
)


def is_outside_iterator(cursor: Cursor, value: Value) -> bool:
    origin = cursor._origin(value)
    try:
        return origin is not None and isinstance(cursor.reader(origin)(cursor._scope), Iterator)
    except Exception:
        return False


def is_outside_generator(cursor: Cursor, value: Value) -> bool:
    """A ``random.Random`` from before the call. Dynamo would build its present state into the variant."""
    if cursor._is_untouched(value):
        return type(value._cache.value) is random.Random
    return type(unwrapped(value)) is getattr(variables, "RandomVariable", None) and not is_new(unwrapped(value))


def is_checkpoint(callee: Value) -> bool:
    return type(unwrapped(callee)).__name__ == "CheckpointHigherOrderVariable"


def bound_arguments(function: Value) -> list[Value]:
    """What a partial holds, and the defaults of a function that the call has defined."""
    fields = vars(unwrapped(function.realize()))
    if "keywords" in fields:
        return [*fields["args"], *fields["keywords"].values(), *bound_arguments(fields["func"])]
    return [fields[name] for name in ("defaults", "kwdefaults") if fields.get(name) is not None]


def is_uninitialized(cursor: Cursor, tensor: Value) -> bool:
    target = cursor.node(tensor).target
    return "empty" in str(getattr(target, "__name__", target))


def sources_of(cursor: Cursor, number: Value) -> set[str]:
    """The names of the attributes that a symbolic number is computed from."""
    origins = cursor._output.shape_env.var_to_sources
    symbols = cursor.example(number).node.expr.free_symbols
    return {source_name(origin).rpartition(".")[2] for symbol in symbols for origin in origins.get(symbol, ())}


def inputs_requiring_gradients(cursor: Cursor) -> list[tuple[torch.fx.Node, torch.Tensor, Recipe]]:
    """Each such input of the graph so far, its real tensor, and how a later call finds its own."""
    given = [(node, node.meta["grapharg"]) for node in cursor._inputs() if "grapharg" in node.meta]
    return [(n, g.example, cursor.reader(g.source)) for n, g in given if getattr(g.example, "requires_grad", False)]


def is_an_argument(path: str) -> bool:
    """Whether a path leads into the call's arguments, and not to the weights or the state of a module among them.

    Nor does the tensor count that an argument is a view of. Guards on its sizes would fail for one that is no view.
    """
    return path.startswith(("L['args']", "L['kwargs']")) and not any(
        part in path for part in ("._modules", "._buffers", "._base")
    )
