"""What a traced value is."""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchweld.host.dynamo.cursor.declining import Declined
from torchweld.host.dynamo.cursor.standing import Standing
from torchweld.host.dynamo.values import (
    POSTPONED,
    PREPARED,
    Recipe,
    Value,
    is_new,
    is_simple,
    is_tensor,
    reader,
    source_name,
    unwrapped,
)

_TABLES = ("._parameters", "._buffers", "._modules", "hooks", "_kwargs", "__dict__", "L['kwargs']")


class Looking(Standing):
    def kind(self, value: Value) -> str:
        """``tensor``, ``array``, ``symbol``, ``constant``, ``list``, ``tuple``, ``dict``, ``text`` or ``object``."""
        if self._is_untouched(value) and not is_tensor(value) and not is_simple(value._cache.value):
            return "object"
        value = value.realize()
        kinds: list[tuple[Any, str]] = [
            (NumpyNdarrayVariable, "array"),
            (variables.TensorVariable, "tensor"),
            (SymNodeVariable, "symbol"),
            (variables.ConstantVariable, "constant"),
            (StringFormatVariable, "text"),
        ]
        for cls, name in kinds:
            if isinstance(value, cls):
                return name
        if isinstance(value, (variables.BaseListVariable, variables.ConstDictVariable)):
            plain: dict[type, str] = {list: "list", tuple: "tuple", torch.Size: "tuple", dict: "dict"}
            return plain.get(value.python_type(), "object")
        return "object"

    def is_text(self, value: Value) -> bool:
        """A string that is formatted from values of the graph."""
        return type(value) is StringFormatVariable

    def is_tensor(self, value: Value) -> bool:
        return is_tensor(value)

    def _is_untouched(self, value: Value) -> bool:
        return issubclass(type(value), LazyVariableTracker) and not value.is_realized()

    def items(self, value: Value) -> Any:
        """A list of values for a sequence, and a dict of them for a dict."""
        value = value.realize()
        if not isinstance(value, variables.ConstDictVariable):
            return list(value.unpack_var_sequence(self._tx))
        if value.source is not None and hasattr(value, "install_dict_keys_match_guard"):
            value.install_dict_keys_match_guard()
        return dict(value.keys_as_python_constant())

    def tensors_in(self, value: Value) -> list[Value]:
        kind = self.kind(value)
        if kind in ("list", "tuple"):
            return [tensor for item in self.items(value) for tensor in self.tensors_in(item)]
        return [value] if kind == "tensor" else []

    def type_of(self, value: Value) -> type:
        """``object`` where Dynamo does not know."""
        if self._is_untouched(value):
            return type(value._cache.value)
        try:
            return str if self.is_text(value) else value.python_type()
        except NotImplementedError:
            return object

    def wrapper_of(self, callee: Value) -> Any:
        """The callable itself, also where Dynamo traces the function that it wraps."""
        return self.peek(callee) if self._is_untouched(callee) else vars(unwrapped(callee)).get("wrapper_obj")

    def is_from_outside(self, value: Value) -> bool:
        """It existed before the call."""
        return self._origin(value) is not None

    def is_function_context(self, value: Value) -> bool:
        """The ``ctx`` of an autograd.Function."""
        return type(value).__name__ == "AutogradFunctionContextVariable"

    def objects_read(self, kinds: Collection[type], but_for_tables: bool = False) -> list[tuple[Any, Recipe]]:
        """The objects of these types from before the call that the trace has looked into, and how to find each.

        ``but_for_tables`` leaves out the dicts in which modules and objects keep their own attributes.
        """
        effects = self._output.side_effects
        tracked = (
            (found, effects.id_to_variable.get(id(found))) for found in effects.keepalive if type(found) in kinds
        )
        origins = ((found, self._origin(value)) for found, value in tracked if value is not None)
        own = (f"L[{PREPARED!r}]", f"L[{POSTPONED!r}]")
        named = ((found, origin) for found, origin in origins if origin and source_name(origin) not in own)
        tables = _TABLES if but_for_tables else ()
        return [(found, self.reader(origin)) for found, origin in named if not source_name(origin).endswith(tables)]

    def _inputs(self) -> list[torch.fx.Node]:
        return self._output.root_tracer.graph.find_nodes(op="placeholder")

    def stored_on(self, value: Value) -> dict[str, Value]:
        """The attributes that the trace has given an object."""
        effects = self._output.side_effects.store_attr_mutations
        value = unwrapped(value)
        return dict(effects.get(value) or effects.get(getattr(value, "mutable_local", None)) or {})

    def objects_written(self) -> int:
        """How many objects and cells the trace has stored something on."""
        return len(self._output.side_effects.store_attr_mutations)

    def is_first_written_after(self, value: Value, objects_written: int) -> bool:
        later = itertools.islice(self._output.side_effects.store_attr_mutations, objects_written, None)
        return any(key is value or key is getattr(value, "mutable_local", None) for key in later)

    def contents_of(self, value: Value) -> list[Value]:
        """The values that the trace has put into a container or an object."""
        items = vars(unwrapped(value)).get("items")
        held = list(items.values()) if isinstance(items, dict) else list(items) if isinstance(items, list) else []
        return [*held, *self.stored_on(value).values()]

    def lasting_values(self) -> dict[int, Value]:
        """At the end of the trace: the values that the call returns, or stores in an outside object, by id."""
        effects = self._output.side_effects
        written = [
            value for value in effects.id_to_variable.values() if not is_new(value) and effects.is_modified(value)
        ]
        waiting = [*self._tx.stack, *(part for value in written for part in self.contents_of(value))]
        seen: dict[int, Value] = {}
        while waiting:
            if (value := unwrapped(waiting.pop())) is not None and id(value) not in seen:
                seen[id(value)] = value
                waiting += self.contents_of(value)
                if (closure := vars(value).get("closure")) is not None:
                    waiting.append(closure)
        return seen

    def example(self, value: Value) -> Any:
        """The fake tensor or symbolic number."""
        return value.as_proxy().node.meta["example_value"]

    def node(self, value: Value) -> torch.fx.Node:
        return value.as_proxy().node

    def peek(self, value: Value) -> Any:
        """The Python object behind a value, or None. No guard is added."""
        if self._is_untouched(value):
            return value._cache.value
        fields = vars(unwrapped(value))
        if type(unwrapped(value)).__name__ == "LoggingLoggerVariable" and "value" not in fields and value.source:
            return self.reader(value.source)(self._scope)
        # Some builtins have a class of their own, which holds the function.
        return fields.get("value", fields.get("fn", vars(type(unwrapped(value))).get("_fn")))

    def name_of(self, callee: Value) -> str | None:
        """The name of a function or a method."""
        fields = vars(unwrapped(callee))
        name = getattr(self.peek(callee), "__name__", None) or fields.get("name", fields.get("method_name"))
        return name if isinstance(name, str) else None

    def is_method(self, callee: Value) -> bool:
        return self.receiver(callee) is not None

    def receiver(self, callee: Value) -> Value | None:
        return vars(unwrapped(callee)).get("obj")

    def is_torch_operator(self, callee: Value) -> bool:
        """One of torch's functions, or a tensor's method."""
        if self.is_method(callee):
            return self.kind(self.receiver(callee)) == "tensor"
        return isinstance(callee, variables.TorchInGraphFunctionVariable)

    def reader(self, origin: Any) -> Recipe:
        return reader(origin, self._output.global_scope)

    def _origin(self, value: Value) -> Any:
        if self._is_untouched(value):
            return value._cache.source
        return None if is_new(value) else value.source

    def _constant(self, value: Value) -> Any:
        try:
            return value.as_python_constant()
        except NotImplementedError:
            raise Declined("it is given an object that exists only inside the call") from None

    def is_symbol(self, value: Value) -> bool:
        if self._is_untouched(value) and type(value._cache.value) is not int:
            return False
        return isinstance(value, SymNodeVariable) and isinstance(self.example(value), torch.SymInt)

    def comes_from_data(self, value: Value) -> bool:
        """A number that was read from a tensor."""
        return self.kind(value) == "symbol" and bool(free_unbacked_symbols(self.example(value)))

    def specialized(self, value: Value) -> Any:
        """A constant, or the value of a symbolic number, which later calls must then share."""
        return value.evaluate_expr(self._output) if isinstance(value, SymNodeVariable) else self._constant(value)
