"""Tracing one call as one graph, without running it and without touching Dynamo's caches."""

import itertools
import linecache
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch._dynamo
from torch._dynamo import config, convert_frame, exc, guards, symbolic_convert
from torch.fx import GraphModule

from torchweld.host.dynamo.batch_of_one import LayoutReads, batches_of_one, guard_copies
from torchweld.host.dynamo.deques import bounded_deques
from torchweld.host.dynamo.distributions import Validation, validation_kept
from torchweld.host.dynamo.fingerprints import code_digest
from torchweld.host.dynamo.graphs import separate_function_outputs
from torchweld.host.dynamo.hook_guards import fewer_hook_guards
from torchweld.host.dynamo.hooks import ENTRY_FILE, Hooks, Listener, raised_by_program
from torchweld.host.dynamo.identity_guards import Identities, classes_in_closures_guarded
from torchweld.host.dynamo.key_order import KeyOrder
from torchweld.host.dynamo.lookup_guards import LookupGuards, Lookups, missing_keys_guarded
from torchweld.host.dynamo.namespace_guards import Namespaces, instance_dicts_guarded
from torchweld.host.dynamo.own_globals import own_globals
from torchweld.host.dynamo.places import Frame
from torchweld.host.dynamo.real_values import RealValues, symbol_hints
from torchweld.host.dynamo.switches import attention_kernels, fixes_attention_kernels
from torchweld.host.dynamo.values import Scope, path_reader
from torchweld.host.eager.modes import default_stance, has_global_hooks
from torchweld.host.eager.tensors import RELEASE
from torchweld.host.eager.warnings_scope import postponing
from torchweld.host.eager.warnings_scope import quiet as quiet
from torchweld.host.inductor.cuda_graphs import save_generation
from torchweld.host.patching import patched
from torchweld.internal import Signal

if TYPE_CHECKING:
    from torchweld.host.dynamo.saved_trace import GuardRecord, Reference, SavedTrace

GRAPH_NAME = "__compiled_fn"
"""How the name begins by which an entry function calls its graph."""
Compiler = Callable[[GraphModule, list[Any], list[Any]], Callable[..., Any]]
"""Takes a graph, its example inputs and its real inputs."""

_ENTRY = """\
def {name}(fn, args, kwargs, prepared, postponed):
    if not is_dynamo_compiling():
        raise Finished
    return fn(*args, **kwargs)
"""
_SETTINGS = vars(config)["_config"]
RecompileError = exc.RecompileError
RecompileLimitError = getattr(exc, "FailOnRecompileLimitHit", RecompileError)
_RAISING_AT_THE_LIMIT = ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")

_is_torch_function_enabled = torch._C._is_torch_function_enabled
_torch_function_state = getattr(torch._C, "_get_torch_function_state", lambda: None)
_set_torch_function_state = getattr(torch._C, "_set_torch_function_state", lambda state: None)
_ENABLED = getattr(getattr(torch._C, "_TorchFunctionState", None), "ENABLED", None)

_ALWAYS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "skip_nnmodule_hook_guards": False,  # Or later hooks never run: https://github.com/pytorch/pytorch/pull/98371
    "skip_fsdp_guards": False,  # Layers share variants, and a buffer may be replaced.
    "use_numpy_random_stream": True,  # Traced NumPy draws would come from torch's stream.
    # Older releases would skip a weight's guards while its dict is unchanged, and so miss that it is unfrozen.
    **({"skip_tensor_guards_with_matching_dict_tags": False} if RELEASE < (2, 13) else {}),
    "computed_lazy_constant_max_nodes": 0,  # Or a counter is first read after the repairs have stopped listening.
    "optimize_ddp": False,
    "suppress_errors": False,
    "compiled_autograd": False,
    "error_on_recompile": False,
    "record_runtime_overhead": False,
    # Each of these drops a message or prints a later value.
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "ignore_logger_methods": set(),
}


class TraceFailure(Signal):
    def __init__(self, error: BaseException, frames: tuple[Frame, ...]) -> None:
        super().__init__(str(error))
        self.error = error
        self.frames = frames


class _Origin(NamedTuple):
    record: "GuardRecord"
    lookups: Lookups
    settings: dict[str, Any]
    pinned: list[Any]


