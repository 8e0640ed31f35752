"""seal while tracing: it probes a piece, and calls an operator in its place."""

import ast
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.cursor.special import functions, provenance
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.tensors import unflatten
from torchweld.plan.entry import Entry
from torchweld.purity.reading import Stale
from torchweld.repairs.contract import Attempt, Obstacle, Repair, in_backward
from torchweld.repairs.seal import filling, operators, shape_rules
from torchweld.repairs.seal.body import Builder, SealedBody, layout_of, sizes_of, take_apart
from torchweld.repairs.seal.probe import Probe, probe
from torchweld.repairs.seal.stage import SealedCall
from torchweld.repairs.shared import context_variables
from torchweld.repairs.shared.moving import stale_now
from torchweld.repairs.shared.stand_ins import entry_for, pieces_round
from torchweld.source.pieces import CALL, Candidate

_NOT_FOR = (
    Cause.DATA_DEPENDENT_BRANCH,
    Cause.DISTRIBUTED,
    Cause.SIDE_EFFECT,
    Cause.HOOK,
    Cause.ACTIVATION_CHECKPOINT,
    Cause.NOT_A_COMPILE_BUG,
)
_CONVERSIONS = {"array": "numpy", "number": "item"}
_MOST_HIDDEN_OPERATORS = 64
_UNCHECKED = (
    "that the sealed code has no effect in native code beyond its results and the arguments it was seen to write"
)


