"""A trace's rewritten code and guards, in a form that another process can bind to its own objects.

A guard is a path from the call's arguments and a kind of test. The loading process has torch build each guard again
from what it finds at that path, and none is dropped. Those guards are right for the saved code only if they say what
the original ones said. So both sets are written out as text, with a fingerprint for each object's id, and the two
texts must be equal.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards
from torch._guards import Guard
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from torchweld.host.dynamo.fingerprints import code_digest, file_digest, fingerprint, members_of, sketch
from torchweld.host.dynamo.lookup_guards import LookupGuards, Lookups
from torchweld.host.dynamo.places import is_infrastructure, readable_path
from torchweld.host.dynamo.untraced_python import custom_operators, operator_digest
from torchweld.host.dynamo.values import PREPARED, Scope, path_reader
from torchweld.host.patching import patched
from torchweld.host.pickling.marks import Unportable, name_in_its_module
from torchweld.host.pickling.objects import module_with_globals
from torchweld.internal import Signal
from torchweld.source.building import nested_codes
from torchweld.source.definition import definition_of

_ID = re.compile(r"\b\d{7,}\b")
_VALUES = (
    *(type(None), bool, int, float, str, bytes, tuple, frozenset, slice, range, CodeType, BuiltinFunctionType),
    *(MethodType, MethodDescriptorType, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_NAMED = (ModuleType, torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops.HigherOrderOperator)
"""These two sorts are pickled by value or by name, wherever they were found."""
_OF_TENSORS = ("TENSOR_MATCH", "NOT_NONE_MATCH")
_MOST_PATHS = 4


class Differs(Signal):
    """This process or this call is not what a trace was saved for. The text says in what."""


@dataclass
class GuardRecord:
    """What torch's guard builder was given and has said."""

    guards: list[Guard] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    """What each guard's path led to."""
    state: Any = None
    lines: list[str] = field(default_factory=list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def say(describe: Any, text: str, *rest: Any, **options: Any) -> Any:
            self.lines.append(text)
            return describe(text, *rest, **options)

        def build(
            original: Any, manager: Any, ordered: Any, seen: Any, code: Any, output: Any, *rest: Any, **options: Any
        ) -> Any:
            self.lines = []
            with patched(guards, "get_verbose_code_part", say):
                builder, built = original(manager, ordered, seen, code, output, *rest, **options)
            self.guards = list(ordered)
            self.values = [_value_at(builder, guard) for guard in ordered]
            self.state = output.dump_guards_state()
            return builder, built

        with patched(guards.CheckFunctionManager, "build_guards", build):
            yield

    def text(
        self, pinned: list[Any], lookups: LookupGuards, names: set[str], was_traced: Callable[[CodeType], bool]
    ) -> list[str]:
        """Equal ids get equal numbers, so the text also says which objects are one."""
        objects = {str(id(found)): found for found in pinned}
        known: dict[str, str] = {}

        def described(match: re.Match[str]) -> str:
            if (number := match[0]) in objects and number not in known:
                known[number] = f"<{len(known)}: {fingerprint(objects[number])}>"
            return known.get(number, number)

        lines = [_ID.sub(described, line) for line in self.lines if not line.startswith("___dict_version")]
        for guard, value in zip(self.guards, self.values, strict=True):
            if type(value) is FunctionType:
                lines.append(f"{guard.name} is {fingerprint(value)}")
            elif "DICT_VERSION" in (guard.guard_types or ()):
                lines.append(f"{guard.name} is {sketch(value)}")
            elif isinstance(value, dict) and guard.originating_source in self.state.guard_on_key_order:
                lines.append(f"len({guard.name}) == {len(value)}")
        return lines + [line for cls in lookups.classes() for line in members_of(cls, names, was_traced)]


def _value_at(builder: Any, guard: Guard) -> Any:
    """Some guards are on torch's own state, and have no path."""
    return builder.get(guard) if guard.name else None


@dataclass(frozen=True)
class Reference:
    """How another process finds its own object."""

    paths: tuple[str, ...]
    sketch: str

    def find(self, scope: Scope, namespace: dict[str, Any]) -> object:
        for path in self.paths:
            with suppress(Exception):
                found = path_reader(path, namespace)(scope)
                if _sketch(found) == self.sketch:
                    return found
        raise Differs(readable_path(self.paths[0]))


def _sketch(found: Any) -> str:
    return sketch(found) if callable(found) else type(found).__qualname__


def references(record: GuardRecord) -> tuple[dict[int, Reference], set[int]]:
    """By id: the objects that guards hold in place, and the program's other objects, which nothing may keep."""
    paths: dict[int, tuple[Any, list[str]]] = {}
    others = set()
    for guard, value in zip(record.guards, record.values, strict=True):
        if type(value) in _VALUES or issubclass(type(value), _NAMED) or name_in_its_module(value):
            continue
        others.add(id(value))
        if not guard.name.startswith(f"L[{PREPARED!r}]"):
            for found, path in _held_by(guard, value):
                paths.setdefault(id(found), (found, []))[1].append(path)
    nearest = {key: sorted(set(known), key=lambda p: ("G[" in p, len(p))) for key, (_, known) in paths.items()}
    return {key: Reference(tuple(nearest[key][:_MOST_PATHS]), _sketch(paths[key][0])) for key in paths}, others


def _held_by(guard: Guard, value: Any) -> Iterator[tuple[Any, str]]:
    kinds = guard.guard_types or ()
    if "ID_MATCH" in kinds:
        yield value, guard.name
    if "TYPE_MATCH" in kinds and type(value).__module__ != "builtins" and not name_in_its_module(type(value)):
        yield type(value), f"type({guard.name})"
        for name, method in vars(type(value)).items():
            if type(method) is FunctionType and not module_with_globals(method.__globals__):
                yield method.__globals__, f"type({guard.name}).{name}.__globals__"
    if type(value) is FunctionType and not module_with_globals(value.__globals__):
        yield value.__globals__, f"{guard.name}.__globals__"


@dataclass(frozen=True)
class SavedTrace:
    code: CodeType
    draws_python_random: bool
    settings: dict[str, Any]
    guards: list[tuple[Any, Any]]
    state: Any
    text: list[str]
    names: set[str]
    builtins: list[tuple[dict[str, Any], set[str]]]
    inlined: set[str]
    """The digests of all code that was traced."""
    files: dict[str, str | None]
    """The digest of each module with traced code that no guard leads to."""
    operators: dict[str, str]
    """The digest of each custom operator's Python."""
    attention_kernels: tuple[bool, ...] | None

    def require_same_source(self) -> None:
        for name, known in self.files.items():
            if file_digest(sys.modules.get(name)) != known:
                raise Differs(f"the source of {name}")
        for name, known in self.operators.items():
            if operator_digest(name) != known:
                raise Differs(f"the source of the operator {name}")

    def built_guards(self, scope: Scope, namespace: dict[str, Any]) -> tuple[Any, GuardRecord]:
        from torch._dynamo.output_graph import OutputGraphCommon

        ordered = [Guard(source, create) for source, create in self.guards]
        state = replace(self.state, local_scope=scope, global_scope=namespace, _guards=ordered)
        with ExitStack() as stack:
            stack.enter_context((record := GuardRecord()).recording())
            # They are in order already, and one that fails to build is no news for a log.
            stack.enter_context(patched(Guard, "sort_key", lambda original, guard: 0))
            stack.enter_context(patched(torch._guards.log, "exception", lambda *given: None))
            stack.enter_context(patched(torch._guards.log, "error", lambda *given: None))
            try:
                return guards.CheckFunctionManager(self.code, OutputGraphCommon(state)).guard_manager, record
            except Exception:
                raise Differs("the objects that its guards lead to") from None

    def lookups(self) -> Lookups:
        lookups = Lookups()
        lookups.names = self.names
        lookups.attention_kernels = self.attention_kernels
        lookups.builtins = {id(namespace): (namespace, names) for namespace, names in self.builtins}
        return lookups

    def was_traced(self, code: CodeType) -> bool:
        return code_digest(code) in self.inlined

    def require_same_text(self, write: Callable[[], list[str]]) -> None:
        try:
            text = write()
        except Unportable as obstacle:
            raise Differs(f"that {obstacle}") from None
        if text != self.text:
            known = set(text)
            saved = set(self.text)
            changed = [
                *(line for line in self.text if line not in known),
                *(line for line in text if line not in saved),
            ]
            line = next(iter(changed), "the order of its guards")
            raise Differs(subject_of(line))


def subject_of(line: str) -> str:
    """What a guard's text is about, in the user's names."""
    if code := re.search(r"the code of (\S+)", line):
        return f"the source of {code[1]}"
    if (path := re.search(r"\b[LG]\[[^ ,]*", re.sub(r"type\(([^()]*)\)", r"\1", line))) is None:
        return line.partition(" is ")[0]
    return (
        readable_path(re.sub(r"(\.__mro__\[\d+\])?\.__dict__\['(\w+)'\]", r".\2", path[0].rstrip(")"))) or "the program"
    )


def save_trace(
    run: FunctionType,
    draws_python_random: bool,
    settings: dict[str, Any],
    record: GuardRecord,
    lookups: Lookups,
    text: list[str],
    guarded: list[Any],
    graph: GraphModule,
) -> SavedTrace:
    """``guarded``: the code objects and functions that ``text`` has fingerprints of."""
    state = record.state
    if lookups.asks_this_process:
        raise Unportable(f"it uses the result of {lookups.asks_this_process}, which may differ in another process")
    if state.torch_function_mode_stack or state.functorch_layers:
        raise Unportable("it was traced under a mode of the program's")
    sizes = {
        source: {
            name: guards.convert_to_concrete_values(values)
            for name, values in layout.items()
            if name in ("size", "stride")
        }
        for source, layout in state.input_source_to_sizes_strides.items()
    }
    state = replace(
        state, local_scope={}, global_scope={}, _guards=[], input_source_to_sizes_strides=sizes, skip_guards_check=True
    )
    return SavedTrace(
        run.__code__,
        draws_python_random,
        settings,
        [(guard.originating_source, _creator(guard)) for guard in record.guards],
        state,
        text,
        lookups.names,
        list(lookups.builtins.values()),
        {code_digest(code) for code in lookups.codes},
        _unguarded_files(lookups, guarded),
        custom_operators(graph),
        lookups.attention_kernels,
    )


def _creator(guard: Guard) -> Callable[..., None]:
    create = guard.create_fn
    if create is guards.GuardBuilder.SHAPE_ENV:
        return functools.partial(_guard_sizes, tests=list(guard.code_list or ()))
    # A tensor's guard is given the tensor itself only to spare a lookup.
    return (
        create.func
        if isinstance(create, functools.partial)
        and create.keywords.keys() == {"value"}
        and create.func.__name__ in _OF_TENSORS
        else create
    )


def _guard_sizes(builder: Any, guard: Guard, tests: list[str]) -> None:
    if tests:
        builder.add_python_lambda_leaf_guard_to_root(tests, tests, {**SYMPY_INTERP, **guards._get_closure_vars()})


def _last_line(code: CodeType) -> int:
    return max(
        [code.co_firstlineno, *(line or 0 for *_, line in code.co_lines()), *map(_last_line, nested_codes(code))]
    )


def _unguarded_files(lookups: Lookups, guarded: list[Any]) -> dict[str, str | None]:
    """Inner functions, and the pieces that repairs have cut out, lie within the lines of guarded code."""
    spans: dict[str, list[range]] = {}
    for code in {getattr(found, "__code__", found) for found in guarded if type(found) in (FunctionType, CodeType)}:
        spans.setdefault(code.co_filename, []).append(range(code.co_firstlineno, _last_line(code) + 1))
    files = {}
    for code, namespace in zip(lookups.codes, lookups.namespaces, strict=True):
        # Dynamo takes equal code from another copy of the file for the same.
        near = [*spans.get(code.co_filename, ()), *spans.get(str(namespace.get("__file__")), ())]
        is_covered = any(code.co_firstlineno in span for span in near)
        if not (is_covered or is_infrastructure(code.co_filename)):
            name = str(namespace.get("__name__"))
            files[name] = file_digest(sys.modules.get(name))
            # A file that was edited after its import says nothing about the code that runs.
            is_generated = code.co_filename.startswith("<")
            if files[name] is None or not (is_generated or definition_of(code, namespace)):
                raise Unportable(f"no file has the source of {code.co_name}")
    return files
