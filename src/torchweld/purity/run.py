"""A run of a piece that is stopped before it can have an effect.

One rehearsal shows one path, and the next call may take another. So nothing is concluded from a rehearsal. The piece
and each Python function that it calls run as checked copies (``source/checked.py``) on every call, and ask this object
before each call, store and look-up. It lets them store to what they have made, call what ``known_calls.py`` lists,
and draw from generators that it has saved. Anything else stops the run while there is still nothing to undo.

Taken on trust: that an operator or conversion of the program's own classes, such as ``==`` or ``str``, has no effect if
its own code stores nothing, and that reading an attribute of an object of Python's, NumPy's or torch's has none.
"""

import builtins
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import torch

from torchweld.host.eager.modes import uncompiled
from torchweld.purity import reach
from torchweld.purity.functions import CACHED, checked, is_checked, is_in_cache
from torchweld.purity.known_calls import (
    KNOWN_PACKAGES,
    Effect,
    effect_of,
    is_the_programs,
    may_call_its_arguments,
    name_of,
    receiver_of,
)
from torchweld.purity.operating import Operating
from torchweld.purity.reach import ATOMS, CONTAINERS

_MAKES_A_CONTEXT = contextlib.contextmanager(iter).__code__
_ONLY_STORE = ("list.append", "set.add", "setattr", "__setattr__", ".setdefault")
_ITERATE_PURELY = ("os", "collections", "collections.abc", "enum", "torch._tensor", "torch.nn.modules.container")


