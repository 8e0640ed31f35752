"""Where the trace stands: its frames, their variables, and the current instruction."""

import itertools
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker

from torchweld.host.dynamo.places import Frame
from torchweld.host.dynamo.real_values import RealValues
from torchweld.host.dynamo.values import Scope, Value, is_fleeting, is_tensor, unwrapped


class Standing:
    def __init__(self, tx: Any, real_values: RealValues, scope: Scope, originals: dict[int, CodeType]) -> None:
        self._tx = tx
        self._output = tx.output
        self.real_values = real_values
        self._scope = scope
        self._originals = originals

    def frames(self, with_variables: bool = True) -> tuple[Frame, ...]:
        """Outermost first, without the entry function."""
        return tuple(map(self._frame if with_variables else self._place, self._chain()))

    def _chain(self) -> list[Any]:
        chain = []
        tx = self._tx
        while getattr(tx, "parent", None) is not None:
            chain.append(tx)
            tx = tx.parent
        return chain[::-1]

    def _place(self, tx: Any) -> Frame:
        at = getattr(tx.current_instruction, "positions", None)
        span = (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset) if at and None not in at else None
        return Frame(self._originals.get(id(tx.f_code), tx.f_code), tx.f_globals, span[0] if span else tx.lineno, span)

    def _frame(self, tx: Any) -> Frame:
        code = tx.f_code
        held = {**getattr(tx, "closure_cells", {}), **tx.symbolic_locals}
        tensors = frozenset(name for name, value in held.items() if self._holds_tensor(value))
        first = self.held_in(held.get(code.co_varnames[0])) if code.co_argcount else None
        owner = getattr(unwrapped(first), "__dict__", {}).get("value")
        owner = type(owner) if isinstance(owner, torch.nn.Module) else None
        fleeting = frozenset(name for name, value in held.items() if is_fleeting(unwrapped(self.held_in(value))))
        return replace(self._place(tx), tensors=tensors, owner=owner, fleeting=fleeting)

    def tensor_variables(self) -> dict[str, Value]:
        """The current function's variables that hold a tensor of the graph."""
        held = {name: unwrapped(self.held_in(value)) for name, value in self._tx.symbolic_locals.items()}
        return {name: value for name, value in held.items() if issubclass(type(value), variables.TensorVariable)}

    def held_in(self, value: Value) -> Value:
        """What a cell holds now. Anything else stands for itself."""
        if "Cell" not in type(value).__name__:
            return value
        written = self._output.side_effects.store_attr_mutations
        stored = written.get(value) or written.get(getattr(value, "mutable_local", None)) or {}
        return stored.get("cell_contents", getattr(value, "pre_existing_contents", None))

    def _holds_tensor(self, value: Value) -> bool:
        value = unwrapped(self.held_in(value))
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
    def in_backward(self) -> bool:
        """Inside an autograd.Function's backward or a tensor's hook, which Dynamo traces in its strict mode."""
        return getattr(self._tx, "strict_checks_fn", None) is not None

    def frames_to_apply(self) -> tuple[Frame, ...]:
        """Inside a backward, the frames down to the one that calls ``apply`` or ``register_hook``. Else all."""
        strict = [getattr(tx, "strict_checks_fn", None) is not None for tx in self._chain()]
        return self.frames()[: strict.index(True) + 1] if any(strict) else self.frames()

    @property
    def loads_a_global(self) -> bool:
        return bool(self._tx.current_instruction.opname == "LOAD_GLOBAL")

    def outer_cell(self, name: str) -> Value | None:
        """Inside a backward: the cell of a variable, unless the backward itself has made it."""
        tx = self._tx
        backward = [outer for outer in self._chain() if getattr(outer.parent, "strict_checks_fn", None)]
        if any(name in outer.f_code.co_cellvars for outer in backward):
            return None
        return {**getattr(tx, "closure_cells", {}), **tx.symbolic_locals}.get(name)

    @property
    def result_is_unused(self) -> bool:
        return bool(self._tx.instructions[self._tx.instruction_pointer].opname == "POP_TOP")

    @property
    def scope(self) -> Scope:
        return self._scope
