"""restructure while tracing: loops and branches as operators, and sizes and indices as numbers."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchweld.causes import Cause
from torchweld.host.dynamo.control_flow import new_flow
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import subgraphs
from torchweld.host.dynamo.graphs import example_value, switches_state
from torchweld.host.dynamo.places import steering_frame
from torchweld.host.dynamo.reads import makers_of
from torchweld.host.dynamo.safe_operators import Hazard, hazard_of
from torchweld.host.dynamo.scalars import is_item
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.tensors import (
    DIFFERENTIATES_LOOPS,
    may_assert,
    may_draw,
    may_draw_at,
    may_write_at,
    may_write_in_place,
)
from torchweld.plan.entry import Entry
from torchweld.repairs.contract import Attempt, Obstacle, Repair, where
from torchweld.repairs.restructure.gradients import may_get_needless_zeros
from torchweld.repairs.restructure.origins import Origins
from torchweld.repairs.restructure.size_arithmetic import from_sizes
from torchweld.repairs.restructure.translations import TRANSLATIONS, dense_forms
from torchweld.repairs.shared import rephrasings
from torchweld.repairs.shared.assuming import may_add_a_test
from torchweld.repairs.shared.formulas import PARTIAL_MATH, TOTAL_MATH
from torchweld.repairs.shared.wrong_paths import UNLESS
from torchweld.source.definition import definition_of
from torchweld.source.pieces import LOOP, PEELED_LOOP, can_cut, flows_round

_AS_A_LOOP = "compiles the loop as one torch.while_loop"
_AS_A_BRANCH = "compiles both ways, under torch.cond"
_TAKE_A_TENSOR_FIRST = {"pad", "reshape", "narrow", "as_strided", "tile", "unflatten", "roll"}
_TAKE_SIZES = {
    *_TAKE_A_TENSOR_FIRST,
    *("view", "expand", "repeat", "unfold", "new_zeros", "new_ones", "new_empty"),
    *("zeros", "ones", "empty", "rand", "randn", "randint", "randperm"),
}
_UNCHECKED = "the paths that the checked calls did not take"
_REPHRASED = Entry.of("restructure", Cause.UNSUPPORTED_OP, rephrased=True)
"""For patch notes alone: saying a call in other words is no finding, and needs no entry in a plan."""


class Restructure(Repair):
    name = "restructure"
    failure = "it cannot be rewritten as tensor code"
    makes_operators = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._copied: list[tuple[Entry, Value, int]] = []
        self._fixed: set[Node] = set()
        self._origins = Origins()
        self._mutations = 0
        self._translations = [translation(attempt) for translation in TRANSLATIONS if attempt.may(self.name)]

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        yield from (translation.entry() for translation in TRANSLATIONS if translation.may_answer(obstacle))
        frame = steering_frame(obstacle.frames)
        definition = frame and definition_of(frame.code, frame.namespace)
        if obstacle.cause is not Cause.DATA_DEPENDENT_BRANCH or not frame or not definition:
            return
        for cut in flows_round(definition, frame.line, frame.span):
            if can_cut(definition, cut):
                site = definition.site(cut.span[0])
                span = definition.relative(cut.span)
                yield Entry.of(cls.name, obstacle.cause, site, form=cut.form, span=span)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        operators = 0

        def begins(inner: Cursor, args: list[Value], _: object) -> Value:
            nonlocal operators
            operators += 1
            self._origins.operator_begins()
            return inner.wrap(None)

        def copying(inner: Cursor, args: list[Value], _: object) -> Value:
            tensors = inner.tensors_in(args[0])
            if any(map(inner.is_input_memory, tensors)):
                raise Declined("on the path that leaves it alone, the result would no longer be the argument itself")
            self._copied += [(entry, tensor, inner.writes_so_far(tensor)) for tensor in tensors]
            self._origins.path_gives([inner.example(tensor) for tensor in tensors])
            return inner.wrap(None)

        def traced(inner: Cursor, args: list[Value], _: object) -> Value:
            paths = subgraphs.newest_subgraphs(inner)
            if any(map(may_write_in_place, paths)):
                raise Declined("one of its paths changes a tensor in place")
            is_inner = inner.specialized(args[2])
            if is_inner and _any_has_gradients(inner, args[:1]):
                raise Declined("a gradient would pass through a branch inside it")
            if (is_inner or not is_loop) and any(map(may_draw, paths)):
                raise Declined("one of its paths draws random numbers, which a compiler may drop or reorder")
            if inner.python_draws() != draws:
                raise Declined("one of its paths draws from Python's stream, which the graph would do on every path")
            results = inner.tensors_in(args[0])
            self._copied += [(entry, tensor, inner.writes_so_far(tensor)) for tensor in results]
            self._origins.operator_gives(entry, [inner.example(tensor) for tensor in results])
            has_tests = speculation.hidden != hidden
            if has_tests and not inner.in_subgraph:
                speculation.wait_for(inner, args[1])
                speculation.hidden = hidden
            return inner.wrap(has_tests or any(may_assert(path) or may_draw(path) for path in paths))

        def unless(inner: Cursor, args: list[Value], _: object) -> Value:
            """Python would not evaluate the second half of an ``and`` whose first is false."""
            marker = inner.newest_node()
            before = self._effects_so_far(inner)
            result = inner.call(args[1])
            if self._effects_so_far(inner) != before:
                raise Declined("a part of its test has an effect, and Python may skip it")
            for node in inner.nodes_since(marker):
                is_unsafe = hazard_of(node, None) is Hazard.UNKNOWN and not is_item(node)
                if node.op.startswith("call") and (is_unsafe or _has_an_effect(node)):
                    raise Declined("a part of its test must not run where Python would skip it")
                node.meta.setdefault(UNLESS, []).append(inner.node(args[0]))
            return result

        def is_symbol(inner: Cursor, args: list[Value], _: object) -> Value:
            return inner.wrap(inner.kind(args[0]) == "symbol")

        parameters = subgraphs.inputs_with_gradients(cursor)
        is_loop = entry.get("form") in (LOOP, PEELED_LOOP)
        speculation = self.attempt.speculation
        draws = cursor.python_draws()
        hidden = speculation.hidden
        if is_loop and hidden and not cursor.in_subgraph:
            raise Declined("it could start before an assumption in an earlier subgraph has been tested")
        if is_loop and not DIFFERENTIATES_LOOPS and torch.is_grad_enabled() and _any_has_gradients(cursor, inputs):
            raise Declined("this release of torch has no backward for a loop")
        self.attempt.loops += is_loop
        flow = cursor.call(new_flow, *map(cursor.callback, (begins, copying, traced, is_symbol, unless)))
        result = cursor.call(piece, flow, *inputs)
        self.attempt.loops -= is_loop
        if torch.is_grad_enabled() and subgraphs.inputs_with_gradients(cursor) != parameters:
            raise Declined("a parameter on a path that is not taken would get a gradient of zeros, not None")
        frame, _ = self.explain(cursor, entry, "")
        message = "a tensor's value decides which way Python goes"
        self.attempt.record(entry, frame, message, _AS_A_LOOP if is_loop else _AS_A_BRANCH, _UNCHECKED)
        only_tensors = cursor.kind(result) != "tuple" or len(cursor.tensors_in(result)) == len(cursor.items(result))
        self.attempt.note_for_patch("paths", entry, cursor, only_tensors=only_tensors, operators=operators)
        return result

    def _translated(self, hook: str, *about: Any) -> Any:
        answers = (getattr(translation, hook)(*about) for translation in self._translations if translation.is_on)
        return next((answer for answer in answers if answer is not None), None)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        return self._translated("attribute", cursor, receiver, name)

    def assigns(self, cursor: Cursor, receiver: Value, name: str, value: Value) -> bool | None:
        return self._translated("assigns", cursor, receiver, name, value)

    def applies(self, cursor: Cursor, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        return self._translated("applies", cursor, function, args, kwargs)

    def product(self, cursor: Cursor, left: Value, right: Value) -> Value | None:
        return self._translated("product", cursor, left, right)

    def sparse(self, cursor: Cursor, origin: Any, tensor: torch.Tensor) -> Value | None:
        return self._translated("sparse", cursor, origin, tensor)

    def mutates(self) -> None:
        self._mutations += 1

    def _effects_so_far(self, cursor: Cursor) -> tuple[int, ...]:
        """Deferred output is a mutation too, and all that runs before the graph is a stage."""
        return self._mutations, len(self.attempt.stages), cursor.python_draws()

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> Value | None:
        """A table that is indexed by a scalar tensor would be compiled once for each index."""
        if (item := self._translated("subscript", cursor, container, index)) is not None:
            return item
        if not (cursor.is_tensor(container) and cursor.is_tensor(index)) or cursor.kind(container) != "tensor":
            return None
        table, position = cursor.example(container), cursor.example(index)
        if not table.dim() or not _is_integer(cursor, index) or not self.attempt.may(self.name):
            return None
        frame, site = where(cursor)
        entry = Entry.of(self.name, Cause.SCALAR_EXTRACTION, site, gather=True)
        can_gather = self.attempt.may(self.name, site) and (position.is_cpu or position.device == table.device)
        if table.dim() > 1 or not can_gather:
            self.attempt.note_for_patch("select", _REPHRASED, cursor)
            if table.requires_grad and torch.is_grad_enabled():
                return self._row_with_gradient(cursor, container, index)
            return cursor.call(torch.select, container, 0, self._number(cursor, index))
        gathered = cursor.call(operator.getitem, container, cursor.method(cursor.as_tensor(index), "reshape", 1))
        item = cursor.method(gathered, "reshape", ())
        self._copied += [(entry, tensor, cursor.writes_so_far(tensor)) for tensor in (container, item)]
        self.attempt.record(entry, frame, "a scalar tensor is read into Python to index a table", "gathers the item")
        self.attempt.note_for_patch("gather", entry, cursor)
        return item

    def _row_with_gradient(self, cursor: Cursor, table: Value, index: Value) -> Value:
        """Where an index may be negative, Inductor's backward copies the whole table for each row that is used."""
        number = self._from_sizes(cursor, index)
        if number is None or cursor.comes_from_data(number):
            number = cursor.call(rephrasings.from_the_front, cursor.as_tensor(index), cursor.method(table, "size", 0))
        return cursor.call(torch.select, table, 0, number)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        name = cursor.name_of(callee)
        if not self.attempt.may(self.name):
            return None
        if cursor.peek(callee) is dense_forms.give_up:
            raise Declined("its dense form does not hold for these sizes or indices")
        if (result := self._translated("call", cursor, callee, args, kwargs)) is not None:
            return result
        if name == "sorted" and len(args) == 1 and not kwargs and subgraphs.is_dict_items(args[0]):
            self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name=name)
            return cursor.call(rephrasings.sorted_pairs, args[0])
        if name in (*TOTAL_MATH, *PARTIAL_MATH, "fabs", "pow") and cursor.peek(callee) is getattr(math, name):
            return None if kwargs else self._math(cursor, name, args)
        if cursor.peek(callee) is divmod and any(_is_no_size(cursor, value) for value in args):
            return cursor.call(rephrasings.quotient_and_remainder, *args, **kwargs)
        if name == "is_inference" and cursor.is_method(callee) and cursor.is_torch_operator(callee):
            return self._is_inference(cursor, cursor.receiver(callee))
        if name == "apply" and (apart := _told_apart(cursor, args)) is not None:
            self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name=name)
            return cursor.call(callee, *apart, **kwargs)
        if name not in (*_TAKE_SIZES, *rephrasings.OPERATORS, "tolist") or not cursor.is_torch_operator(callee):
            return None
        operands = [cursor.receiver(callee), *args] if cursor.is_method(callee) else args
        if name in rephrasings.OPERATORS:
            self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name=name)
            return cursor.call(rephrasings.OPERATORS[name], *operands, **kwargs)
        if name == "tolist":
            if not cursor.example(operands[0]).is_floating_point():
                return None
            self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name=name)
            return cursor.call(rephrasings.tolist, *operands)
        return self._with_plain_sizes(cursor, callee, args, kwargs)

    def _math(self, cursor: Cursor, name: str, args: list[Value]) -> Value | None:
        """Dynamo wants a plain number for most of ``math``."""
        is_data = any(cursor.kind(value) == "tensor" or cursor.comes_from_data(value) for value in args)
        if not is_data or not all(cursor.kind(value) in ("tensor", "symbol", "constant") for value in args):
            return None
        if rephrasings.needs_plain_numbers(getattr(math, name)):
            self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name=name)
        numbers = [cursor.method(value, "item") if cursor.is_tensor(value) else value for value in args]
        if not any(cursor.kind(number) == "symbol" for number in numbers):
            return cursor.call(getattr(math, name), *numbers)
        return cursor.on_numbers(getattr(math, name), *numbers)

    def _is_inference(self, cursor: Cursor, tensor: Value) -> Value | None:
        """The guards on the inputs' dispatch keys cover this, and inference mode with it."""
        if cursor.in_subgraph or torch.is_inference_mode_enabled():
            return None
        self.attempt.note_for_patch("rephrasing", _REPHRASED, cursor, name="is_inference")
        return cursor.wrap(cursor.real(tensor).is_inference())

    def _with_plain_sizes(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        """Operators that take sizes cannot always read them from tensors."""
        # ``generator=None`` says nothing, but picks an overload that takes no symbolic size.
        keywords = {k: v for k, v in kwargs.items() if k != "generator" or cursor.kind(v) != "constant"}
        # A function's first argument is its tensor, and a method's is a size.
        first = int(cursor.name_of(callee) in _TAKE_A_TENSOR_FIRST and not cursor.is_method(callee))
        given = [*args[:first], *(self._sizes(cursor, value) for value in args[first:])]
        keywords = {name: self._sizes(cursor, value) for name, value in keywords.items()}
        before = [*args, *kwargs.values()]
        if len(keywords) == len(kwargs) and all(map(operator.is_, [*given, *keywords.values()], before)):
            return None
        return cursor.call(callee, *given, **keywords)

    def _sizes(self, cursor: Cursor, value: Value) -> Value:
        if subgraphs.is_sequence_of_the_call(value):
            items = cursor.items(value)
            sizes = [self._sizes(cursor, item) for item in items]
            return value if all(map(operator.is_, sizes, items)) else cursor.wrap(tuple(sizes))
        return self._number(cursor, value, is_a_size=True) if _is_integer(cursor, value) else value

    def _number(self, cursor: Cursor, tensor: Value, is_a_size: bool = False) -> Value:
        known = self._from_sizes(cursor, tensor, is_a_size)
        return cursor.method(cursor.as_tensor(tensor), "item") if known is None else known

    def _from_sizes(self, cursor: Cursor, tensor: Value, is_a_size: bool = False) -> Value | None:
        """A scalar tensor as a number, where it was computed from sizes alone and needs no look at the data."""
        frame, site = where(cursor)
        entry = Entry.of(self.name, Cause.SCALAR_EXTRACTION, site, arithmetic=True)
        buffers: list[Node] = []

        def held(node: Node) -> int | None:
            if (
                not is_a_size
                or (buffer := subgraphs.buffer_at(cursor, node)) is None
                or not self._may_assume(cursor, entry)
            ):
                return None
            buffers.append(node)
            return int(cursor.real(buffer))

        known = from_sizes(cursor, cursor.node(tensor), held)
        if known is None:
            return None
        for node in buffers:
            self._assume_fixed(cursor, entry, node)
        self.attempt.record(entry, frame, "a size is held in a tensor", "does its arithmetic on sizes instead")
        if not buffers:
            self.attempt.note_for_patch("arithmetic", entry, cursor, reads=makers_of(cursor.node(tensor)))
        return known

    def _may_assume(self, cursor: Cursor, entry: Entry) -> bool:
        is_allowed = self.attempt.may(self.name, entry.site) and not cursor.in_subgraph
        return is_allowed and may_add_a_test(self.attempt, cursor, entry.site)

    def _assume_fixed(self, cursor: Cursor, entry: Entry, node: Node) -> None:
        """A buffer that gives a size is part of the model's design. The graph tests that it has kept its value."""
        if node not in self._fixed:
            self._fixed.add(node)
            buffer = subgraphs.buffer_at(cursor, node)
            cursor.call(rephrasings.has_value, buffer, int(cursor.real(buffer)))
            self._copied.append((entry, buffer, cursor.writes_so_far(buffer)))

    def compared(self, cursor: Cursor, operand: Value) -> Value | None:
        """Comparing two lists reads each scalar tensor in them into Python."""
        if not subgraphs.is_sequence_of_the_call(operand):
            return None
        items = cursor.items(operand)
        scalars = [cursor.is_tensor(item) and not cursor.example(item).dim() for item in items]
        if not any(scalars) or not self.attempt.may(self.name):
            return None
        self.attempt.note_for_patch("comparison", _REPHRASED, cursor)
        numbers = [self._number(cursor, item) if scalar else item for item, scalar in zip(items, scalars, strict=True)]
        return cursor.call(operand.python_type(), tuple(numbers))

    def finish(self, cursor: Cursor) -> None:
        """These operators copy what a path leaves alone, so a later write would miss the original."""
        self._translated("finish", cursor)
        for entry, tensor, writes in self._copied:
            if cursor.writes_so_far(tensor) != writes:
                why = "a tensor that passes through it is later changed in place"
                raise self.attempt.decline(entry, why, Extent.SITE)

    def prepare(self, graph: GraphModule) -> None:
        self._translated("prepare", graph)
        returned = (node for output in graph.graph.find_nodes(op="output") for node in output.all_input_nodes)
        if entry := self._origins.entry_that_separates(filter(torch.is_tensor, map(example_value, returned))):
            why = "on one of its paths, two of the call's results share their memory"
            raise self.attempt.decline(entry, why, Extent.SITE)
        entries = [entry for entry in self.attempt.findings if entry.repair == self.name and entry.get("span")]
        if entries and may_get_needless_zeros(graph):
            why = "a tensor that one of its paths ignores would get a gradient of zeros, not None"
            raise self.attempt.decline(entries[-1], why, Extent.SITE)


def _is_no_size(cursor: Cursor, value: Value) -> bool:
    """A symbolic number that Dynamo's own ``divmod`` would not serve."""
    return cursor.kind(value) == "symbol" and (cursor.comes_from_data(value) or not cursor.is_symbol(value))


def _told_apart(cursor: Cursor, args: list[Value]) -> list[Value] | None:
    """Dynamo refuses an autograd.Function that is given one tensor twice, and takes a view of it instead."""
    nodes = [cursor.node(value) if cursor.is_tensor(value) else object() for value in args]
    if len(set(nodes)) == len(nodes):
        return None
    return [cursor.method(v, "view_as", v) if nodes[i] in nodes[:i] else v for i, v in enumerate(args)]


def _is_integer(cursor: Cursor, value: Value) -> bool:
    if not cursor.is_tensor(value):
        return False
    example = cursor.example(value)
    return not example.dim() and example.dtype in (torch.int64, torch.int32)


def _any_has_gradients(cursor: Cursor, values: list[Value]) -> bool:
    return any(cursor.example(tensor).requires_grad for value in values for tensor in cursor.tensors_in(value))


def _has_an_effect(node: Node) -> bool:
    return may_draw_at(node) or may_write_at(node, own_too=True) or switches_state(node)
