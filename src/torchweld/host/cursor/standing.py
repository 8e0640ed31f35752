"""Where the trace stands: its frames, their variables, and the current instruction."""

import itertools
import re
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker

from torchweld.host.oracle import Oracle
from torchweld.host.places import Frame
from torchweld.host.values import (
    Scope,
    Value,
    is_fleeting,
    is_tensor,
    unwrapped,
)
from torchweld.source.definition import Span


class Standing:
    def __init__(self, tx: Any, oracle: Oracle, scope: Scope, originals: dict[int, CodeType]) -> None:
        self._tx, self._output, self.oracle, self._scope, self._originals = tx, tx.output, oracle, scope, originals

    def frames(self, with_variables: bool = True) -> tuple[Frame, ...]:
        """Outermost first, without the entry function."""
        chain, tx = [], self._tx
        while getattr(tx, "parent", None) is not None:
            chain.append(tx)
            tx = tx.parent
        return tuple(map(self._frame if with_variables else self._place, reversed(chain)))

    def _place(self, tx: Any) -> Frame:
        at = getattr(tx.current_instruction, "positions", None)
        span = (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset) if at and None not in at else None
        return Frame(self._originals.get(id(tx.f_code), tx.f_code), tx.f_globals, span[0] if span else tx.lineno, span)

    def _frame(self, tx: Any) -> Frame:
        code = tx.f_code
        held = {**getattr(tx, "closure_cells", {}), **tx.symbolic_locals}
        tensors = frozenset(name for name, value in held.items() if self._holds_tensor(value))
        first = self._contents(held.get(code.co_varnames[0])) if code.co_argcount else None
        owner = getattr(unwrapped(first), "__dict__", {}).get("value")
        owner = type(owner) if isinstance(owner, torch.nn.Module) else None
        fleeting = frozenset(name for name, value in held.items() if is_fleeting(unwrapped(self._contents(value))))
        return replace(self._place(tx), tensors=tensors, owner=owner, fleeting=fleeting)

    def tensor_variables(self) -> dict[str, Value]:
        """The current function's variables that hold a tensor of the graph."""
        held = {name: unwrapped(self._contents(value)) for name, value in self._tx.symbolic_locals.items()}
        return {name: value for name, value in held.items() if issubclass(type(value), variables.TensorVariable)}

    def _contents(self, value: Value) -> Value:
        if "Cell" not in type(value).__name__:
            return value
        written = self._output.side_effects.store_attr_mutations
        stored = written.get(value) or written.get(getattr(value, "mutable_local", None)) or {}
        return stored.get("cell_contents", getattr(value, "pre_existing_contents", None))

    def _holds_tensor(self, value: Value) -> bool:
        value = unwrapped(self._contents(value))
        items = getattr(value, "__dict__", {}).get("items")
        if isinstance(items, (list, dict)):
            return any(
                map(self._holds_tensor, itertools.islice(items.values() if isinstance(items, dict) else items, 8))
            )
        return issubclass(type(value), (variables.TensorVariable, LazyVariableTracker)) and is_tensor(value)

    @property
    def in_subgraph(self) -> bool:
        """Inside a checkpoint, an autograd.Function or another higher-order operator."""
        return self._output.current_tracer.parent is not None

    @property
    def result_is_unused(self) -> bool:
        return bool(self._tx.instructions[self._tx.instruction_pointer].opname == "POP_TOP")

    @property
    def tested_span(self) -> Span | None:
        """The expression whose truth the current instruction asks for. Python 3.11 gives a jump no span of its own."""
        tx = self._tx
        if not re.search("_IF_TRUE|_IF_FALSE|UNARY_NOT|TO_BOOL", tx.current_instruction.opname):
            return None
        at = getattr(tx.instructions[tx.indexof[tx.current_instruction] - 1], "positions", None)
        return (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset) if at and None not in at else None

    @property
    def scope(self) -> Scope:
        return self._scope
