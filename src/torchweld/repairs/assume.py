"""assume: compile the path that this call takes, and test in the graph that later calls take it too."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchweld.causes import Cause
from torchweld.host.attempts import symbols_named_by
from torchweld.host.cursor import Cursor, Declined
from torchweld.host.places import Frame, frame_of
from torchweld.host.tensors import KEEPS_ASSERTIONS, require
from torchweld.host.values import Value, size_that_is
from torchweld.plan.entry import Entry, Site
from torchweld.repairs.base import Attempt, Obstacle, Repair, in_backward, where
from torchweld.repairs.speculation import FIRST_STATUS
from torchweld.source.definition import definition_of, site_of
from torchweld.source.pieces import loop_steered_at

_STATUS = "torchweld_status"
_MOST_BRANCHES = 512
_HOLDS_SIZES = (torch.Tensor, tuple, list)
_INDEXING = ("index", "gather", "scatter", "getitem", "setitem", "take", "put", "nll_loss", "cross_entropy")
_INDEXING_BY_FIRST = ("embedding", "one_hot", "bincount")
_DIVIDING = ("div", "mod", "remainder")
_ACTION = "compiles the path that was taken and tests it on every call; on a miss eager answers"


class Assume(Repair):
    name = "assume"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._sites: dict[str, Site | None] = {}
        """Where each data-dependent integer is read."""
        self._backend_has_asked, self._symbols = any(entry.get("known") for entry in self.entries), 0
        self._fixed: list[tuple[Node, tuple[int | None, int] | None, int | Node, Entry]] = []
        """The reads whose assumed value must be tested by tensor operators."""

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        """A loop seldom runs equally long twice, so it is unrolled only where it cannot be restructured."""
        frame = obstacle.frame
        if obstacle.cause is Cause.DATA_DEPENDENT_BRANCH and frame and _is_loop_test(frame):
            yield Entry.of(cls.name, obstacle.cause, site_of(frame.code, frame.namespace, frame.line), unrolled=True)

    def truth(self, cursor: Cursor, tensor: Value) -> bool | None:
        frame, site = where(cursor)
        if not may_add_a_test(self.attempt, cursor, site):
            return None
        if (entry := self._branch_at(frame, site)) is None:
            return None
        try:
            outcome = bool(cursor.real(tensor))
        except (Declined, RuntimeError):
            return None
        if cursor.is_left_to_chance(cursor.node(tensor), bool):
            return None
        test = torch.eq if outcome else torch.ne
        failed = cursor.call(test, cursor.method(cursor.as_tensor(tensor), "reshape", ()), 0)
        if cursor.in_subgraph:
            # Nothing can leave a subgraph but its results, so the test raises on the host.
            cursor.call(require, cursor.call(operator.eq, cursor.method(cursor.method(failed, "long"), "item"), 0))
            self.attempt.speculation.guesses[f"subgraph {len(self.attempt.speculation.guesses)}"] = entry
        else:
            status = cursor.call(torch.mul, failed, FIRST_STATUS - len(self.attempt.speculation.branches))
            if self.attempt.speculation.status is not None:
                status = cursor.call(torch.maximum, self.attempt.speculation.status, status)
            cursor.node(status).meta[_STATUS] = True
            self.attempt.speculation.status = status
            self.attempt.speculation.branches.append(entry)
        self.attempt.record(entry, frame, "a tensor's value decides which way Python goes", _ACTION)
        self.attempt.witness("truth", entry, cursor, outcome=outcome, tested=cursor.tested_span)
        return outcome

    def _branch_at(self, frame: Frame | None, site: Site | None) -> Entry | None:
        if not _is_loop_test(frame):
            return Entry.of(self.name, Cause.DATA_DEPENDENT_BRANCH, site)
        entry = Entry.of(self.name, Cause.DATA_DEPENDENT_BRANCH, site, unrolled=True)
        return entry if entry in self.entries else None

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """A truth value is read into Python to be branched on, and testing it here needs no synchronization."""
        if cursor.peek(callee) is bool and len(args) == 1 and cursor.is_tensor(args[0]):
            tensor = args[0].realize()
        elif cursor.name_of(callee) == "item" and cursor.is_method(callee) and cursor.is_torch_operator(callee):
            tensor = cursor.receiver(callee)
            if cursor.example(tensor).dtype is not torch.bool:
                return None
        else:
            return None
        outcome = self.truth(cursor, tensor)
        return None if outcome is None else cursor.wrap(outcome)

    def guard(self, cursor: Cursor, expression: Any) -> Any | None:
        try:
            value = cursor.evaluate(expression)
        except Declined:
            return None
        # The next call will not bring the very same float.
        if value.free_symbols or value.is_Float:
            return None
        origins = {s.name: cursor.oracle.origins[s] for s in expression.free_symbols if s in cursor.oracle.origins}
        used, site = where(cursor)
        # The value is often read many frames above the place that needs it.
        frame = next(filter(None, map(frame_of, origins.values())), used) if not value.is_Boolean else used
        site = site_of(frame.code, frame.namespace, frame.line) if frame else site
        if not may_assume(self.attempt, cursor, site) or any(
            self._by_chance(cursor, expression, s) for s in expression.free_symbols
        ):
            return None
        if value.is_Boolean:
            entry, message = self._branch_at(frame, site), "decides which way Python goes"
        else:
            entry, message = Entry.of(self.name, Cause.DATA_DEPENDENT_SHAPE, site), "is needed as a Python number"
        if entry is None:
            return None
        self.attempt.speculation.guesses.update(dict.fromkeys(origins, entry))
        self.attempt.record(entry, frame, f"a number that comes from a tensor's values {message}", _ACTION)
        facts = {"expression": expression, "value": value, "reads": cursor.reads_in(expression)}
        self.attempt.witness("guard", entry, cursor, tested=cursor.tested_span, **facts)
        return value

    def _by_chance(self, cursor: Cursor, expression: Any, symbol: Any) -> bool:
        origin = cursor.oracle.origins.get(symbol)
        if origin is None or len(expression.free_symbols) > 1 or isinstance(origin.meta["example_value"], torch.Tensor):
            return False
        return cursor.is_left_to_chance(origin, lambda number: expression.subs(symbol, number + 0))

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> Value | None:
        """A key that is spelt from a tensor's value, such as an expert's name."""
        if not cursor.is_text(index) or not may_assume(self.attempt, cursor, where(cursor)[1]):
            return None

        def spell(part: Value) -> Value:
            if cursor.is_text(part):
                return cursor.map_text(part, spell)
            if cursor.kind(part) == "tensor" and not cursor.example(part).dim():
                part = cursor.method(part, "item")
            return cursor.wrap(cursor.specialized(part)) if cursor.kind(part) == "symbol" else part

        return cursor.call(operator.getitem, container, spell(index))

    def line(self, cursor: Cursor) -> None:
        """What is known early keeps the rest of the trace from making further symbols that are tied to this one."""
        if self._backend_has_asked and not cursor.in_subgraph and (count := cursor.symbol_count()) != self._symbols:
            self._symbols = count
            self._tell_the_backend(cursor)

    def _tell_the_backend(self, cursor: Cursor) -> None:
        """As much about each size that comes from data as it has asked to know."""
        for symbol, node in cursor.data_dependent_integers():
            if symbol.name in self._sites:
                continue
            frame = frame_of(node)
            site = self._sites[symbol.name] = site_of(frame.code, frame.namespace, frame.line) if frame else None
            entry = next((e for e in reversed(_for_the_backend(site)) if e in self.entries), None)
            if entry is None or not may_assume(self.attempt, cursor, site):
                continue
            value = cursor.evaluate(symbol)
            cursor.assume(symbol, value, at_least=2 if entry.get("known") == "plural" and value >= 2 else None)
            self.attempt.speculation.guesses[symbol.name] = entry
            self.attempt.record(entry, frame, "the backend must know more about a size that depends on data", _ACTION)

    def finish(self, cursor: Cursor) -> None:
        self._tell_the_backend(cursor)
        for symbol, node, value in cursor.fixed_integers():
            guess = self.attempt.speculation.guesses.get(symbol.name)
            if guess is None or (KEEPS_ASSERTIONS and not isinstance(node.meta["example_value"], _HOLDS_SIZES)):
                continue
            place = size_that_is(symbol, node)
            if value is None or not cursor.is_outermost(node) or (place is None and node.target != "item"):
                raise self.attempt.refuse(guess, "the compiled graph would not test the assumption")
            self._fixed.append((node, place, value, guess))

    def backend_failed(self, error: BaseException) -> Iterator[Entry]:
        sites, first = [self._sites.get(name) for name in symbols_named_by(error)], 0
        if not any(sites) and any(entry.get("known") for entry in self.attempt.acts):
            # Knowing one size has brought a crash that names none, so the sizes that are tied to it follow.
            sites, first = list(self._sites.values()), 1
        for site in dict.fromkeys(sites):
            if site is not None and self.attempt.may(self.name, site) and not self.attempt.runs_only_once:
                yield from [entry for entry in _for_the_backend(site)[first:] if entry not in self.entries][:1]

    def prepare(self, graph: GraphModule) -> None:
        """Return the status last, and keep a wrong path from indexing out of bounds or dividing by zero."""
        status: Node | None = None
        for node in list(graph.graph.nodes):
            if node.meta.get(_STATUS):
                status = node
            elif node.op == "output" and (status := self._with_fixed_numbers(graph, node, status)) is not None:
                node.args = ((*node.args[0], status),)
            elif status is not None:
                _disarm(graph, node, status)
        graph.recompile()

    def _with_fixed_numbers(self, graph: GraphModule, output: Node, status: Node | None) -> Node | None:
        """AOTAutograd takes a size that the trace has fixed for a constant, and drops the assertion on it."""
        for read, place, value, entry in self._fixed:
            number = _as_tensor(partial(_add_before, graph, read.next), read, place)
            add = partial(_add_before, graph, output)
            failed = add(torch.any, add(torch.ne, number, value))
            own = add(torch.mul, failed, FIRST_STATUS - len(self.attempt.speculation.branches))
            status = own if status is None else add(torch.maximum, status, own)
            self.attempt.speculation.status = status
            self.attempt.speculation.branches.append(entry)
        return status


def may_assume(attempt: Attempt, cursor: Cursor, site: Site | None) -> bool:
    if cursor.in_subgraph and not KEEPS_ASSERTIONS:
        return False
    return attempt.may(Assume.name, site) and not (attempt.runs_only_once or attempt.loops or in_backward(cursor))


def may_add_a_test(attempt: Attempt, cursor: Cursor, site: Site | None) -> bool:
    return may_assume(attempt, cursor, site) and len(attempt.speculation.branches) < _MOST_BRANCHES


def _add_before(graph: GraphModule, before: Node, function: Any, *operands: Any) -> Node:
    with graph.graph.inserting_before(before):
        node = graph.graph.call_function(function, operands)
    node.meta["example_value"] = function(*(o.meta["example_value"] if isinstance(o, Node) else o for o in operands))
    node.meta["stack_trace"] = before.meta.get("stack_trace")
    return node


def _as_tensor(add: Callable[..., Node], read: Node, place: tuple[int | None, int] | None) -> Any:
    """The number that ``read`` takes from data, by operators that no compiler can answer from sizes."""
    if place is None:
        return add(torch.clone, read.args[0])
    if getattr(read.target, "__name__", read.target) in ("nonzero", "argwhere", "where") and read.args:
        return add(torch.count_nonzero, read.args[0])
    result = read if place[0] is None else add(operator.getitem, read, place[0])
    everywhere = add(torch.logical_or, add(torch.eq, result, result), add(torch.ne, result, result))
    return add(torch.sum, everywhere, place[1])


def _for_the_backend(site: Site | None) -> list[Entry]:
    """First what a compiler knows of any other symbolic size: that it is 0, 1 or more. Then the size itself."""
    return [Entry.of(Assume.name, Cause.DATA_DEPENDENT_SHAPE, site, known=known) for known in ("plural", "exactly")]


def _is_loop_test(frame: Frame | None) -> bool:
    definition = frame and definition_of(frame.code, frame.namespace)
    return bool(frame and definition and loop_steered_at(definition, frame.line, frame.span))


def _disarm(graph: GraphModule, node: Node, status: Node) -> None:
    name = str(getattr(node.target, "__name__", node.target))
    operands = node.all_input_nodes
    if any(word in name for word in _INDEXING_BY_FIRST):
        operands, harmless = operands[:1], 0
    elif any(word in name for word in (*_INDEXING, *_DIVIDING)) or _is_subgraph_call(node):
        operands = [operand for operand in operands if not node.args or operand is not node.args[0]]
        harmless = int(any(word in name for word in _DIVIDING))
    else:
        return
    for operand in operands:
        example = operand.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.dtype in (torch.int64, torch.int32) and example.dim():
            with graph.graph.inserting_before(node):
                missed = graph.graph.call_function(torch.ne, (status, 0))
                safe = graph.graph.call_function(torch.where, (missed, harmless, operand))
            safe.meta.update(example_value=example, stack_trace=node.meta.get("stack_trace"))
            node.replace_input_with(operand, safe)


def _is_subgraph_call(node: Node) -> bool:
    return "checkpoint" in str(node.target)