class Seal(Repair):
    name = "seal"
    failure = "it cannot be wrapped in an operator"
    can_miss = True
    makes_operators = True
    holds_callees = True
    answers_like_sites = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._calls: Counter[Entry] = Counter()
        self._bodies: list[SealedBody] = []
        self._probes: list[Probe] = []
        self._keys = operators.Keys(attempt.request.may_be_saved)

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        if obstacle.cause in _NOT_FOR or obstacle.is_deliberate:
            return
        for definition, _, candidate in pieces_round(obstacle, depth=2):
            if not _only_converts(candidate) and not _has_other_paths(candidate):
                yield entry_for(cls.name, obstacle, definition, candidate)

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        context_variables.require_none_set(self.attempt)
        if functions.is_transformed():
            raise Declined("it runs under a transform, for which an operator would have no rule")
        arguments = _Arguments(cursor, inputs)
        tensors = [cursor.real(tensor) for tensor in arguments.tensors]
        numbers = [cursor.real(number) for number in arguments.symbols]
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.layout is not torch.strided for t in tensors):
            raise Declined("it is given a tensor that is not plain and dense")
        wanted = [torch.is_grad_enabled() and cursor.example(tensor).requires_grad for tensor in arguments.tensors]
        seen = cursor.real_values.run(lambda: probe(piece, arguments.builders, tensors, numbers, wanted))
        self._vet(cursor, seen, bool(tensors))

        self._calls[entry] += 1
        samples = self.learnt.setdefault((entry, self._calls[entry]), [])
        sample = shape_rules.Sample(arguments.features(tensors, numbers), sizes_of(seen.outputs))
        samples[:] = [*(other for other in samples if other != sample), sample]
        rules = [shape_rules.infer(samples, position) for position in range(len(sample.sizes))]

        signature = self._signature(cursor, arguments, seen, rules, wanted)
        autocast = active_autocast()
        body = SealedBody(
            entry,
            piece,
            arguments.builders,
            arguments.features,
            signature,
            seen.structure,
            seen.leaves,
            samples,
            autocast,
            seen.streams,
            seen.bindings,
            in_backward(cursor),
        )
        self.attempt.opaque_operators += max(seen.operators, 1)
        self.attempt.stages.append(SealedCall(*seen.streams))
        self.attempt.opaque_streams.update(seen.streams)
        frame, message = self.explain(cursor, entry, "Dynamo cannot see into this code")
        action = "runs it as one opaque operator inside the graph, and checks its results' shapes on every call"
        self.attempt.record(entry, frame, message, action, _UNCHECKED)
        facts = arguments.described(inputs, tensors, numbers)
        self.attempt.note_for_patch("seal", entry, cursor, body=body, wanted=wanted, **facts)
        if self._fill(cursor, body, arguments, tensors):
            return cursor.wrap(None)
        return self._call_operator(cursor, body, arguments, rules, seen.outputs)

    def _fill(self, cursor: Cursor, body: SealedBody, arguments: "_Arguments", tensors: list[torch.Tensor]) -> bool:
        """In training, a piece that only fills fresh tensors returns them instead. See ``filling``."""
        filled = list(itertools.compress(range(len(tensors)), body.signature.written))
        targets = [arguments.tensors[at] for at in filled]
        are_fresh = all(
            provenance.is_uninitialized(cursor, target) and not cursor.writes_so_far(target) for target in targets
        )
        if not (filled and are_fresh and body.gives_nothing and (torch.is_grad_enabled() or cursor.in_subgraph)):
            return False
        outputs = [torch.empty_like(tensors[at]) for at in filled]
        structure, leaves, _ = take_apart(outputs, ())
        signature = replace(body.signature, written=(False,) * len(tensors), results=tuple(map(layout_of, outputs)))
        returning = replace(body, signature=signature, samples=[], structure=structure, leaves=leaves, filled=filled)
        rules = filling.rules_for(tensors, filled)
        results = cursor.items(self._call_operator(cursor, returning, arguments, rules, outputs))
        for target, result in zip(targets, results, strict=True):
            cursor.method(target, "copy_", result)
        return True

    def _vet(self, cursor: Cursor, seen: Probe, takes_tensors: bool) -> None:
        draws = seen.streams
        if seen.operators > _MOST_HIDDEN_OPERATORS:
            why = "it holds too many operators that could be compiled"
            raise Declined(why, extent=Extent.LARGER_PIECES)
        if seen.branched_on_a_tensor:
            why = "a tensor's value picks its path, and another path may write what this one does not"
            raise Declined(why, extent=Extent.LARGER_PIECES)
        if not (takes_tensors or draws) or not (seen.outputs or any(seen.written)):
            raise Declined("it is not a computation on tensors")
        if draws and (cursor.in_subgraph or "random" in draws):
            raise Declined("its random draws could not be kept in order")
        if any(output.requires_grad for output in seen.outputs) and (draws or any(seen.written) or in_backward(cursor)):
            raise Declined("its gradient cannot be found by running it again")
        if any(output.requires_grad for output in seen.outputs) and (seen.reads_data or not seen.has_one_path):
            raise Declined("backward would run it again, when what it reads may have changed")
        if in_backward(cursor) and not seen.has_one_path:
            raise Declined("another of its paths may have an effect, which a check's backward would repeat")
        self.attempt.read_outside.update(map(id, seen.reached))
        self._probes.append(seen)

    def _signature(
        self, cursor: Cursor, arguments: "_Arguments", seen: Probe, rules: list[Any], wanted: list[bool]
    ) -> operators.Signature:
        written = list(seen.written)
        if not seen.outputs:
            # A write may happen to change nothing in the call that was seen. Fresh memory is there to be written.
            written = [
                w or provenance.is_uninitialized(cursor, t) for w, t in zip(written, arguments.tensors, strict=True)
            ]
        remaining = iter(rules)
        layouts = [
            replace(layout_of(output), unknown=tuple(dim for dim in range(output.dim()) if next(remaining) is None))
            for output in seen.outputs
        ]
        differentiable = any(output.requires_grad for output in seen.outputs)
        return operators.Signature(
            written=tuple(written),
            results=tuple(layouts),
            has_status=self.attempt.speculation.status is not None,
            has_numbers=bool(arguments.symbols),
            random=bool(seen.streams),
            wants_gradient=tuple(wanted) if differentiable else (),
        )

    def _call_operator(
        self, cursor: Cursor, body: SealedBody, arguments: "_Arguments", rules: list[Any], examples: list[Any]
    ) -> Value:
        signature = body.signature
        self._bodies.append(body)
        given: list[Any] = [
            cursor.method(t, "detach") if cursor.example(t).requires_grad and not signature.wants_gradient else t
            for t in arguments.tensors
        ]
        if signature.has_status:
            given.append(self.attempt.speculation.status)
        if signature.has_numbers:
            given.append(arguments.symbols)
        if signature.results:
            features = arguments.traced_features()
            given.append([0 if rule is None else shape_rules.apply(rule, features, cursor.call) for rule in rules])
        result = cursor.call(operators.operator_for(signature), *given, self._keys.key_for(body))
        returned = [] if not examples else [result] if len(examples) == 1 else cursor.items(result)
        outputs = zip(returned, examples, strict=True)
        parts = []
        for leaf in body.leaves:
            if leaf.kind in ("input", "constant"):
                parts.append(arguments.tensors[leaf.value] if leaf.kind == "input" else leaf.value)
                continue
            if leaf.kind == "repeat":
                parts.append(parts[leaf.value])
                continue
            output, example = next(outputs)
            if signature.wants_gradient and not example.requires_grad:
                output = cursor.method(output, "detach")
            parts.append(output if leaf.kind == "tensor" else cursor.method(output, _CONVERSIONS[leaf.kind]))
        return cursor.wrap(unflatten(parts, body.structure))

    def finish(self, cursor: Cursor) -> None:
        """Dynamo writes Python state only after the graph, so sealed code would read the old values."""
        stale = stale_now(self.attempt, cursor) if self._probes else Stale()
        for seen in self._probes:
            reads_an_object = not stale.objects.isdisjoint(map(id, seen.reached))
            if reads_an_object or not stale.global_names.isdisjoint(seen.global_names):
                raise self.attempt.decline(list(self._calls)[-1], "it reads state that the call changes")
        for body in self._bodies if stale != Stale() else ():
            body.stale = stale

    def prepare(self, graph: GraphModule) -> None:
        self.attempt.kernels += self._keys.use_up()
        self.attempt.request.memory.keep_alive += self.attempt.kernels


