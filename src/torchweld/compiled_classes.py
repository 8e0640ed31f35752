"""The class of a compiled module: a subclass of the module's class, which stands in for it when used as a class.

The module's own methods get the compiled module as ``self``, so they reach this class through ``type(self)``.
"""

import functools
import types
import weakref
from typing import Any

import torch

_STANDS_FOR = "_torchweld_stands_for"


class _Fields:
    """A compiled module shares the original's ``__dict__``, so what is its own lies in slots."""

    __slots__ = ("_torchweld_forward", "_torchweld_original", "_torchweld_program")


def original_class(cls: type) -> Any:
    return vars(cls).get(_STANDS_FOR, cls)


class _StandIn(type):
    """The metaclass. Calling, testing, changing or deriving from the class does that to the original's class."""

    def __new__(cls, name: str, bases: tuple[type, ...], fields: dict[str, object], **options: object) -> Any:
        return types.new_class(name, tuple(map(original_class, bases)), options, lambda body: body.update(fields))

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return original_class(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, original_class(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        # An ABC asks each of its subclasses in turn, so asking it back would never end.
        return type.__subclasscheck__(original_class(cls), subclass)

    def __setattr__(cls, name: str, value: object) -> None:
        setattr(original_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(original_class(cls), name)


class _OfTheOriginal:
    """A method that is to see the original's class."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> object:
        return getattr(original_class(owner) if instance is None else instance._torchweld_original, self._name)


class _Generating:
    """A method that generates. It runs on a view of the compiled module that also reaches its submodules."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> object:
        method = getattr(original_class(owner), self._name)
        if instance is None or type(method) is not types.FunctionType:
            return method
        return types.MethodType(method, instance._torchweld_generating())


def generates(name: str) -> bool:
    return name == "generate" or name.startswith("generate_")


def _new_original(cls: type, *args: object, **kwargs: object) -> object:
    return original_class(cls).__new__(original_class(cls), *args, **kwargs)


@functools.cache
def _metaclass(of_original: type) -> type:
    return _StandIn if of_original is type else type(of_original.__name__, (_StandIn, of_original), {})


_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def compiled_class(base: type, mixin: type) -> type:
    if (known := _classes.get(id(base))) is not None:
        return known
    members = {name: member for cls in reversed(base.__mro__) for name, member in vars(cls).items()}
    forwarded = [name for name, member in members.items() if isinstance(member, classmethod) and name[:2] != "__"]
    if issubclass(base, torch.fx.GraphModule):
        # It writes the generated code into ``vars(type(self))``.
        forwarded.append("recompile")
    fields = {
        **{name: _OfTheOriginal(name) for name in forwarded},
        **{name: _Generating(name) for name in filter(generates, members) if type(members[name]) is types.FunctionType},
        _STANDS_FOR: base,
        "__new__": _new_original,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    make = functools.partial(type.__new__, _metaclass(type(base)), base.__name__)
    try:
        # With their slots from one base, these classes have one layout, and an instance can change between them.
        cls = make((mixin, _Fields, base), {**fields, "__slots__": ()})
    except TypeError:
        cls = make((mixin, base), {**fields, "__slots__": _Fields.__slots__})
    # Older releases of Dynamo read only those slots that the class itself lists.
    type.__setattr__(cls, "__slots__", _Fields.__slots__)
    _classes[id(base)] = cls
    return cls
