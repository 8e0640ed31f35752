"""What ``torchweld.compile`` returns: a function for a function, and a module for a module."""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchweld.compiled_classes import compiled_class, generates, original_class
from torchweld.host import requirements
from torchweld.host.dynamo.outer_compiler import never_a_root_frame, take_over_from
from torchweld.host.eager.modes import compiled_call, set_frame_hook
from torchweld.lifecycle.program import Program
from torchweld.runtime.calls import Args, Function, Kwargs
from torchweld.settings import Settings

_PREFIX = "_orig_mod."
_PROGRAM = "_torchweld_program"
_set_class = vars(object)["__class__"].__set__


def name_of(program: Any) -> str:
    target = getattr(program, "__self__", None)
    if isinstance(target, torch.nn.Module):
        return f"{type(target).__name__}.{program.__name__}".removesuffix("._call_impl")
    named = program if hasattr(program, "__qualname__") else getattr(program, "func", type(program))
    return str(getattr(named, "__qualname__", type(program).__name__)).replace(".<locals>", "")


def _new_program(name: str, settings: Settings) -> Program:
    program = Program(name, settings)
    if reason := requirements.why_unusable(settings.backend.asks_for_cuda_graphs):
        program.disabled = True
        warnings.warn(f"torchweld runs {name} in eager, as {reason}", RuntimeWarning, stacklevel=2)
    if note := reason or requirements.what_is_lost():
        program.context.ledger.note(note)
    return program


