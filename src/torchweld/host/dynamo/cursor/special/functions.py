"""``autograd.Function``s that Dynamo's own operator does not serve."""

import inspect
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.autograd import forward_ad

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import Value


def is_transformed() -> bool:
    """The trace stands inside ``torch.func`` or a level of forward AD. Dynamo enters both for real as it traces."""
    return torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def class_of(cursor: Cursor, function: Value, guarded: bool) -> Any:
    """``guarded``: later calls must bring the same one."""
    if guarded and cursor.is_from_outside(function):
        cursor.pinned(function)
    return function.fn_cls


def tells_none_from_zeros(cls: Any) -> bool:
    """Its backward gets None for one of several results that is unused. A traced one would get zeros."""
    forward, setup, backward = (
        getattr(inspect.unwrap(getattr(cls, rule)), "__code__", None)
        for rule in ("forward", "setup_context", "backward")
    )
    takes_one = backward is not None and backward.co_argcount == 2 and not backward.co_flags & inspect.CO_VARARGS
    return not takes_one and any(code and "set_materialize_grads" in code.co_names for code in (forward, setup))


class _WithoutJvp:
    jvp = staticmethod(torch.autograd.Function.jvp)

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self.__module__ = cls.__module__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cls, name)


def apply_without_jvp(cursor: Cursor, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    stand_in = variables.AutogradFunctionVariable(_WithoutJvp(function.fn_cls), source=function.source)
    return stand_in.call_apply(cursor._tx, args, kwargs)


def apply_in_the_graph(cursor: Cursor, cls: Any, args: list[Value]) -> Value:
    """A node that calls ``apply``, so that autograd itself runs the rules while the backend traces the graph."""

    def apply_function(*given: Any) -> Any:
        return cls.apply(*given)

    return wrap_fx_proxy(cursor._tx, cursor.proxy_call(apply_function, *(value.as_proxy() for value in args)))