class _Arguments:
    """A piece's inputs, sorted into what the operator is given and what is fixed."""

    def __init__(self, cursor: Cursor, inputs: list[Value]) -> None:
        self.tensors: list[Value] = []
        self.symbols: list[Value] = []
        self._cursor = cursor
        self._integers: list[Value] = []
        readers: list[Builder] = []
        self._readers = readers
        self.builders = [self._builder(value) for value in inputs]

        def features(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> tuple[int, ...]:
            return (*sizes_of(tensors), *(read(tensors, numbers) for read in readers))

        self.features = features

    def described(self, inputs: list[Value], tensors: list[torch.Tensor], numbers: list[int]) -> dict[str, Any]:
        """The kind of each input, and the rank and device of each tensor."""
        given = [
            type(build(tensors, numbers)).__name__ if kind in ("constant", "symbol", "object") else kind
            for kind, build in zip(map(self._cursor.kind, inputs), self.builders, strict=True)
        ]
        return {"given": given, "ranks": [t.dim() for t in tensors], "devices": [t.device for t in tensors]}

    def traced_features(self) -> list[Value]:
        cursor = self._cursor
        sizes = (cursor.items(cursor.method(tensor, "size")) for tensor in self.tensors)
        return [*itertools.chain.from_iterable(sizes), *self._integers]

    def _builder(self, value: Value) -> Builder:
        cursor = self._cursor
        kind = cursor.kind(value)
        if kind in ("tensor", "array"):
            tensor = cursor.as_tensor(value.realize())
            if not any(tensor is other for other in self.tensors):
                self.tensors.append(tensor)
            at = next(position for position, other in enumerate(self.tensors) if other is tensor)
            return (lambda tensors, _: tensors[at]) if kind == "tensor" else (lambda tensors, _: tensors[at].numpy())
        if kind == "dict":
            named = {name: self._builder(part) for name, part in cursor.items(value).items()}
            return lambda *given: {name: build(*given) for name, build in named.items()}
        if kind in ("list", "tuple"):
            parts = [self._builder(part) for part in cursor.items(value)]
            container = value.python_type()
            return lambda *given: container([build(*given) for build in parts])
        if kind == "symbol" and isinstance(cursor.example(value), torch.SymInt):
            position = len(self.symbols)
            self.symbols.append(value)
            return self._integer(value, lambda _, numbers: numbers[position])
        fixed = cursor.pinned(value) if kind == "object" else cursor.specialized(value)
        return self._integer(value, lambda *_: fixed) if type(fixed) is int else lambda *_: fixed

    def _integer(self, value: Value, read: Builder) -> Builder:
        self._integers.append(value)
        self._readers.append(read)
        return read


def _has_other_paths(candidate: Candidate) -> bool:
    """What a piece writes and draws is learnt from one path through it."""
    return any(isinstance(node, (ast.If, ast.While, ast.Try)) for part in candidate.nodes for node in ast.walk(part))


def _only_converts(candidate: Candidate) -> bool:
    """An address means nothing outside the operator that holds its tensor."""
    node = candidate.nodes[-1]
    value = node.value if isinstance(node, ast.Assign) else node
    if isinstance(value, ast.Call) and getattr(value.func, "attr", "") in ("data_ptr", "data_as"):
        return True
    addresses = any(isinstance(n, ast.Attribute) and n.attr in ("data_ptr", "ctypes") for n in ast.walk(node))
    return candidate.cut.form == CALL and addresses