def weld_function(function: Function, settings: Settings, earlier: Program | None = None) -> Function:
    program = earlier or _new_program(name_of(function), settings)

    @functools.wraps(function, updated=())
    def welded(*args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return program.call(function, args, kwargs)

    attributes = {} if isinstance(function, type) else getattr(function, "__dict__", {})
    for name, value in attributes.items():
        # Dynamo's marks tell how to treat the function itself.
        if not name.startswith("_torchdynamo"):
            vars(welded).setdefault(name, value)
    setattr(welded, _PROGRAM, (program, weakref.ref(welded)))
    return welded


class _Method(property):
    """On the class it is the original's function, which ``torch.fx`` traces."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None and owner is not None and original_class(owner) is not owner:
            return original_class(owner).forward
        return super().__get__(instance, owner)


class WeldedModule:
    """Mixed in ahead of a module's class. The instance shares the original's ``__dict__``.

    So parameters, hooks and ``state_dict`` keys are the original's own, and inherited methods such as
    ``generate()`` reach the compiled call through ``self``, while the original stays as it was.
    """

    __slots__ = ()
    _torchweld_original: Any
    _torchweld_program: "Program | _Reach"
    _torchweld_forward: Function | None

    def __init_subclass__(cls, **options: object) -> None:
        """Libraries that register their subclasses must not hear of this one."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self._torchweld_forward is not None:
            if is_dynamo_compiling():
                return torch.nn.Module.__call__(self, *args, **kwargs)
            outer = set_frame_hook(None)
            try:
                if outer and not take_over_from(outer):
                    set_frame_hook(outer)
                return torch.nn.Module.__call__(self, *args, **kwargs)
            finally:
                set_frame_hook(outer)
        if is_dynamo_compiling():
            return self._torchweld_original(*args, **kwargs)
        return self._torchweld_program.call(self._torchweld_original, args, kwargs)

    @property
    def _orig_mod(self) -> object:
        """Hidden while one of the module's own methods runs. Under ``torch.compile`` those get the original as
        ``self``, and code that finds this attribute expects a prefix on the keys of ``state_dict()``."""
        frame = None if is_dynamo_compiling() else inspect.currentframe()
        while frame is not None:
            is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_globals is not globals()
            if is_method and frame.f_locals.get("self") is self:
                raise AttributeError("_orig_mod")
            frame = frame.f_back
        return self._torchweld_original

    @_Method
    def forward(self) -> Function:
        if self._torchweld_forward is not None:
            return self._torchweld_forward
        original = self._torchweld_original.forward
        if is_dynamo_compiling() or _is_a_submodules_view(self):
            return original
        program = self._torchweld_program

        def forward(module: object, /, *args: object, **kwargs: object) -> object:
            return program.call(original, args, kwargs)

        # Callers read a model's signature to learn which inputs it takes.
        if isinstance(original, MethodType):
            return MethodType(functools.wraps(original.__func__, updated=())(forward), self)
        return functools.wraps(original, updated=())(functools.partial(forward, self))

    @property
    def get_compiled_call(self) -> Function:
        """A model that compiles its own call on request, as transformers' do in ``generate()``, gets this one."""
        self._torchweld_original.get_compiled_call  # noqa: B018  It raises for any other module.
        return lambda *args, **kwargs: self.__call__

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        """A replica is made for one call, on a thread of its own, so it runs eager."""
        return self._torchweld_original._replicate_for_data_parallel()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._torchweld_original)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_torchweld_") or name == "_orig_mod":
            return super().__getattr__(name)  # type: ignore[misc]
        if is_dynamo_compiling():
            return getattr(self._torchweld_original, name)
        self._torchweld_follow_class()
        found = getattr(self._torchweld_original, name)
        reach = self._torchweld_program
        if generates(name) and type(found) is MethodType and isinstance(found.__self__, torch.nn.Module):
            # A wrapper passes the look-up on to the model inside it.
            inner = self._torchweld_generating()._torchweld_program.view_of(found.__self__)
            return getattr(inner, name) if getattr(type(found.__self__), name, None) is found.__func__ else found
        return reach.view_of(found) if type(reach) is _Reach else found

    def _torchweld_generating(self) -> Any:
        """The ``self`` of ``generate()``."""
        program = self._torchweld_program
        if is_dynamo_compiling() or (isinstance(program, _Reach) and program.generates):
            return self
        if isinstance(program, _Reach):
            reach = replace(program, generates=True)
        else:
            reach = _Reach(self, weakref.WeakValueDictionary(), generates=True)
        view = reach.views[id(self._torchweld_original)] = _view(self._torchweld_original, reach)
        object.__setattr__(view, "_torchweld_forward", self._torchweld_forward)
        return view

    def _torchweld_follow_class(self) -> None:
        """A parametrization, or sharding, gives the original a new class."""
        if (current := type(self._torchweld_original)) is not original_class(type(self)):
            # It fails where the class has slots, and ``__getattr__`` still finds the new members.
            with suppress(TypeError):
                _set_class(self, compiled_class(current, WeldedModule))

    # Hooks are handed the original, and must find it in a table that was made from the compiled module.

    def __eq__(self, other: object) -> bool:
        return self._torchweld_original == (other._torchweld_original if isinstance(other, WeldedModule) else other)

    def __hash__(self) -> int:
        return hash(self._torchweld_original)

    def named_modules(self, *args: object, **kwargs: object) -> Iterator[tuple[str, torch.nn.Module]]:
        return self._torchweld_original.named_modules(*args, **kwargs)

    def apply(self, *args: object, **kwargs: object) -> object:
        result = self._torchweld_original.apply(*args, **kwargs)
        return self if result is self._torchweld_original else result

    def __setattr__(self, name: str, value: Any) -> None:
        # A wrapper round this forward, put on the original, would call itself.
        if name == "forward" and not _is_a_submodules_view(self):
            self._torchweld_set_forward(value)
        elif name == "__class__":
            self._torchweld_original.__class__ = original_class(value)
            self._torchweld_follow_class()
        else:
            setattr(self._torchweld_original, name, _without_views(value))

    def __delattr__(self, name: str) -> None:
        if name == "forward" and not _is_a_submodules_view(self):
            self._torchweld_set_forward(None)
        else:
            delattr(self._torchweld_original, name)

    def _torchweld_set_forward(self, forward: Function | None) -> None:
        object.__setattr__(self, "_torchweld_forward", forward)
        if isinstance(self._torchweld_program, _Reach):
            self._torchweld_program.compiled._torchweld_set_forward(forward)

    def _load_from_state_dict(self, state: dict[str, object], prefix: str, *rest: object, **options: object) -> None:
        for key in [key for key in state if key.startswith(prefix + _PREFIX)]:
            state[prefix + key.removeprefix(prefix + _PREFIX)] = state.pop(key)
        self._torchweld_original._load_from_state_dict(state, prefix, *rest, **options)

    def load_state_dict(self, state_dict: Mapping[str, object], *args: object, **kwargs: object) -> object:
        renamed = copy.copy(state_dict)
        if any(key.startswith(_PREFIX) for key in state_dict):
            renamed = dict(state_dict) if not isinstance(renamed, dict) else renamed
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(renamed, _PREFIX)
        return self._torchweld_original.load_state_dict(renamed, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Function, Args]:
        return weld_module, (self._torchweld_original, self._torchweld_program.settings)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """What ``torch.jit.script`` takes in this module's place."""
        return self._torchweld_original

    def __copy__(self) -> torch.nn.Module:
        return weld_module(copy.copy(self._torchweld_original), self._torchweld_program.settings)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.nn.Module:
        return weld_module(copy.deepcopy(self._torchweld_original, memo), self._torchweld_program.settings)


