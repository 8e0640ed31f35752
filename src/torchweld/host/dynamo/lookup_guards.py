"""Guards on the lookups that Dynamo takes for granted.

Dynamo guards an object's type and the values that it read, but seldom how it found them. It does not notice a
method that is replaced on a class, an attribute that comes to hide a submodule, a global that comes to hide a builtin,
a key that was missing (as in ``os.environ.get``), an attribute that a module or a function lacked, the first global
module hook, or another choice of attention kernels. The compiled code then goes on with the old meaning.

Facts about an instance or a dict join Dynamo's own guards. The others are tested here, once for each class.
"""

import builtins
import functools
import importlib.util
import inspect
import itertools
import logging
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from gc import get_referents
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards, variables

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.cursor.special.tensor_attributes import guard_hasattr
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import is_infrastructure, is_installed
from torchweld.host.dynamo.switches import attention_kernels
from torchweld.host.dynamo.values import Value, is_new, unwrapped
from torchweld.host.eager.modes import has_global_hooks, is_disabled
from torchweld.host.patching import patched

_never_the_same = itertools.count()
_dict_version: Callable[[Any], int] = getattr(torch._C._dynamo.guards, "dict_version", lambda _: next(_never_the_same))
_IS_IMMUTABLE_TYPE = 1 << 8
_IMPLICIT_NAMES = frozenset(
    {
        *(name for kind in (int, list, dict, property) for name in dir(kind) if name.startswith("__")),
        *("__call__", "__getattr__", "__enter__", "__exit__", "__next__", "__missing__", "__post_init__"),
        *("__matmul__", "__rmatmul__", "__isub__", "__itruediv__", "__torch_function__", "forward", "_call_impl"),
    }
    - {"__doc__", "__name__"}
)
"""Looked up on a class although the program does not spell them."""
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Lookups(Listener):
    """Notes the names that a trace looks up. It answers nothing."""

    def __init__(self) -> None:
        self.names = set(_IMPLICIT_NAMES)
        self.codes: list[CodeType] = []
        self.namespaces: list[dict[str, Any]] = []
        """The globals of each of ``codes``."""
        self.builtins: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """For each module's globals, the builtins that its code uses."""
        self.asks_this_process: str | None = None
        """A function whose result the program's own code has built into the trace, and no guard holds."""
        self.attention_kernels: tuple[bool, ...] | None = None
        """Those that were allowed, if the trace depends on it."""
        self._unshadowed: set[tuple[Any, str]] = set()

    def code_to_trace(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.codes.append(code)
        self.namespaces.append(namespace)
        self.names.update(code.co_names)
        used = {name for name in code.co_names if name in vars(builtins) and name not in namespace}
        if used and not str(namespace.get("__name__")).startswith(("torch.", "torchweld.")):
            self.builtins.setdefault(id(namespace), (namespace, set()))[1].update(used)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        function = cursor.peek(callee)
        if (function is getattr or function is hasattr) and len(args) > 1 and type(name := cursor.peek(args[1])) is str:
            self.names.add(name)
            self.attribute(cursor, args[0], name, is_a_question=True)
        asks = function is id or function is hash or function is importlib.util.find_spec
        if asks and all(_is_the_programs(frame.file) for frame in cursor.frames(with_variables=False)[-1:]):
            self.asks_this_process = f"{function.__name__}()"

    def attribute(self, cursor: Cursor, receiver: Value, name: str, is_a_question: bool = False) -> None:
        found = cursor.peek(receiver)
        if type(found) in (ModuleType, FunctionType) and (is_a_question or name not in vars(found)):
            _guard_presence(found, receiver, name)
        if type(name) is not str or not _is_open_to_shadowing(found, name):
            return
        value = unwrapped(receiver.realize())
        is_input = issubclass(type(value), variables.UserDefinedObjectVariable) and not is_new(value)
        if is_input and (value.source, name) not in self._unshadowed:
            self._unshadowed.add((value.source, name))
            guard_not_in_instance(value.source, name)


def _is_the_programs(file: str) -> bool:
    return not (is_installed(file) or is_infrastructure(file))


def _guard_presence(owner: Any, receiver: Value, name: str) -> None:
    """A library's module may import something to answer, which would slow every call."""
    if type(owner) is FunctionType:
        is_the_programs = _is_the_programs(owner.__code__.co_filename)
    else:
        is_built_in = owner.__name__ in sys.builtin_module_names or owner.__name__.startswith("torch.")
        is_the_programs = not is_built_in and _is_the_programs(str(vars(owner).get("__file__")))
    if is_the_programs and not name.startswith("__") and (origin := receiver.realize().source) is not None:
        guard_hasattr(origin, name)


def guard_not_in_instance(origin: Any, name: str) -> None:
    guards.install_guard(origin.make_guard(_not_in_instance(name)))


@functools.cache
def _not_in_instance(name: str) -> Any:
    return functools.partial(_guard_not_in_instance, attr=name)


def _guard_not_in_instance(builder: Any, guard: Any, attr: str) -> None:
    try:
        builder.NOT_PRESENT_IN_GENERIC_DICT(guard, attr=attr)
    except AssertionError:
        # Older releases have that guard for modules only.
        text = f"{attr!r} not in {guard.name}.__dict__"
        builder.get_guard_manager(guard).add_lambda_guard(lambda instance: attr not in vars(instance), [text])


def _is_open_to_shadowing(instance: Any, name: str) -> bool:
    """Whether ``name`` is a method, or a module's parameter, buffer or child, which an attribute would hide."""
    kind = type(instance)
    if kind.__flags__ & _IS_IMMUTABLE_TYPE or not kind.__dictoffset__ or issubclass(kind, (type, torch.Tensor)):
        return False
    try:
        state = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return False
    if name in state:
        return False
    if issubclass(kind, torch.nn.Module) and any(name in state.get(table, ()) for table in _MODULE_TABLES):
        return True
    return type(inspect.getattr_static(kind, name, None)) in (FunctionType, classmethod, staticmethod)


def missing_keys_guarded() -> AbstractContextManager[None]:
    """Dynamo guards ``key in mapping``, but not a ``mapping[key]`` that raises KeyError."""

    def get_item(original: Any, mapping: Any, tx: Any, key: Any) -> Any:
        if mapping.source is not None and key not in mapping:
            variables.ConstDictVariable.call_method(mapping, tx, "__contains__", [key], {})
        return original(mapping, tx, key)

    return patched(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", get_item)


class LookupGuards:
    """``guarded``: what Dynamo guards by identity, which includes the type of each object that the trace has used."""

    def __init__(self, lookups: Lookups, guarded: list[Any], was_traced: Callable[[CodeType], bool]) -> None:
        self._attention_kernels = lookups.attention_kernels
        kinds = [found if issubclass(type(found), type) else type(found) for found in guarded]
        classes = {id(cls): cls for kind in (*kinds, torch.nn.Parameter) for cls in kind.__mro__ if may_change(cls)}
        self._members = [_Members(cls, lookups.names) for cls in classes.values()]

        # Modules and importable classes are never freed, so their dicts can be held, and only the versions compared.
        self._local: list[_Members] = []
        self._lasting: list[_Members | _Builtins] = [_Builtins(*used) for used in lookups.builtins.values()]
        self._dicts = [namespace for namespace, _ in lookups.builtins.values()]
        for cls, members in zip(classes.values(), self._members, strict=True):
            if _is_importable(cls):
                self._lasting.append(members)
                self._dicts.append(get_referents(vars(cls))[0])
            else:
                self._local.append(members)
        self._versions = [-1] * len(self._dicts)

        # Dynamo does not guard the code of a method: https://github.com/pytorch/pytorch/issues/197860
        held = set(map(id, guarded))
        functions = {f for f in self.methods() if id(f.__code__) not in held and was_traced(f.__code__)}
        self._codes = [(weakref.ref(f), f.__code__) for f in functions]
        with_defaults = [f for f in functions if f.__defaults__ or f.__kwdefaults__]
        self._defaults = [(weakref.ref(f), f.__defaults__, f.__kwdefaults__) for f in with_defaults]

    def classes(self) -> list[type]:
        return [cls for members in self._members if (cls := members.owner()) is not None]

    def methods(self) -> list[Any]:
        """Once one of these has died, the guards never pass again."""
        return [method for facts in self._members for method in facts.methods() if type(method) is FunctionType]

    def failure(self) -> str | None:
        """What has changed since the trace."""
        if has_global_hooks():
            return "there is no global module hook"
        if self._attention_kernels is not None and attention_kernels() != self._attention_kernels:
            return "the choice of attention kernels is unchanged"
        if (versions := list(map(_dict_version, self._dicts))) != self._versions:
            for facts, version, known in zip(self._lasting, versions, self._versions, strict=True):
                if version != known and not facts.hold():
                    return facts.text
            self._versions = versions
        for members in self._local:
            if not members.hold():
                return members.text
        for reference, code in self._codes:
            if (f := reference()) is None or f.__code__ is not code:
                return f"the code of {code.co_name} is unchanged"
        for reference, defaults, keyword_defaults in self._defaults:
            if (f := reference()) is None or f.__defaults__ is not defaults or f.__kwdefaults__ is not keyword_defaults:
                return "the defaults of each method are unchanged"
        return None


class _Builtins:
    def __init__(self, namespace: dict[str, Any], names: set[str]) -> None:
        self._defined = namespace.keys()
        self._names = tuple(names)
        self.text = f"no global of {namespace.get('__name__')} hides a builtin"

    def hold(self) -> bool:
        return self._defined.isdisjoint(self._names)


class _Members:
    """Which of the names that were looked up one class defines, and with which methods. Dynamo guards plain values."""

    def __init__(self, cls: type, names: set[str]) -> None:
        self.owner = weakref.ref(cls)
        defined = vars(cls)
        self.text = f"the members of class {cls.__qualname__} are unchanged"
        self._absent = names - defined.keys()
        methods = {name: _method_in(defined[name]) for name in names & defined.keys()}
        self._methods = [(name, _reference(method)) for name, method in methods.items() if method is not None]

    def methods(self) -> list[Any]:
        return [reference() for _, reference in self._methods]

    def hold(self) -> bool:
        if (cls := self.owner()) is None:
            return False
        defined = vars(cls)
        for name, reference in self._methods:
            member = defined.get(name)
            method = reference()
            if method is None or (member is not method and _method_in(member) is not method):
                return False
        # torch 2.5 also gives such a class a ``__call__`` that only switches Dynamo off.
        return self._absent.isdisjoint(defined) or all(is_disabled(defined[n]) for n in self._absent & defined.keys())


def _method_in(member: Any) -> Any:
    """What runs when a class's member is looked up or called. None for a plain value or a slot."""
    if isinstance(member, (classmethod, staticmethod)):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if type(member) is FunctionType and is_disabled(member):
        # torch 2.5 wraps the ``__init__`` of a dict subclass anew each time that compiled code makes one.
        return getattr(member, "_torchdynamo_orig_callable", member)
    is_slot = type(member) in (GetSetDescriptorType, MemberDescriptorType)
    return member if hasattr(type(member), "__get__") and not is_slot else None


def _reference(method: Any) -> Callable[[], Any]:
    """Weak where possible, since a method's closure may hold a model."""
    return weakref.ref(method) if type(method).__weakrefoffset__ else lambda: method


def may_change(cls: type) -> bool:
    # ``quiet`` patches Logger while a variant is checked, which must not count as a change.
    return not cls.__flags__ & _IS_IMMUTABLE_TYPE and cls is not logging.Logger


def _is_importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__name__) is cls
