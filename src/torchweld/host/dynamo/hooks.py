"""The points at which repairs step into Dynamo.

The patches stand only while one of our traces runs, and act only on its thread.
"""

import inspect
import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo import exc, symbolic_convert, trace_rules, variables
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import builder as inputs
from torch._dynamo.variables import nn_module, user_defined
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.gaps import gaps_filled
from torchweld.host.dynamo.places import FRAMES, Frame, is_optimizer_machinery
from torchweld.host.dynamo.real_values import RealValues
from torchweld.host.dynamo.scalars import Number, operation_on_numbers
from torchweld.host.dynamo.values import Scope, Value, is_symbolic_float, is_tensor, source_name, symbolic_integer
from torchweld.host.eager.tensors import RELEASE
from torchweld.host.patching import patched

ENTRY_FILE = "<torchweld entry>"


class Listener:
    """What a repair can answer during a trace. None always means: leave it to Dynamo."""

    def code_to_trace(self, code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
        """The code to trace in place of a function's own."""
        return None

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        return None

    def truth(self, cursor: Cursor, tensor: Value) -> bool | None:
        """Which way a branch on a tensor goes."""
        return None

    def guard(self, cursor: Cursor, expression: Any) -> Any | None:
        """The value of an expression over data-dependent numbers. Whoever answers must have it tested."""
        return None

    def arithmetic(self, cursor: Cursor, name: str, operands: list[Number]) -> Any | None:
        """A proxy for the scalar tensor that holds the result of an operation on symbolic numbers."""
        return None

    def extremum(self, cursor: Cursor, function: Any, first: Value, second: Value) -> Value | None:
        """The result of ``max`` or ``min``."""
        return None

    def relies_on(self, cursor: Cursor, expression: Any) -> None:
        """The trace is about to fix the value of an expression over sizes and numbers."""

    def context(self, cursor: Cursor, manager: Value) -> Value | None:
        """What to enter in place of a context manager."""
        return None

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> Value | None:
        return None

    def product(self, cursor: Cursor, left: Value, right: Value) -> Value | None:
        """The result of ``left @ right``."""
        return None

    def assigns(self, cursor: Cursor, receiver: Value, name: str, value: Value) -> bool | None:
        """True where an assignment to an attribute needs no more doing."""
        return None

    def applies(self, cursor: Cursor, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """The result of an ``autograd.Function``, under whatever name its ``apply`` is called."""
        return None

    def compared(self, cursor: Cursor, operand: Value) -> Value | None:
        """What to compare in place of an operand."""
        return None

    def compares(self, cursor: Cursor, left: Value, right: Value, by_identity: bool) -> None:
        """``left is right``, or a comparison by value."""

    def looks_for(self, cursor: Cursor, key: Value, container: Value) -> None:
        """``key in container``."""

    def takes(self, cursor: Cursor, origin: Any, found: Any) -> None:
        """The trace first looks at an object from before the call."""

    def integer(self, cursor: Cursor, name: str, value: int) -> bool | None:
        """True to trace the integer input with this path symbolically."""
        return None

    def varying_sizes(self, name: str, dims: int, symbolic: tuple[int, ...]) -> Collection[int] | None:
        """More dimensions to trace symbolically, of the tensor input with this path, than Dynamo has chosen."""
        return None

    def ignores_bases(self) -> bool | None:
        """True to make no symbols, and so no guards, for the sizes of the tensor that an input is a view of."""
        return None

    def subclass(self, cursor: Cursor, origin: Any, tensor: torch.Tensor) -> Value | None:
        """What to trace in place of an input that is a tensor subclass."""
        return None

    def sparse(self, cursor: Cursor, origin: Any, tensor: torch.Tensor) -> Value | None:
        """What to trace in place of an input that is a sparse tensor."""
        return None

    def mutates(self) -> None:
        """A Python object is about to change, other than a display or a variable that is being made."""

    def writes_from_subgraph(self, cursor: Cursor) -> None:
        """Python state from outside a higher-order operator is about to change."""

    def unpacks(self, cursor: Cursor, mapping: Value) -> None:
        """``**mapping``."""

    def line(self, cursor: Cursor) -> None:
        """A new line starts."""

    def outer_variable(self, cursor: Cursor, name: str) -> None:
        """A backward or a tensor's hook loads a global, or a variable of a closure."""

    def returns(self, cursor: Cursor, tensor: Value) -> None:
        """A function is about to return a tensor."""

    def runs_graph(self, cursor: Cursor) -> None:
        """The graph so far is about to run on the call's own tensors, for a value that a repair needs."""

    def finish(self, cursor: Cursor) -> None:
        """The program has been traced to its end."""


class Hooks:
    def __init__(self, listeners: Callable[[], list[Listener]], real_values: RealValues, scope: Scope) -> None:
        """``listeners`` is called each time that Dynamo starts on the call, which it may do more than once."""
        self._listeners = listeners
        self._real_values = real_values
        real_values.before_running = lambda: self._ask("runs_graph", self.cursor(self._current or self.root))
        self._scope = scope
        self._originals: dict[int, CodeType] = {}
        self._rewritten: dict[int, tuple[CodeType, CodeType]] = {}
        self._current: Any = None
        self.failed_at: tuple[Frame, ...] | None = None
        self.raised_at: tuple[Frame, ...] = ()
        self.root: Any = None
        self._answering: dict[str, list[Any]] = {}

    def _start(self, root: Any) -> None:
        self._real_values.close()
        self._rewritten.clear()
        self.root = root
        listeners = self._listeners()
        self._answering = {
            name: [getattr(listener, name) for listener in listeners if getattr(type(listener), name) is not default]
            for name, default in vars(Listener).items()
            if inspect.isfunction(default)
        }

    def cursor(self, tx: Any) -> Cursor:
        return Cursor(tx, self._real_values, self._scope, self._originals)

    def _ask(self, question: str, *about: Any) -> Any:
        for answer in self._answering[question]:
            if (result := answer(*about)) is not None:
                return result
        return None

    def _points(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        translator = symbolic_convert.InstructionTranslatorBase
        points: list[tuple[Any, str, Callable[..., Any]]] = [
            (translator, "step", self._step),
            (translator, "exception_handler", self._program_raises),
            (translator, "call_function", self._call),
            (translator, "_load_attr", self._attribute),
            (symbolic_convert.InliningInstructionTranslator, "__init__", self._inline),
            (ShapeEnv, "evaluate_expr", self._guard),
            (symbolic_shapes, "compute_unbacked_bindings", self._bindings),
            (VariableBuilder, "_wrap", self._input),
            (VariableBuilder, "wrap_module", _sharded_module),
            (nn_module, "initialize_lazy_module", _lazy_module),
            # A tensor at a guarded address would be built into the graph, where no trial could take a write back.
            (inputs, "get_static_address_type", lambda ask, tensor: ask(tensor) and "unguarded"),
            (trace_rules, "check_file", _skips_file),
            (inputs, "_automatic_dynamic", self._sizes),
            (SubgraphTracer, "create_node", self._new_node),
            (SubgraphTracer, "create_proxy", self._arithmetic),
            (variables.BuiltinVariable, "_call_min_max_binary", self._extremum),
            (variables.AutogradFunctionVariable, "call_apply", self._apply),
            (SideEffects, "check_allowed_side_effect", self._side_effect),
            # A SimpleNamespace sets and gets attributes as any object does, through slots of its own.
            (SideEffects, "cls_supports_mutation_side_effects", lambda ask, cls: cls is SimpleNamespace or ask(cls)),
            (user_defined, "is_standard_setattr", lambda ask, slot: slot is SimpleNamespace.__setattr__ or ask(slot)),
        ]
        if RELEASE < (2, 7):
            points.append((torch._C._dynamo.guards.GuardManager, "dict_getitem_manager", _mutable_item))
        return points

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(gaps_filled())
            for point in self._points():
                stack.enter_context(patched(*point))
            yield

    def _is_ours(self, tx: Any) -> bool:
        return self.root is not None and tx.output is self.root.output

    def _step(self, step: Any, tx: Any) -> Any:
        if tx is not self.root and getattr(tx, "parent", None) is None and tx.f_code.co_filename == ENTRY_FILE:
            self._start(tx)
        if not self._is_ours(tx) or tx.instruction_pointer is None:
            return step(tx)
        outer = self._current
        self._current = tx
        self.failed_at = None
        try:
            return self._intervene(tx, tx.instructions[tx.instruction_pointer]) or step(tx)
        except Exception:
            if self.failed_at is None:
                self.failed_at = self.cursor(tx).frames()
            raise
        finally:
            self._current = outer

    def _intervene(self, tx: Any, instruction: Any) -> bool:
        """True where the instruction has been carried out here."""
        name = instruction.opname
        stack = tx.stack
        tx.current_instruction = instruction
        if instruction.starts_line and instruction.starts_line != tx.lineno:
            tx.starts_line(instruction.starts_line)
            if self._answering["line"]:
                self._ask("line", self.cursor(tx))
        asks_truth = "_IF_TRUE" in name or "_IF_FALSE" in name or name == "UNARY_NOT"
        if asks_truth and (is_tensor(stack[-1]) or is_symbolic_float(stack[-1])):
            outcome = self._truth(self.cursor(tx), stack[-1].realize())
            if outcome is not None and name.endswith("OR_POP") and outcome == ("_IF_TRUE" in name):
                tx.jump(instruction)
                return True
            if outcome is not None:
                stack[-1] = variables.ConstantVariable.create(outcome)
        elif name == "IS_OP":
            self._ask("compares", self.cursor(tx), stack[-2], stack[-1], True)
        elif name == "CONTAINS_OP":
            self._ask("looks_for", self.cursor(tx), stack[-2], stack[-1])
        elif name == "COMPARE_OP":
            self._ask("compares", self.cursor(tx), stack[-2], stack[-1], False)
            for side in (-2, -1):
                if (operand := self._ask("compared", self.cursor(tx), stack[side])) is not None:
                    stack[side] = operand
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF") and (cursor := self.cursor(tx)).in_backward:
            self._ask("outer_variable", cursor, instruction.argval)
        elif name in ("DICT_MERGE", "DICT_UPDATE"):
            self._ask("unpacks", self.cursor(tx), stack[-1])
        elif name in ("BEFORE_WITH", "SETUP_WITH"):
            if (manager := self._ask("context", self.cursor(tx), stack[-1])) is not None:
                stack[-1] = manager
        elif name == "LOAD_SPECIAL" and instruction.arg == _EXIT:
            if (manager := self._ask("context", self.cursor(tx), stack[-1])) is not None:
                stack[-2:] = [manager, manager]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argval == _SUBSCRIPT):
            if (item := self._ask("subscript", self.cursor(tx), stack[-2], stack[-1])) is not None:
                stack[-2:] = [item]
                tx.instruction_pointer += 1
                return True
        elif name == "BINARY_MATRIX_MULTIPLY" or (name == "BINARY_OP" and instruction.arg == _MATRIX_PRODUCT):
            if (product := self._ask("product", self.cursor(tx), stack[-2], stack[-1])) is not None:
                stack[-2:] = [product]
                tx.instruction_pointer += 1
                return True
        elif name == "STORE_ATTR" and self._ask("assigns", self.cursor(tx), stack[-1], instruction.argval, stack[-2]):
            del stack[-2:]
            tx.instruction_pointer += 1
            return True
        elif name == "RETURN_VALUE" and tx is self.root:
            self._ask("finish", self.cursor(tx))
            self._current = None
        elif name == "RETURN_VALUE" and self._answering["returns"] and is_tensor(stack[-1]):
            self._ask("returns", self.cursor(tx), stack[-1].realize())
        return False

    def _truth(self, cursor: Cursor, value: Value) -> bool | None:
        # Dynamo would guard on the float's symbol directly, and no listener's ``arithmetic`` would be asked.
        return self._ask("truth", cursor, value) if is_tensor(value) else cursor.holds(operator.ne, value, 0)

    def _program_raises(self, handle: Any, tx: Any, *rest: Any) -> Any:
        """Clean-up code runs between a raise and the end of the trace, and must not take the blame."""
        if self._is_ours(tx) and self.failed_at is None and tx.current_instruction.opname != "RERAISE":
            self.raised_at = self.cursor(tx).frames()
        return handle(tx, *rest)

    def _call(self, call: Any, tx: Any, callee: Value, args: Any, kwargs: Any) -> Any:
        result = self._ask("call", self.cursor(tx), callee, args, kwargs) if self._is_ours(tx) else None
        if result is None and type(callee) is user_defined.UserDefinedObjectVariable and _has_truth(callee.value):
            # Dynamo would call ``bool`` on the callee, which has no attributes yet if the traced code made it.
            result = callee.call_function(tx, args, kwargs)
        return call(tx, callee, args, kwargs) if result is None else tx.push(result)

    def _apply(self, apply: Any, function: Value, tx: Any, args: Any, kwargs: Any) -> Value:
        result = self._ask("applies", self.cursor(tx), function, list(args), kwargs) if self._is_ours(tx) else None
        return apply(function, tx, args, kwargs) if result is None else result

    def _new_node(self, create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        node = create(tracer, *args, **kwargs)
        if self._current is not None and node.op.startswith("call"):
            node.meta[FRAMES] = self.cursor(self._current).frames(with_variables=False)
        return node

    def _arithmetic(
        self, create: Any, tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> Any:
        """Every operation on a symbolic number comes by here, however the program spells it."""
        tx = self._current
        if tx is not None and tracer.output_graph.root_tx is self.root:
            operation = operation_on_numbers(kind, target, args, kwargs)
            if operation and (tensor := self._ask("arithmetic", self.cursor(tx), *operation)) is not None:
                return create(tx.output.current_tracer, "call_method", "item", (tensor,), {})
        return create(tracer, kind, target, args, kwargs, *rest, **options)

    def _extremum(self, choose: Any, builtin: Any, tx: Any, first: Value, second: Value) -> Value:
        is_ours = self._is_ours(tx) and first is not None and second is not None
        result = self._ask("extremum", self.cursor(tx), builtin.fn, first, second) if is_ours else None
        return choose(builtin, tx, first, second) if result is None else result

    def _attribute(self, load: Any, tx: Any, name: Any) -> Any:
        if self._is_ours(tx):
            cursor = self.cursor(tx)
            receiver = tx.stack[-1]
            attribute = getattr(name, "argval", name)
            result = self._ask("attribute", cursor, receiver, attribute)
            if result is None and RELEASE < (2, 13):
                if attribute == "grad":
                    cursor.guard_missing_gradient(receiver)
                result = cursor.class_constant(receiver, attribute)
            if result is not None:
                tx.stack[-1] = result
                return None
        return load(tx, name)

    def _inline(self, initialize: Any, tx: Any, parent: Any, code: CodeType, *rest: Any, **options: Any) -> None:
        if self._is_ours(parent):
            if id(code) not in self._rewritten:
                function = next((value for value in reversed(rest) if hasattr(type(value), "get_globals")), None)
                traced = code if function is None else self._ask("code_to_trace", code, function.get_globals()) or code
                self._rewritten[id(code)] = (code, traced)
                self._originals[id(traced)] = code
            code = self._rewritten[id(code)][1]
        initialize(tx, parent, code, *rest, **options)

    def _guard(self, evaluate: Any, shapes: Any, expression: Any, *rest: Any, **options: Any) -> Any:
        tx = self._current
        if ours := tx is not None and shapes is tx.output.shape_env:
            self._ask("relies_on", self.cursor(tx), expression)
        try:
            return evaluate(shapes, expression, *rest, **options)
        except GuardOnDataDependentSymNode:
            if not ours or (value := self._ask("guard", self.cursor(tx), expression)) is None:
                raise
        return value

    def _bindings(self, compute: Any, shapes: Any, *rest: Any, **options: Any) -> Any:
        """A number that is read and tested inside a subgraph does not come out of it, and need not."""
        try:
            return compute(shapes, *rest, **options)
        except getattr(symbolic_shapes, "PendingUnbackedSymbolNotFound", ()):
            newest = self._current and next(iter(reversed(self._current.output.current_tracer.graph.nodes)), None)
            if not isinstance(getattr(newest, "target", None), torch._ops.HigherOrderOperator):
                raise
        return None

    def _input(self, wrap: Any, builder: Any, value: Any) -> Value:
        if self._current is not None:
            self._ask("takes", self.cursor(self._current), builder.source, value)
        is_ours = type(value) is int and self._current is not None
        if is_ours and self._ask("integer", self.cursor(self._current), source_name(builder.source), value):
            return symbolic_integer(builder, value)
        if self._current is not None and type(value) in _PLAIN and value.layout is not torch.strided:
            dense = self._ask("sparse", self.cursor(self._current), builder.source, value)
            return wrap(builder, value) if dense is None else dense
        if self._current is not None and type(value) not in _PLAIN and issubclass(type(value), torch.Tensor):
            plain = self._ask("subclass", self.cursor(self._current), builder.source, value)
            return wrap(builder, value) if plain is None else plain
        return wrap(builder, value)

    def _sizes(self, choose: Any, tensor: Any, tx: Any, origin: Any, static: bool, *rest: Any, **options: Any) -> Any:
        # A ragged size has no static form.
        is_base = getattr(origin, "member", None) == "_base" and self._is_ours(tx) and not tensor.is_nested
        static = static or bool(is_base and self._ask("ignores_bases"))
        chosen = choose(tensor, tx, origin, static, *rest, **options)
        if static or type(tensor) is not torch.Tensor or not self._is_ours(tx):
            return chosen
        sizes = list(chosen.dynamic_sizes)
        symbolic = tuple(dim for dim, kind in enumerate(sizes) if kind is DimDynamic.DYNAMIC)
        more = {*(self._ask("varying_sizes", source_name(origin), len(sizes), symbolic) or ())}
        more -= {*symbolic, *getattr(tensor, "_dynamo_static_indices", ())}
        if not more:
            return chosen
        kinds = [DimDynamic.DYNAMIC if d in more and k is DimDynamic.STATIC else k for d, k in enumerate(sizes)]
        return replace(chosen, dynamic_sizes=kinds)

    def _side_effect(self, check: Any, effects: Any, item: Value) -> Any:
        tx = self._current
        if tx is not None and not _is_being_built(tx, item):
            self._ask("mutates")
        if tx is not None and self.cursor(tx).in_subgraph and getattr(item, "source", None) is not None:
            self._ask("writes_from_subgraph", self.cursor(tx))
        return check(effects, item)


def _is_being_built(tx: Any, item: Value) -> bool:
    step = tx.current_instruction
    if "Cell" in type(item).__name__:
        return not (step.opname.endswith("_DEREF") and step.argval in tx.f_code.co_freevars)
    if step.opname == "FOR_ITER":
        # A loop's own iterator has no name. Python calls a comprehension's ``.0``.
        while tx is not None and all(held is not item or name == ".0" for name, held in tx.symbolic_locals.items()):
            tx = getattr(tx, "parent", None)
        return tx is None
    return step.opname in _BUILDING


def _skips_file(check: Any, file: Any, *rest: Any, **options: Any) -> Any:
    """Dynamo leaves the wrappers round an optimizer's step to Python, and picks up the step from there."""
    result = check(file, *rest, **options)
    return type(result)(False, "inlined by torchweld") if file and is_optimizer_machinery(file) else result


def _mutable_item(make: Any, *args: Any, **options: Any) -> Any:
    """Before 2.7 no setting keeps torch from skipping a tensor's guards while its dict is unchanged."""
    if isinstance(options.get("example_value"), torch.Tensor):
        options["example_value"] = object()
    return make(*args, **options)


def _has_truth(value: Any) -> bool:
    return any(inspect.isfunction(getattr(type(value), name, None)) for name in ("__bool__", "__len__"))


def _lazy_module(initialize: Any, tx: Any, module: torch.nn.Module, *rest: Any) -> None:
    """Dynamo would set the real module up now: from fake inputs, and with draws that it then rewinds."""
    if hasattr(module, "_initialize_hook"):
        raise Declined(f"{type(module).__name__} makes its weights on its first call", Cause.LAZY_INITIALIZATION)


def _sharded_module(wrap: Any, builder: Any, module: torch.nn.Module) -> Value:
    """Inside an FSDP unit the weights are ordinary tensors, whether or not they are the original parameters."""
    state = vars(module)
    if state.get("_fsdp_use_orig_params") is not False:
        return wrap(builder, module)
    state["_fsdp_use_orig_params"] = True
    try:
        return wrap(builder, module)
    finally:
        state["_fsdp_use_orig_params"] = False


_PLAIN = (torch.Tensor, torch.nn.Parameter)
_BUILDING = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD", "DICT_MERGE", "DICT_UPDATE", "MAKE_FUNCTION")
_EXIT = 1
"""From Python 3.14 on, ``with`` copies its manager and then looks up this special method."""
_MATRIX_PRODUCT = 4
_SUBSCRIPT = 26
"""The operand of BINARY_OP that stands for indexing from Python 3.14 on."""


def is_a_graph_break(error: BaseException) -> bool:
    """Without ``fullgraph``, ``torch.compile`` goes on after these."""
    return isinstance(error, (exc.Unsupported, exc.UserError, exc.ObservedException))


def raised_by_program(error: BaseException) -> bool:
    """Whether the trace ended in an exception of the program's own."""
    return isinstance(error, exc.ObservedException) or "Observed exception" in str(error)[:200]
