"""``autograd.Function``s that Dynamo's own operator does not serve."""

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