class PureRun(Operating):
    @functools.cached_property
    def _callbacks(self) -> dict[int, tuple[Any, Any]]:
        """Each stand-in for a callback, by its id, with the callback."""
        return {}

    def result_of(self, piece: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Raises ``Stopped``, or what the piece raises."""
        try:
            result = self.call(piece, *map(self.outside, inputs))
        except Exception:
            if self.stopped is None:
                raise
        if self.stopped is not None:
            raise self.stopped
        self._look_for_torchs_draws()
        if type(result) not in ATOMS:
            self._require_finished(result)
        return result

    def _require_finished(self, result: Any) -> None:
        attributes = getattr(result, "__dict__", {}).values() if id(result) in self._made else ()
        for part in reach.with_contents([result, *attributes]) or ():
            is_ours = id(part) in self._callbacks or (type(part) is FunctionType and is_checked(part.__code__))
            if is_ours or (id(part) in self._made and hasattr(type(part), "__next__")):
                self.stop(f"it gives a {type(part).__name__} that would run later")

    # Looking up

    def attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind in ATOMS or kind is torch.Tensor or kind in CONTAINERS or reach.is_array(owner):
            value = getattr(owner, name)
            return self.outside(value) if name == "grad" or name in getattr(owner, "__dict__", ()) else value
        if issubclass(kind, ModuleType):
            self._require_current_globals((name,))
            return self.outside(getattr(owner, name))
        value = self._through_python(self.outside(owner), name)
        is_own = id(owner) in self._made and name in getattr(owner, "__dict__", ())
        return value if is_own else self.outside(value)

    def _through_python(self, owner: Any, name: str) -> Any:
        """As ``getattr``, with the program's own getters run as checked copies."""
        kind = type(owner)
        getter: Any = kind.__getattribute__
        if is_the_programs(getter):
            return self.call(getter, owner, name)
        classes = owner.__self_class__.__mro__ if kind is super else kind.__mro__
        member = next((vars(cls)[name] for cls in classes if name in vars(cls)), None)
        if isinstance(member, functools.cached_property) and name not in getattr(owner, "__dict__", ()):
            self.stop(f"it fills the cached property {name}", is_set_up=True)
        is_a_property = isinstance(member, property) and is_the_programs(member.fget)
        if kind is super and is_a_property:
            self.stop("it reads a property through super()")
        try:
            if is_a_property:
                return self.call(member.fget, owner)  # type: ignore[union-attr]
            if is_the_programs(get := getattr(type(member), "__get__", None)) and kind is not super:
                return self.call(get, member, owner, kind)
            return getter(owner, name)
        except AttributeError:
            if (fallback := getattr(kind, "__getattr__", None)) is None:
                raise
        return self.call(fallback, owner, name) if is_the_programs(fallback) else fallback(owner, name)

    def item(self, container: Any, key: Any) -> Any:
        kind = type(container)
        if kind in ATOMS or kind is torch.Tensor or reach.is_array(container):
            return container[key]
        if issubclass(kind, dict) and hasattr(kind, "__missing__") and key not in container:
            self.own(container)
        getter = getattr(kind, "__getitem__", None)
        if is_the_programs(getter) and not self._is_opaque(getter):
            return self.call(getter, container, key)
        value = container[key]
        if type(key) is slice or issubclass(kind, torch.Tensor):
            return self.computed(value)
        return value if id(container) in self._made else self.outside(value)

    def iterable(self, value: Any) -> Any:
        if type(value) not in CONTAINERS:
            self._require_unspent(value)
            if is_the_programs(start := getattr(type(value), "__iter__", None)):
                return self.iterable(self.call(start, value))
            self._require_plain_iteration(value)
        return value

    def _require_plain_iteration(self, value: Any) -> None:
        method = getattr(type(value), "__iter__", None) or getattr(type(value), "__getitem__", None)
        if type(method) is FunctionType and method.__module__ not in _ITERATE_PURELY and not self._is_opaque(method):
            self.stop(f"it iterates over a {type(value).__name__}, which may have effects")

    # Calling

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(callee)
        if kind is FunctionType and is_checked(callee.__code__):
            return self._started(callee(*args, **kwargs))
        if kind is functools.partial:
            given = map(self.outside, callee.args)
            named = {name: self.outside(value) for name, value in callee.keywords.items()}
            return self.call(self.outside(callee.func), *given, *args, **{**named, **kwargs})
        if kind is CACHED:
            return self._cached(callee, args, kwargs)
        if callee is builtins.getattr or callee is builtins.hasattr:
            return self._asking(callee, *args)
        if kind is FunctionType and callee.__code__ is _MAKES_A_CONTEXT:
            steps = functools.partial(self.call, callee.__wrapped__)
            return self.made(contextlib.contextmanager(steps)(*args, **kwargs))
        name = name_of(callee)
        if (effect := effect_of(name)) is not Effect.UNKNOWN:
            return self._known(effect, callee, name, args, kwargs)
        if kind is MethodType:
            return self.call(callee.__func__, self.outside(callee.__self__), *args, **kwargs)
        if kind is FunctionType and (inner := uncompiled(callee)) is not callee:
            return self.call(inner, *args, **kwargs)
        if kind is FunctionType and not self._is_opaque(callee):
            return self._started(self._checked_copy(callee)(*args, **kwargs))
        if isinstance(callee, type) and not self._is_opaque(callee.__init__):  # type: ignore[misc]
            return self._construct(callee, name, args, kwargs)
        if kind is not FunctionType and type(kind.__call__) is FunctionType:
            return self.call(kind.__call__, callee, *args, **kwargs)
        if name.endswith((".__getattribute__", ".__get__")) and name.startswith("builtins."):
            return self.outside(callee(*args, **kwargs))
        if name.partition(".")[0] in KNOWN_PACKAGES or f"_{name.partition('.')[0]}" in KNOWN_PACKAGES:
            self.stop(f"it calls {name.removeprefix('builtins.')}, which may have effects")
        return self._foreign(callee, name, args, kwargs)

    def _started(self, result: Any) -> Any:
        is_checked_generator = type(result) is GeneratorType and is_checked(result.gi_code)
        return self.made(result) if is_checked_generator else result

    def _checked_copy(self, function: FunctionType) -> FunctionType:
        found = checked(function)
        if found.code is None:
            self.stop(f"it calls {function.__qualname__}, whose source cannot be checked")
        self._require_current_globals(found.global_names)
        for value in (*(function.__closure__ or ()), *(function.__defaults__ or ())):
            self.outside(value)
        for value in (function.__kwdefaults__ or {}).values():
            self.outside(value)
        return found.bound(function, self)

    def _is_opaque(self, function: Any) -> bool:
        """Whether a Python function is to be treated as native code is."""
        return False

    def _foreign(self, callee: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.stop(f"it calls {name}, which may have effects")

    def _asking(self, question: Any, owner: Any, name: str, *default: Any) -> Any:
        try:
            value = self.attribute(owner, name)
        except AttributeError:
            if question is builtins.hasattr:
                return False
            if not default:
                raise
            return default[0]
        return True if question is builtins.hasattr else value

    def _cached(self, cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_in_cache(cached, args, kwargs):
            self.stop(f"it fills the cache of {getattr(cached, '__name__', 'a function')}", is_set_up=True)
        return self.outside(cached(*args, **kwargs))

    def _construct(self, cls: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields") and not is_the_programs(cls.__new__)
        if is_named_tuple or issubclass(cls, enum.Enum):
            return cls(*args, **kwargs)
        if issubclass(cls, BaseException) and type(cls.__init__) is not FunctionType:
            return cls(*args, **kwargs)
        if type(type(cls).__call__) is FunctionType or cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
            if name.partition(".")[0] in KNOWN_PACKAGES or type(cls.__init__) is FunctionType:
                self.stop(f"it makes a {cls.__name__}, which may have effects")
            return self.made(self._foreign(cls, name, args, kwargs))
        if _only_stores_its_fields(cls) or cls.__init__ is object.__init__:
            return self.made(cls(*args, **kwargs))
        instance = self.made(object.__new__(cls))
        self.call(cls.__init__, instance, *args, **kwargs)
        return instance

    def _known(self, effect: Effect, callee: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if effect is Effect.FOREIGN:
            return self._foreign(callee, name, args, kwargs)
        receiver = receiver_of(callee)
        if receiver is not None and not reach.has_memory(receiver):
            self.outside(receiver)
        if effect is Effect.LOOKS:
            return callee(*args, **kwargs)
        if effect is Effect.DRAWS:
            self._before_draw(args[0] if receiver is None else receiver)
        elif effect is Effect.SHUFFLES:
            if receiver is None or len(args) != 1 or not (type(args[0]) is list or reach.is_array(args[0])):
                self.stop("it shuffles what may have effects")
            self.own(args[0])
            self._before_draw(receiver)
        elif effect is Effect.WRITES:
            first = args[0] if receiver is None else receiver
            for target in first if "._foreach_" in name else [first]:
                self.own(target)
        if name.startswith(("torch.", "numpy.")):
            self._before_operator(callee, name, args if receiver is None else (receiver, *args), kwargs)
        elif effect is Effect.BUILDS and not (args or kwargs) and name.startswith("random."):
            self.stop("it seeds a generator by chance")
        if name.endswith(_ONLY_STORE):
            return callee(*args, **kwargs)
        if may_call_its_arguments(name):
            result = self._given_checked_arguments(callee, args, kwargs)
        else:
            result = callee(*map(self._iterated, args), **kwargs)
        return self.made(result) if effect is Effect.BUILDS and type(result) not in ATOMS else result

    def _given_checked_arguments(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = callee(*map(self._argument, args), **{name: self._argument(value) for name, value in kwargs.items()})
        if self._callbacks and type(result).__dictoffset__ and not callable(result):
            # A result that keeps a callback, as a block mask does, is given the program's own.
            kept = {name: self._callbacks.get(id(value)) for name, value in vars(result).items()}
            vars(result).update({name: pair[1] for name, pair in kept.items() if pair})
            self.made(result)
        return result

    def _iterated(self, value: Any) -> Any:
        """For a function that may iterate over its argument."""
        if type(value) not in ATOMS and type(value) not in CONTAINERS and not reach.has_memory(value):
            self._require_unspent(value)
            self._require_plain_iteration(value)
        return value

    def _argument(self, value: Any) -> Any:
        """For a function that may also call it."""
        kind = type(value)
        if not callable(self._iterated(value)):
            return value
        if kind is FunctionType and is_checked(value.__code__):
            return value
        if isinstance(value, type) and str(value.__module__).partition(".")[0] in KNOWN_PACKAGES:
            return value
        if kind is FunctionType and effect_of(name_of(value)) is Effect.UNKNOWN and not self._is_opaque(value):
            callback: Any = self._checked_copy(value)
        elif hasattr(value, "__name__") or kind is functools.partial:
            callback = functools.partial(self.call, value)
        else:
            self.stop(f"it passes on a {kind.__name__}, which may be called and have effects")
        self._callbacks[id(callback)] = callback, value
        return callback


def _only_stores_its_fields(cls: type) -> bool:
    """A dataclass's ``__init__`` has no source."""
    initialize: Any = vars(cls).get("__init__")
    if not dataclasses.is_dataclass(cls) or not getattr(initialize, "__code__", None) or hasattr(cls, "__post_init__"):
        return False
    factories = {field.default_factory for field in dataclasses.fields(cls)}
    is_generated = initialize.__code__.co_filename.startswith("<")
    return is_generated and not is_the_programs(cls.__setattr__) and factories <= {dataclasses.MISSING, list, dict, set}