never_a_root_frame(WeldedModule.__call__)


@dataclass(frozen=True)
class _Reach:
    """Stands for the program in a view: a compiled module whose submodules, when looked up, are views too.

    Only ``generate()`` is given one. So an encoder that it calls directly is compiled, and no module is changed.
    """

    compiled: Any
    views: "weakref.WeakValueDictionary[int, Any]"
    """One for each module, so that ``is`` gives what it gives in eager."""
    kind: str | None = None
    """The name of a submodule's class. None in the view of the compiled module itself."""
    generates: bool = False
    kept: list[Any] = field(default_factory=list)
    """The views that were made through this one. They last as long as it does, as submodules would."""

    @property
    def root(self) -> Program:
        return self.compiled._torchweld_program

    @property
    def settings(self) -> Settings:
        return self.root.settings

    def call(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        root = self.root
        program = root if self.kind is None else root.submodules.program_for(self.kind, self.generates)
        return program.call(fn, args, kwargs)

    def view_of(self, found: Any) -> Any:
        """Anything else stands for itself: torch's own layers and containers, and what is compiled or scripted."""
        kind = type(found)
        if not issubclass(kind, torch.nn.Module) or kind.__module__.startswith("torch.") or program_of(found):
            return found
        if (view := self.views.get(id(found))) is not None:
            return view
        if next(found.children(), None) is None or compiled_call(found) is not None:
            return found
        try:
            view = self.views[id(found)] = _view(found, _Reach(self.compiled, self.views, kind.__name__))
        except TypeError:
            # Its class allows no subclass.
            return found
        self.kept.append(view)
        return view


def _is_a_submodules_view(value: Any) -> bool:
    return issubclass(type(value), WeldedModule) and getattr(value._torchweld_program, "kind", None) is not None


def _without_views(value: Any) -> Any:
    """What ``generate()`` stores on a module must not lead the original into compiled code."""
    if type(value) is MethodType and _is_a_submodules_view(value.__self__):
        return MethodType(value.__func__, unwelded(value.__self__))
    return value._torchweld_original if _is_a_submodules_view(value) else value


def weld_module(module: torch.nn.Module, settings: Settings, earlier: Program | None = None) -> torch.nn.Module:
    """Pickles of compiled modules name this function."""
    return _view(module, earlier or _new_program(type(module).__name__, settings))


def _view(module: torch.nn.Module, program: Program | _Reach) -> Any:
    welded: Any = object.__new__(compiled_class(type(module), WeldedModule))
    object.__setattr__(welded, "__dict__", module.__dict__)
    object.__setattr__(welded, "_torchweld_original", module)
    object.__setattr__(welded, _PROGRAM, program)
    object.__setattr__(welded, "_torchweld_forward", None)
    return welded


def program_of(compiled: object) -> Program | None:
    if isinstance(compiled, WeldedModule):
        own = compiled._torchweld_program
        return own.root if isinstance(own, _Reach) else own
    if isinstance(compiled, torch.nn.Module):
        call = getattr(compiled, "_compiled_call_impl", None) or vars(compiled).get("forward")
        return program_of(call) or program_of(type(compiled))
    if isinstance(compiled, type):
        compiled = vars(compiled).get("__call__")
    program, _ = getattr(getattr(compiled, "__func__", compiled), "__dict__", {}).get(_PROGRAM, (None, None))
    return program


def unwelded(compiled: Any) -> Any:
    if isinstance(compiled, WeldedModule):
        return compiled._torchweld_original
    # functools.wraps copies the mark on to other decorators' wrappers.
    _, wrapper = getattr(compiled, "__dict__", {}).get(_PROGRAM, (None, None))
    return compiled.__wrapped__ if wrapper is not None and wrapper() is compiled else compiled
