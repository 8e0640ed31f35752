"""What a repair may see and do at the instruction that Dynamo is tracing."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any

import sympy
import torch
from torch._dynamo import guards, source, variables
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchweld.host.oracle import Oracle
from torchweld.host.places import Frame
from torchweld.host.reads import Read, read_of
from torchweld.host.tensors import version
from torchweld.host.values import (
    Recipe,
    Scope,
    Value,
    assert_in_graph,
    entry_argument,
    is_fleeting,
    is_new,
    is_simple,
    is_tensor,
    is_written,
    reader,
    source_name,
    symbolic_integer,
    unwrapped,
)
from torchweld.source.definition import Span

_REDRAWS = 48
HOISTED, DEFERRED = "hoisted", "deferred"


class Declined(Exception):
    """A repair cannot be sure of itself here."""


class Hopeless(Declined):
    """The reason holds for every larger piece too, as an effect does."""


class _Callback(VariableTracker):
    def __init__(self, handle: Callable[..., Value], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.handle = handle

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Value:
        return self.handle(tx, list(args), dict(kwargs))

    def python_type(self) -> type:
        return type(print)


class Cursor:
    def __init__(self, tx: Any, oracle: Oracle, scope: Scope, originals: dict[int, CodeType]) -> None:
        self._tx, self._output, self.oracle, self._scope, self._originals = tx, tx.output, oracle, scope, originals

    # Where the trace stands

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

    # Looking at values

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

    def is_unread(self, found: Any) -> bool:
        """Whether the trace has yet to look into a list or another mutable object."""
        return id(found) not in self._output.side_effects.id_to_variable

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

    def real(self, value: Value) -> Any:
        """The value that a tensor or symbolic number has in this call."""
        try:
            return self.oracle.value(self._output, self.node(value))
        except Exception as error:
            raise Declined(f"the graph up to here does not run: {error}") from error

    def is_left_to_chance(self, node: torch.fx.Node, judge: Callable[[Any], Any]) -> bool:
        """Whether other random draws alone would change what ``judge`` makes of a node's value."""
        try:
            return len(set(map(judge, self.oracle.redraw(self._output, node, _REDRAWS)))) > 1
        except Exception:
            return False

    def evaluate(self, expression: Any) -> Any:
        try:
            return self.oracle.evaluate(self._output, expression)
        except Exception as error:
            raise Declined(f"the graph up to here does not run: {error}") from error

    def reads_in(self, expression: Any) -> list[Read]:
        """Where each data-dependent number in an expression was read."""
        origins = self.oracle.origins
        return [read_of(s, origins[s], self.evaluate(s)) for s in expression.free_symbols if s in origins]

    def symbol_count(self) -> int:
        return len(self._output.shape_env.var_to_range)

    def data_dependent_integers(self) -> list[tuple[Any, torch.fx.Node]]:
        """Each symbol that the graph reads from data and does not know the value of, with the node that reads it."""
        shapes, nodes = self._output.shape_env, self._output.root_tracer.graph.nodes
        bound = ((symbol, node) for node in nodes for symbol in node.meta.get("unbacked_bindings") or ())
        return [(symbol, node) for symbol, node in bound if symbol.is_integer and shapes.replace(symbol) == symbol]

    def fixed_integers(self) -> list[tuple[Any, torch.fx.Node, int | torch.fx.Node | None]]:
        """Each symbol that the graph reads from data and has come to treat as another number, with that number."""
        shapes, nodes = self._output.shape_env, self._output.root_tracer.graph.nodes
        bound = [(symbol, node) for node in nodes for symbol in node.meta.get("unbacked_bindings") or ()]
        bound += [(symbol, node) for symbol, node in self.oracle.origins.items() if not self.is_outermost(node)]

        def number_for(symbol: Any) -> int | torch.fx.Node | None:
            if (value := shapes.replace(symbol)).is_Integer:
                return int(value)
            numbers = ((n, n.meta.get("example_value")) for n in nodes)
            equal = ((n, e) for n, e in numbers if isinstance(e, torch.SymInt) and e.node.expr == value)
            return next((n for n, e in equal if symbol not in e.node._expr.free_symbols), None)

        return [(s, node, number_for(s)) for s, node in bound if s.is_integer and shapes.replace(s) != s]

    def is_outermost(self, node: torch.fx.Node) -> bool:
        return node.graph is self._output.root_tracer.graph

    def guard_missing_gradient(self, tensor: Value) -> None:
        """Older releases take an input's ``.grad`` for None on every call, if it was None in the trace."""
        if is_tensor(tensor) and (origin := self._origin(tensor)) is not None:
            with suppress(Exception):
                if self.reader(origin)(self._scope).grad is None:
                    self.attribute_of(origin, "grad", None)

    def class_constant(self, owner: Value, name: str) -> Value | None:
        """A number or a string on a class, with the guard that older releases leave out."""
        if type(unwrapped(owner)) is not variables.UserDefinedClassVariable or name.startswith("__"):
            return None
        cls, origin = self.peek(owner), self._origin(owner)
        found = inspect.getattr_static(cls, name, self)
        if origin is None or type(found) not in (int, float, bool, str, type(None)) or self.changes([id(cls)]):
            return None
        return self.attribute_of(origin, name, found)

    def assume(self, symbol: Any, value: Any, at_least: int | None) -> None:
        assert_in_graph(self._output.shape_env, sympy.Ge(symbol, at_least) if at_least else sympy.Eq(symbol, value))

    def peek(self, value: Value) -> Any:
        """The Python object behind a value, or None. No guard is added."""
        if self._is_untouched(value):
            return value._cache.value
        fields = vars(unwrapped(value))
        if type(unwrapped(value)).__name__ == "LoggingLoggerVariable" and "value" not in fields and value.source:
            return self.reader(value.source)(self._scope)
        return fields.get("value", fields.get("fn"))

    def pinned(self, value: Value) -> Any:
        """The Python object behind a value, with a guard that later calls bring the same one."""
        origin = self._origin(value)
        if origin is None:
            return self._constant(value)
        found = reader(origin, self._output.global_scope)(self._scope)
        if hasattr(found, "__self__") and hasattr(found, "__func__"):
            origin = source.AttrSource(origin, "__self__")
        guards.install_guard(origin.make_guard(guards.GuardBuilder.ID_MATCH))
        return found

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

    def symbol_of(self, node: torch.fx.Node) -> Value:
        example = node.meta["example_value"]
        proxy = torch.fx.Proxy(node, next(t for t in self._output.tracers if t.graph is node.graph))
        return SymNodeVariable(proxy, example)

    def holds(self, relation: Callable[..., Any], *operands: Any) -> bool:
        """Whether a relation between numbers holds now. Later calls must agree."""
        return bool(self.specialized(self.call(relation, *operands)))

    def reader(self, origin: Any) -> Recipe:
        return reader(origin, self._output.global_scope)

    def attribute_of(self, origin: Any, name: str, value: Any) -> Value:
        return VariableBuilder(self._tx, source.AttrSource(origin, name))(value)

    def own_attribute(self, tensor: Value, name: str) -> Value | None:
        """An attribute that was put on an input tensor. Dynamo loses it once an operator has passed the tensor on."""
        if type(tensor) is not variables.TensorVariable or tensor.source is not None:
            return None
        for node in self._inputs():
            argument = node.meta.get("grapharg")
            if argument and node.meta.get("example_value") is self.example(tensor) and name in vars(argument.example):
                return self.attribute_of(argument.source, name, vars(argument.example)[name])
        return None

    def guard_type(self, origin: Any) -> None:
        guards.install_guard(origin.make_guard(guards.GuardBuilder.TYPE_MATCH))

    def guard_hasattr(self, origin: Any, name: str) -> None:
        check = guards.GuardBuilder.HASATTR
        if "attr" in check.__code__.co_varnames[: check.__code__.co_argcount]:
            guards.install_guard(origin.make_guard(functools.partial(check, attr=name)))
        else:
            guards.install_guard(source.AttrSource(origin, name).make_guard(check))

    def _origin(self, value: Value) -> Any:
        if self._is_untouched(value):
            return value._cache.source
        return None if is_new(value) else value.source

    def _constant(self, value: Value) -> Any:
        try:
            return value.as_python_constant()
        except NotImplementedError:
            raise Declined("it is given an object that exists only inside the call") from None

    def recipe(self, value: Value) -> Recipe:
        """How to get a value before the graph runs. Declines for what the graph computes."""
        value = unwrapped(value)
        if not self._is_untouched(value) and isinstance(value, SymNodeVariable):
            return self._symbol_recipe(value.sym_num)
        if (origin := self._origin(value)) is not None and not isinstance(origin, source.RandomValueSource):
            if is_tensor(value) and not self._is_untouched(value) and is_written(self.example(value)):
                raise Declined("it reads a tensor that the graph has changed")
            return reader(origin, self._output.global_scope)
        kind = self.kind(value)
        if kind in ("tensor", "array"):
            raise Declined("it reads a tensor that the graph computes")
        if kind == "dict":
            named = {name: self.recipe(part) for name, part in self.items(value).items()}
            return lambda scope: {name: part(scope) for name, part in named.items()}
        if kind in ("list", "tuple"):
            parts, container = [self.recipe(part) for part in self.items(value)], value.python_type()
            return lambda scope: container([part(scope) for part in parts])
        if type(value) is variables.NestedUserFunctionVariable:
            return self._function_recipe(value)
        constant = self._constant(value)
        return lambda scope: constant

    def _function_recipe(self, function: Value) -> Recipe:
        """A cell that only the graph can fill stays empty. The function can be inspected, and fails if it reads it."""
        code, cells = function.get_code(), list[Recipe | None]()
        defaults, named = (self.recipe(part or self.wrap(None)) for part in (function.defaults, function.kwdefaults))
        for cell in function.closure.items if function.closure else ():
            try:
                contents = self._contents(cell)
                cells.append(None if contents is None or contents is function else self.recipe(contents))
            except Declined:
                cells.append(None)

        def make(scope: Scope) -> FunctionType:
            closure = tuple([CellType(cell(scope)) if cell else CellType() for cell in cells])
            made = FunctionType(code, namespace, code.co_name, defaults(scope), closure)
            made.__kwdefaults__ = named(scope)
            return made

        namespace = function.f_globals
        return make

    def _symbol_recipe(self, number: Any) -> Recipe:
        if not hasattr(number, "node"):
            return lambda scope: number
        from torch.utils._sympy.interp import sympy_interp
        from torch.utils._sympy.reference import PythonReferenceAnalysis

        expression, origins = number.node.expr, self._output.shape_env.var_to_sources
        if free_unbacked_symbols(expression) or not expression.free_symbols <= origins.keys():
            raise Declined("it reads a number that the graph computes")
        readers = {s: reader(origins[s][0], self._output.global_scope) for s in expression.free_symbols}
        if isinstance(expression, sympy.Symbol):
            return readers[expression]
        cast = number.node.pytype
        return lambda scope: cast(
            sympy_interp(PythonReferenceAnalysis, {s: read(scope) for s, read in readers.items()}, expression)
        )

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

    def writes_to(self, tensor: torch.Tensor) -> bool:
        """Whether the graph so far changes a real tensor."""
        inputs = (node.meta for node in self._inputs())
        return any(
            "grapharg" in m and m["grapharg"].example is tensor and is_written(m["example_value"]) for m in inputs
        )

    def writes_so_far(self, tensor: Value) -> int:
        return version(self.example(tensor)) or 0

    def is_input_memory(self, tensor: Value) -> bool:
        """Whether a tensor is one of the graph's inputs, or a view of one."""
        fake = self.example(tensor)
        base = fake if fake._base is None else fake._base
        return any(node.meta.get("example_value") is base for node in self._inputs())

    def buffer_at(self, node: torch.fx.Node) -> Value | None:
        """The module's buffer that an input of the graph stands for."""
        origin = getattr(node.meta.get("grapharg"), "source", None)
        is_buffer = origin is not None and "._buffers[" in source_name(origin)
        return self._output.input_source_to_var.get(origin) if is_buffer else None

    def inputs_with_gradients(self) -> int:
        """How often the graph so far uses an input that requires a gradient."""
        return sum(len(n.users) for n in self._inputs() if getattr(n.meta.get("example_value"), "requires_grad", False))

    def newest_subgraphs(self) -> list[torch.fx.GraphModule]:
        """The bodies of the higher-order operator that was traced last."""
        nodes = reversed(self._output.current_tracer.graph.nodes)
        newest = next(node for node in nodes if isinstance(node.target, torch._ops.HigherOrderOperator))
        return [self._output.get_submodule(part.target) for part in newest.all_input_nodes if part.op == "get_attr"]

    def _inputs(self) -> list[torch.fx.Node]:
        return self._output.root_tracer.graph.find_nodes(op="placeholder")

    def python_draws(self) -> int:
        """How many calls of ``random`` Dynamo will itself repeat before the graph."""
        return len(self._output.random_calls)

    def draws_from(self, streams: Iterable[str]) -> bool:
        """Whether the trace so far draws from any of these random streams."""
        if "random" in streams and self._output.random_calls:
            return True
        return "torch" in streams and self.oracle.has_drawn(self._output)

    def changed_objects(self) -> list[tuple[Any, Recipe]]:
        """The objects from before the call that the trace has written to so far, and how to find them again."""
        effects = self._output.side_effects
        by_id = {id(found): found for found in effects.keepalive}
        changed = []
        for key, value in effects.id_to_variable.items():
            origin = getattr(value, "source", None) or getattr(getattr(value, "mutable_local", None), "source", None)
            marker = type(getattr(value, "mutation_type", None) or getattr(value, "mutable_local", None)).__name__
            if origin is None or marker.endswith("New") or not effects.is_modified(value):
                continue
            if source_name(origin) != f"L[{DEFERRED!r}]":
                changed.append((by_id.get(key), reader(origin, self._output.global_scope)))
        return changed

    def changes(self, objects: Iterable[int]) -> bool:
        """Whether the trace has written to any of the objects with these ids."""
        return not {id(found) for found, _ in self.changed_objects()}.isdisjoint(objects)

    def rebinds(self, names: set[str]) -> bool:
        """Whether the trace has assigned to a global or an attribute with one of these names."""
        return any(not names.isdisjoint(written) for written in self._output.side_effects.store_attr_mutations.values())

    # Making values

    def wrap(self, value: Any) -> Value:
        """A constant, or a plain container of values and constants."""
        if isinstance(value, VariableTracker):
            return value
        if type(value) in (list, tuple, dict):
            parts = [self.wrap(item) for item in (value.items() if type(value) is dict else value)]
            sequence = variables.TupleVariable(parts)
            return sequence if type(value) is tuple else self.call(type(value), sequence)
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            return variables.TorchInGraphFunctionVariable(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(variables.UserDefinedClassVariable(type(value)), *value)
        return SourcelessBuilder.create(self._tx, value)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Value:
        """Trace a call as if the program had made it."""
        keywords = {name: self.wrap(value) for name, value in kwargs.items()}
        return self.wrap(function).call_function(self._tx, [self.wrap(value) for value in args], keywords)

    def method(self, receiver: Value, name: str, *args: Any) -> Value:
        return receiver.call_method(self._tx, name, [self.wrap(value) for value in args], {})

    def as_tensor(self, value: Value) -> Value:
        return self.call(torch.as_tensor, value) if self.kind(value) == "array" else value

    def callback(self, handle: Callable[["Cursor", list[Value], dict[str, Value]], Value]) -> Value:
        """A callable value that hands its calls to a repair."""
        return _Callback(lambda tx, *given: handle(Cursor(tx, self.oracle, self._scope, self._originals), *given))

    def hoisted_input(self, result: Any, varying: bool = False) -> Value:
        """Bring in a value that is computed before each call. ``varying`` makes a number symbolic at once."""
        results = self._scope[HOISTED]
        results.append(result)
        builder = VariableBuilder(self._output.root_tx, source.GetItemSource(entry_argument(HOISTED), len(results) - 1))
        if varying and type(result) is float:
            with torch._dynamo.config.patch(assume_static_by_default=False):
                return builder(result).realize()
        return symbolic_integer(builder, result) if varying and type(result) is int else builder(result)

    def emit_later(self, *parts: Any) -> None:
        """Append a tuple to the entry's list of deferred effects."""
        effects = VariableBuilder(self._output.root_tx, entry_argument(DEFERRED))(self._scope[DEFERRED])
        self.method(effects, "append", parts)

    @property
    def scope(self) -> Scope:
        return self._scope
