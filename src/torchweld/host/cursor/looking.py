"""What a traced value is."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchweld.host.cursor.declining import Declined
from torchweld.host.cursor.standing import Standing
from torchweld.host.values import (
    Recipe,
    Value,
    is_new,
    is_simple,
    is_tensor,
    reader,
    source_name,
    unwrapped,
)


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

    def is_sequence_of_the_call(self, value: Value) -> bool:
        """A list or a tuple that the traced code built."""
        return type(value) in (variables.ListVariable, variables.TupleVariable) and value.source is None

    def is_outside_iterator(self, value: Value) -> bool:
        origin = self._origin(value)
        try:
            return origin is not None and isinstance(self.reader(origin)(self._scope), Iterator)
        except Exception:
            return False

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
        return [value] * (kind == "tensor")

    def map_text(self, value: Value, change: Callable[[Value], Value]) -> Value:
        """A formatted string whose operands have been changed."""
        keywords = {name: change(part) for name, part in value.sym_kwargs.items()}
        return StringFormatVariable.create(value.format_string, [change(part) for part in value.sym_args], keywords)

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
        return fields.get("value", fields.get("fn"))

    def name_of(self, callee: Value) -> str | None:
        """The name of a function or a method."""
        name = getattr(self.peek(callee), "__name__", None) or vars(unwrapped(callee)).get("name")
        return name if isinstance(name, str) else None

    def is_method(self, callee: Value) -> bool:
        return self.receiver(callee) is not None

    def receiver(self, callee: Value) -> Value | None:
        return vars(unwrapped(callee)).get("obj")

    def is_dict_items(self, value: Value) -> bool:
        return type(value).__name__ in ("DictItemsVariable", "DictItems")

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

    def sources_of(self, number: Value) -> set[str]:
        """The names of the attributes that a symbolic number is computed from."""
        origins, symbols = self._output.shape_env.var_to_sources, self.example(number).node.expr.free_symbols
        return {source_name(origin).rpartition(".")[2] for symbol in symbols for origin in origins.get(symbol, ())}

    def comes_from_data(self, value: Value) -> bool:
        """A number that was read from a tensor."""
        return self.kind(value) == "symbol" and bool(free_unbacked_symbols(self.example(value)))

    def specialized(self, value: Value) -> Any:
        """A constant, or the value of a symbolic number, which later calls must then share."""
        return value.evaluate_expr(self._output) if isinstance(value, SymNodeVariable) else self._constant(value)

    def is_uninitialized(self, tensor: Value) -> bool:
        target = self.node(tensor).target
        return "empty" in str(getattr(target, "__name__", target))
