"""assume while tracing: it answers Python's questions about tensors, and has the graph test each answer."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import data_numbers
from torchweld.host.dynamo.facts import fact_that
from torchweld.host.dynamo.graphs import graphs_in
from torchweld.host.dynamo.places import Frame, frame_of, steering_frame
from torchweld.host.dynamo.scalars import Number
from torchweld.host.dynamo.values import Value
from torchweld.host.inductor.attempts import symbols_named_by
from torchweld.plan.entry import Entry, Site
from torchweld.repairs.assume import arithmetic, hidden_branches
from torchweld.repairs.contract import Attempt, Obstacle, Repair, where
from torchweld.repairs.shared import rephrasings
from torchweld.repairs.shared.assuming import may_add_a_test, may_assume
from torchweld.repairs.shared.speculation import Untested
from torchweld.repairs.shared.wrong_paths import make_harmless
from torchweld.source.definition import definition_of, site_of
from torchweld.source.pieces import loop_steered_at

_ACTION = "compiles the path that was taken and tests it on every call; on a miss eager answers"
_DOMAIN_ACTION = "tests on every call that Python would not raise; on a miss eager answers"


class Assume(Repair):
    name = "assume"
    failure = "the path cannot be assumed"
    can_miss = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._sites: dict[str, Site | None] = {}
        """Where each data-dependent integer is read."""
        self._backend_has_asked = any(entry.get("known") for entry in self.entries)
        self._symbols = 0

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
        steering = steering_frame(cursor.frames(with_variables=False))
        if (entry := self._branch_at(steering if _is_loop_test(steering) else frame, site)) is None:
            return None
        try:
            outcome = bool(cursor.real(tensor))
        except (Declined, RuntimeError):
            return None
        if data_numbers.is_left_to_chance(cursor, cursor.node(tensor), bool):
            return None
        test = torch.eq if outcome else torch.ne
        failed = cursor.call(test, cursor.method(cursor.as_tensor(tensor), "reshape", ()), 0)
        self.attempt.speculation.assume_not(cursor, failed, entry)
        is_validation = cursor.frames(with_variables=False)[-1].namespace is vars(torch.distributions.distribution)
        if is_validation and entry not in self.attempt.findings:
            self.attempt.record(entry, frame, "a distribution checks its arguments", _ACTION)
            self.attempt.findings[entry].under_torch_compile = "no check"
        else:
            self.attempt.record(entry, frame, "a tensor's value decides which way Python goes", _ACTION)
        self.attempt.note_for_patch("truth", entry, cursor, outcome=outcome, tested=data_numbers.tested_span(cursor))
        return outcome

    def _branch_at(self, frame: Frame | None, site: Site | None) -> Entry | None:
        if not _is_loop_test(frame):
            return Entry.of(self.name, Cause.DATA_DEPENDENT_BRANCH, site)
        entry = Entry.of(self.name, Cause.DATA_DEPENDENT_BRANCH, site, unrolled=True)
        return entry if entry in self.entries else None

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """A truth value is read into Python to be branched on, and testing it here needs no synchronization."""
        if cursor.name_of(callee) in hidden_branches.OPERATORS and cursor.is_torch_operator(callee):
            hidden_branches.ask_first(cursor, callee, args, kwargs)
            return None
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
        origins = {
            s.name: cursor.real_values.origins[s] for s in expression.free_symbols if s in cursor.real_values.origins
        }
        used, site = where(cursor)
        # The value is often read many frames above the place that needs it.
        frame = next(filter(None, map(frame_of, origins.values())), used) if not value.is_Boolean else used
        site = site_of(frame.code, frame.namespace, frame.line) if frame else site
        by_chance = (self._by_chance(cursor, expression, symbol) for symbol in expression.free_symbols)
        if not may_assume(self.attempt, cursor, site) or any(by_chance):
            return None
        if value.is_Boolean:
            entry = self._branch_at(frame, site)
            message = "decides which way Python goes"
        else:
            entry = Entry.of(self.name, Cause.DATA_DEPENDENT_SHAPE, site)
            message = "is needed as a Python number"
        if entry is None:
            return None
        self.attempt.speculation.assume_fact(cursor, fact_that(expression, value), entry)
        self.attempt.record(entry, frame, f"a number that comes from a tensor's values {message}", _ACTION)
        facts = {"expression": expression, "value": value, "reads": data_numbers.reads_in(cursor, expression)}
        self.attempt.note_for_patch("guard", entry, cursor, tested=data_numbers.tested_span(cursor), **facts)
        return value

    def arithmetic(self, cursor: Cursor, name: str, operands: list[Number]) -> Any | None:
        marker = cursor.newest_node()

        def domain(fails: Any, can_follow: bool) -> bool:
            data_numbers.add_examples(cursor, marker)
            return self._assume_domain(cursor, name, data_numbers.tensor_of(cursor, fails), can_follow)

        try:
            return arithmetic.compute(cursor, name, operands, domain)
        finally:
            data_numbers.add_examples(cursor, marker)

    def _assume_domain(self, cursor: Cursor, name: str, fails: Value, can_follow: bool) -> bool:
        """Allowed inside loops: unlike a branch, this is as likely to hold on the last turn as on the first."""
        frame, site = where(cursor)
        if not may_add_a_test(self.attempt, cursor, site, on_every_turn=True):
            raise Declined(f"the graph cannot test here whether Python would raise in {name}")
        is_inside = cursor.in_subgraph or not cursor.real(fails)
        if not (is_inside or can_follow):
            raise Declined(f"Python answers {name} of this number otherwise than a graph would")
        entry = Entry.of(self.name, Cause.SCALAR_EXTRACTION, site, domain=True)
        self.attempt.speculation.assume_not(cursor, fails if is_inside else cursor.call(operator.invert, fails), entry)
        self.attempt.record(entry, frame, "Python's arithmetic can raise on a number like this", _DOMAIN_ACTION)
        return is_inside

    def extremum(self, cursor: Cursor, function: Any, first: Value, second: Value) -> Value | None:
        if all(cursor.kind(value) == "tensor" for value in (first, second)):
            one, other = (cursor.example(value.realize()) for value in (first, second))
            if one.dtype == other.dtype and one.device == other.device and not (one.dim() or other.dim()):
                return cursor.call(rephrasings.larger if function is max else rephrasings.smaller, first, second)
        return arithmetic.extremum(cursor, function, first, second)

    def _by_chance(self, cursor: Cursor, expression: Any, symbol: Any) -> bool:
        origin = cursor.real_values.origins.get(symbol)
        if origin is None or len(expression.free_symbols) > 1 or isinstance(origin.meta["example_value"], torch.Tensor):
            return False
        return data_numbers.is_left_to_chance(cursor, origin, lambda number: expression.subs(symbol, number + 0))

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> Value | None:
        """A key that is spelt from a tensor's value, such as an expert's name."""
        if not cursor.is_text(index) or not may_assume(self.attempt, cursor, where(cursor)[1]):
            return None

        def spell(part: Value) -> Value:
            if cursor.is_text(part):
                return data_numbers.map_text(part, spell)
            if cursor.kind(part) == "tensor" and not cursor.example(part).dim():
                part = cursor.method(part, "item")
            return cursor.wrap(cursor.specialized(part)) if cursor.kind(part) == "symbol" else part

        return cursor.call(operator.getitem, container, spell(index))

    def line(self, cursor: Cursor) -> None:
        """A size is assumed as soon as it is read, so that the trace makes no further symbols that depend on it."""
        if (
            self._backend_has_asked
            and not cursor.in_subgraph
            and (count := data_numbers.symbol_count(cursor)) != self._symbols
        ):
            self._symbols = count
            self._tell_the_backend(cursor)

    def _tell_the_backend(self, cursor: Cursor) -> None:
        """Assume as much about each unbacked size as the backend has asked to know."""
        for symbol, node in data_numbers.data_dependent_integers(cursor):
            if symbol.name in self._sites:
                continue
            frame = frame_of(node)
            site = self._sites[symbol.name] = site_of(frame.code, frame.namespace, frame.line) if frame else None
            entry = next((e for e in reversed(_for_the_backend(site)) if e in self.entries), None)
            if entry is None or not may_assume(self.attempt, cursor, site):
                continue
            value = cursor.evaluate(symbol)
            fact = symbol >= 2 if entry.get("known") == "plural" and value >= 2 else fact_that(symbol, value)
            self.attempt.speculation.assume_fact(cursor, fact, entry)
            self.attempt.record(entry, frame, "the backend must know more about a size that depends on data", _ACTION)

    def finish(self, cursor: Cursor) -> None:
        self._tell_the_backend(cursor)
        self.attempt.speculation.reach_the_end(cursor)

    def backend_failed(self, error: BaseException) -> Iterator[Entry]:
        sites = [self._sites.get(name) for name in symbols_named_by(error)]
        first = 0
        if not any(sites) and any(entry.get("known") for entry in self.attempt.findings):
            # One size is assumed already and the new crash names none, so try fixing the others exactly.
            sites = list(self._sites.values())
            first = 1
        for site in dict.fromkeys(sites):
            if site is not None and self.attempt.may(self.name, site) and not self.attempt.runs_only_once:
                yield from [entry for entry in _for_the_backend(site)[first:] if entry not in self.entries][:1]

    def prepare(self, graph: GraphModule) -> None:
        can_miss = self.attempt.may(self.name) and not self.attempt.runs_only_once
        arithmetic.keep_on_the_device(graph)
        try:
            self.attempt.speculation.add_tests(graph, can_miss)
        except Untested as untested:
            why = "the compiled graph would not test the assumption"
            if untested.entry is None:
                raise Declined(why) from None
            raise self.attempt.decline(untested.entry, why, Extent.SITE) from None
        make_harmless(graph)
        for part in graphs_in(graph):
            part.recompile()


def _for_the_backend(site: Site | None) -> list[Entry]:
    """First what a compiler knows of any other symbolic size: that it is 0, 1 or more. Then the size itself."""
    return [Entry.of(Assume.name, Cause.DATA_DEPENDENT_SHAPE, site, known=known) for known in ("plural", "exactly")]


def _is_loop_test(frame: Frame | None) -> bool:
    definition = frame and definition_of(frame.code, frame.namespace)
    return bool(frame and definition and loop_steered_at(definition, frame.line, frame.span))