@dataclass
class Captured:
    """Dynamo's rewritten entry function and its guards. Only torchweld holds them."""

    run: FunctionType
    fits: Callable[[Scope], bool]
    draws_python_random: bool
    _guards: Any
    _lookups: LookupGuards
    _pinned: list[Any]
    _origin: "_Origin | None" = None
    text: list[str] = field(default_factory=list)
    """Of its guards, once it has been saved."""
    _retire: Callable[[], None] | None = None

    def save(self, graph: GraphModule) -> "tuple[SavedTrace, dict[int, Reference], set[int]]":
        """For a trace that was made with ``may_be_saved``. See ``references`` for the last two."""
        from torchweld.host.dynamo.saved_trace import references, save_trace

        assert self._origin is not None
        record, lookups, settings, pinned = self._origin
        traced = set(map(code_digest, lookups.codes))
        self.text = record.text(pinned, self._lookups, lookups.names, lambda code: code_digest(code) in traced)
        guarded = [*pinned, *self._lookups.methods(), *record.values]
        saved = save_trace(self.run, self.draws_python_random, settings, record, lookups, self.text, guarded, graph)
        return saved, *references(record)

    def forget_the_call(self) -> None:
        self._origin = None

    def why_not(self, scope: Scope) -> str | None:
        """The first guard that a call fails."""
        state = _torch_function_state()
        try:
            parts = getattr(self._guards.check_verbose(scope), "verbose_code_parts", None)
        finally:
            _set_torch_function_state(state)
        if not parts:
            return self._lookups.failure()
        # All tests of symbolic sizes are one guard, which names them all when any fails.
        return str(next((part for part in parts if len(parts) > 1 and self._is_false(part, scope)), parts[0]))

    def _is_false(self, test: str, scope: Scope) -> bool:
        with suppress(Exception):
            return path_reader(test.partition("  #")[0], self.run.__globals__)(scope) is False
        return False

    def on_stale(self, retire: Callable[[], None]) -> None:
        """A guard on an object's id means nothing once that object has died. ``retire`` replaces an earlier one."""
        is_watching = self._retire is not None
        self._retire = retire

        def died(_: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            # By then Python has emptied the modules that ``retire`` needs.
            if not is_finalizing() and self._retire is not None:
                self._retire()

        for position, found in () if is_watching else enumerate(self._pinned):
            with suppress(TypeError):
                self._pinned[position] = weakref.ref(found, died)


class _Finished(BaseException):
    """Leaves the entry function before its first instruction."""


_backends: list[Callable[..., Any]] = []


def torchweld_backend(graph: GraphModule, examples: list[Any]) -> Any:
    """Dynamo keeps every backend that it has seen, so it sees only this one, which holds no call."""
    return _backends[-1](graph, examples)


class Tracer:
    """Traces the calls of one region. Sizes that differ from one trace to the next become symbolic."""

    _serial = itertools.count()

    def __init__(self, dynamic: bool | None, may_be_saved: bool = False) -> None:
        self._dynamic = dynamic
        self._may_be_saved = may_be_saved
        self._name = f"entry_{next(self._serial)}"
        self._seen_sizes: dict[str, Any] = {}
        self.fixed_floats: set[str] = set()
        weakref.finalize(self, _forget_sizes, self._name)

    def trace(
        self,
        scope: Scope,
        listeners: Callable[[], list[Listener]],
        real_values: RealValues,
        compiler: Compiler,
        settings: Mapping[str, Any],
    ) -> Captured:
        entry = self._entry()
        lookups = Lookups()

        def all_listeners() -> list[Listener]:
            nonlocal lookups
            lookups = Lookups()
            return [lookups, Namespaces(), Identities(), Validation(), KeyOrder(), LayoutReads(), *listeners()]

        hooks = Hooks(all_listeners, real_values, scope)
        pinned: list[Any] = []
        outcome: list[Any] = []

        restore_generation = save_generation()
        kernels = attention_kernels()

        def backend(graph: GraphModule, examples: list[Any]) -> Callable[..., Any]:
            real_values.close()
            restore_generation()
            if (2, 11) <= RELEASE < (2, 13):
                separate_function_outputs(graph)
            if fixes_attention_kernels(graph, lookups.names):
                lookups.attention_kernels = kernels
            guard_copies(graph, hooks.root.output.shape_env)
            hints = {**_unbacked_sizes(graph, examples), **symbol_hints(hooks.root.output.shape_env)}
            return compiler(graph, examples, [_concrete(example, hints) for example in examples])

        def convert(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
            if code is not entry.__code__:
                return original(code, *args, **kwargs)
            # Releases that keep the seen sizes on the code object would lose them with it.
            state = kwargs.get("frame_state", {})
            state.update(self._seen_sizes)
            try:
                result = original(code, *args, **kwargs)
                outcome.append(getattr(result, "guarded_code", result))
            except Exception as error:
                outcome.append(error)
            self._seen_sizes = {name: value for name, value in state.items() if name != "_id"}
            raise _Finished

        record = None
        with ExitStack() as stack:
            stack.callback(real_values.close)
            stack.callback(restore_generation)
            backend_warnings = stack.enter_context(postponing())
            stack.enter_context(quiet())
            stack.enter_context(default_stance())
            stack.enter_context(missing_keys_guarded())
            stack.enter_context(instance_dicts_guarded())
            stack.enter_context(classes_in_closures_guarded())
            stack.enter_context(validation_kept())
            stack.enter_context(bounded_deques())
            stack.enter_context(own_globals())
            stack.enter_context(_failed_reprs_released())
            stack.enter_context(_building_guards(settings, pinned))
            if self._may_be_saved:
                from torchweld.host.dynamo.saved_trace import GuardRecord

                stack.enter_context((record := GuardRecord()).recording())
            stack.enter_context(own_fixed_floats(self.fixed_floats))
            stack.enter_context(batches_of_one())
            stack.enter_context(hooks.installed())
            stack.enter_context(patched(convert_frame, "_compile", convert))
            stack.enter_context(patched(convert_frame, "has_tensor_in_frame", lambda original, frame: True))
            stack.enter_context(suppress(_Finished))
            _backends.append(backend)
            stack.callback(_backends.pop)
            torch._dynamo.optimize(torchweld_backend, nopython=True, dynamic=self._dynamic)(entry)(**scope)
        result = outcome.pop() if outcome else None
        if result is None or isinstance(result, Exception):
            frames = hooks.raised_at if result and raised_by_program(result) else hooks.failed_at
            raise TraceFailure(result or RuntimeError("Dynamo found nothing to compile"), frames or ())
        manager = result.guard_manager if hasattr(result, "guard_manager") else result.check_fn
        namespace = entry.__globals__
        # The graph is wrapped to keep Dynamo's frame hook out, which is off for the whole call already.
        for name in [name for name in namespace if name.startswith(GRAPH_NAME)]:
            namespace[name] = getattr(namespace[name], "_torchdynamo_orig_callable", namespace[name])
        run = FunctionType(result.code, namespace)
        draws = bool(hooks.root.output.random_calls)
        traced = set(map(id, lookups.codes))
        captured = _captured(
            run, draws, manager, LookupGuards(lookups, pinned, lambda code: id(code) in traced), pinned
        )
        captured._origin = None if record is None else _Origin(record, lookups, dict(settings), pinned)
        for show in backend_warnings:
            show()
        return captured

    def _entry(self) -> FunctionType:
        text = _ENTRY.format(name=self._name)
        linecache.cache[ENTRY_FILE] = (len(text), None, text.splitlines(keepends=True), ENTRY_FILE)
        namespace: dict[str, Any] = {"is_dynamo_compiling": torch.compiler.is_dynamo_compiling, "Finished": _Finished}
        # Older releases rebuild a dict subclass with code that reads this global.
        namespace["torch"] = torch
        exec(compile(text, ENTRY_FILE, "exec"), namespace)
        return namespace.pop(self._name)


def rebound(saved: "SavedTrace", scope: Scope, namespace: dict[str, Any]) -> Captured:
    """With guards on the objects that ``scope`` leads to. Raises ``Differs`` unless the trace is right for them."""
    from torchweld.host.dynamo.saved_trace import Differs, subject_of

    pinned: list[Any] = []
    with _building_guards(saved.settings, pinned):
        manager, record = saved.built_guards(scope, namespace)
    lookup_guards = LookupGuards(saved.lookups(), pinned, saved.was_traced)
    saved.require_same_text(lambda: record.text(pinned, lookup_guards, saved.names, saved.was_traced))
    captured = _captured(FunctionType(saved.code, namespace), saved.draws_python_random, manager, lookup_guards, pinned)
    with suppress(Exception):
        if captured.fits(scope):
            return captured
    raise Differs(subject_of(captured.why_not(scope) or "a guard"))


def _captured(run: FunctionType, draws: bool, manager: Any, lookup_guards: LookupGuards, pinned: list[Any]) -> Captured:
    fits = _all_guards(manager.root.check, lookup_guards.failure)
    return Captured(run, fits, draws, manager, lookup_guards, [*pinned, *lookup_guards.methods()])


@contextmanager
def _building_guards(settings: Mapping[str, Any], pinned: list[Any]) -> Iterator[None]:
    """``pinned`` receives each object whose id a guard holds."""

    def pin(original: Any, manager: Any, found: Any, *rest: Any) -> Any:
        pinned.append(found)
        return id(found)

    with _without_unread_logs(), fewer_hook_guards(), config.patch(supported({**_ALWAYS, **settings})):  # noqa: SIM117
        with patched(guards.CheckFunctionManager, "id_ref", pin):
            yield


def supported(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Dynamo's settings that this release has. ``requirements`` reports one that it should have."""
    return {name: value for name, value in settings.items() if name in _SETTINGS}


def default_backend() -> Any:
    return getattr(torch.compiler, "get_default_backend", lambda: "inductor")()


def recompile_limit_setting() -> int:
    limits = (getattr(config, name) for name in ("recompile_limit", "cache_size_limit") if name in _SETTINGS)
    return int(next(limits, 8))


def raises_on_recompile() -> bool:
    return bool(config.error_on_recompile)


def raises_at_recompile_limit() -> bool:
    return any(getattr(config, name) for name in _RAISING_AT_THE_LIMIT if name in _SETTINGS)


def wants_compiled_autograd() -> bool:
    return bool(config.compiled_autograd)


def can_trace() -> bool:
    """False where Dynamo is switched off, or busy with another trace on this thread.

    False also under a global module hook. A graph is itself a module, so the hook would see and change its results.
    """
    is_off = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return not (is_off or torch._guards.TracingContext.try_get() or has_global_hooks())


def _all_guards(check: Callable[[Scope], bool], lookup_failure: Callable[[], str | None]) -> Callable[[Scope], bool]:
    """Dynamo's guards turn ``__torch_function__`` off, and leave it off for the thread if one of them raises.

    See https://github.com/pytorch/pytorch/pull/197049
    """

    def fits(scope: Scope) -> bool:
        # Reading the state itself makes an enum object, which takes far longer.
        state = _ENABLED if _is_torch_function_enabled() else _torch_function_state()
        try:
            return check(scope) and lookup_failure() is None
        except BaseException:
            _set_torch_function_state(state)
            raise

    return fits


def _unbacked_sizes(graph: GraphModule, examples: list[Any]) -> dict[Any, int]:
    """Dynamo keeps no value for a size that is marked unbacked, but the input that has it is at hand."""
    sizes = {}
    for node, real in zip((node for node in graph.graph.nodes if node.op == "placeholder"), examples, strict=False):
        fake = node.meta.get("example_value")
        if isinstance(fake, torch.Tensor) and fake.layout is torch.strided and not fake.is_nested:
            for symbolic, size in zip((*fake.shape, *fake.stride()), (*real.shape, *real.stride()), strict=True):
                if isinstance(symbolic, torch.SymInt) and symbolic.node._expr.is_Symbol and type(size) is int:
                    sizes[symbolic.node._expr] = size
    return sizes


def _concrete(example: Any, hints: dict[Any, Any]) -> Any:
    if isinstance(example, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return example.node.pytype(example.node.expr.xreplace(hints))
    return example


@contextmanager
def own_fixed_floats(names: set[str]) -> Iterator[None]:
    """torch remembers, by name and for the whole process, which floats it specialized. Our entries share names."""
    state: Any = getattr(symbolic_convert, "TensorifyState", None)
    if not hasattr(state, "force_specializations"):
        yield
        return
    others = state.force_specializations
    state.force_specializations = names
    try:
        yield
    finally:
        state.force_specializations = others


def _failed_reprs_released() -> AbstractContextManager[None]:
    """A tensor's ``repr`` keeps a guard on the thread's dispatch keys in a local variable.

    Where it raises, as it can for Dynamo's error messages under ``jacfwd``, the traceback keeps that guard alive. When
    it is collected later, it puts back the keys of the trace, and so switches autograd off in the user's code.
    """

    def describe(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    return patched(torch._tensor_str, "_str", describe)


@contextmanager
def _without_unread_logs() -> Iterator[None]:
    """Dynamo prepares some messages whether or not they are shown, which takes a fifth of a small trace."""
    with ExitStack() as stack:
        if "TORCH_LOGS" not in os.environ and "TORCH_TRACE" not in os.environ:
            # It flushes the processor's caches to time the guards.
            stack.enter_context(patched(guards, "profile_guard_manager", lambda *given: 0.0))
            stack.enter_context(patched(symbolic_convert, "get_funcname", lambda *given: None))
            if getattr(config, "side_effect_replay_policy", None) == "info":
                stack.enter_context(config.patch(side_effect_replay_policy="silent"))
        yield


def _forget_sizes(name: str) -> None:
    states = getattr(getattr(torch._dynamo, "pgo", None), "_CODE_STATE", None) or {}
    for key in [key for key in list(states) if key.name == name and key.filename == ENTRY_FILE]:
        states.pop(key, None)
