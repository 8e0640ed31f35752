"""Python control flow as higher-order operators. Dynamo traces this code; nothing runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.while_loop import while_loop

State = tuple[Any, ...]


class Flow:
    """``begins`` is told of each operator, ``copying`` of what each of its paths gives, and ``traced`` of its results.
    That answers whether the operator must run even if nothing uses them, and is also given a result that is false.

    ``is_symbol`` tells a symbolic number from a plain one, which Dynamo hides from the code that it traces.
    ``unless`` calls a function so that it does no harm where a tensor says that Python would have skipped it.
    """

    def __init__(self, *callbacks: Callable[..., Any]) -> None:
        self.begins, self.copying, self.traced, self.is_symbol, self.unless = callbacks

    def truth(self, value: Any) -> Any:
        """A bool where the trace knows it, and else a tensor."""
        if isinstance(value, torch.Tensor):
            return value.reshape(()) != 0
        return _as_tensor(value) != 0 if self.is_symbol(value) else bool(value)

    def both(self, first: Any, second: Callable[[], Any]) -> Any:
        first = self.truth(first)
        if not isinstance(first, torch.Tensor):
            return first and self.truth(second())
        return first & self.truth(self.unless(~first, second))

    def either(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.negate(self.both(self.negate(first), lambda: self.negate(second())))

    def negate(self, value: Any) -> Any:
        value = self.truth(value)
        return ~value if isinstance(value, torch.Tensor) else not value

    def branch(
        self, test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], given: State, is_inner: bool = False
    ) -> Any:
        """``is_inner``: it stands in a loop, and does not end it."""
        test = self.truth(test)
        if not isinstance(test, torch.Tensor):
            return then(*given) if test else otherwise(*given)

        def path(function: Callable[..., Any]) -> Callable[[], Any]:
            # The backward of ``cond`` fails on a result that is not a float.
            return lambda: (self.fresh(function(*given)), torch.zeros((), device=device))

        device = test.device
        self.begins()
        result, token = torch.cond(test, path(then), path(otherwise), ())
        if self.traced(result, token, is_inner):
            _depend_on(token)
        return result

    def bounds(self, steps: Any) -> tuple[int, int, int]:
        if not isinstance(steps, range) or steps.step < 0:
            raise TypeError("not a rising range")
        return steps.start, steps.stop, steps.step

    def loop(self, test: Callable[..., Any], turn: Callable[..., State], state: State, peel: bool) -> State:
        """``turn`` gives whether it broke out, then the state. ``peel``: the first turn runs ahead of the loop."""
        stopped = False
        if peel:
            if self.truth(test(*state)) is not True:
                raise TypeError("the first turn is not certain")
            stopped, *rest = turn(*state)
            state = tuple(rest)
        numbers = [not isinstance(value, torch.Tensor) for value in state]

        def opened(values: State) -> list[Any]:
            return [value.item() if number else value for value, number in zip(values, numbers, strict=True)]

        def goes_on(broke: Any, *values: Any) -> Any:
            given = opened(values)
            return ~broke & self.truth(self.unless(broke, lambda: test(*given)))

        def body(_: Any, *values: Any) -> Any:
            return self.fresh(tuple([_as_tensor(value) for value in turn(*opened(values))]))

        self.begins()
        result = while_loop(goes_on, body, self.fresh(tuple([_as_tensor(value) for value in (stopped, *state)])))
        if self.traced(result, result[0].long() > 1, False):
            _depend_on(result[0])
        return tuple(opened(tuple(result[1:])))

    def fresh(self, value: Any) -> Any:
        """These operators allow no result to alias an operand, and want the same strides on every path."""
        self.copying(value)
        return _copied(value)


def new_flow(*callbacks: Callable[..., Any]) -> Flow:
    """Dynamo calls a class only where it has found it in traced code."""
    return Flow(*callbacks)


def _copied(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)([_copied(part) for part in value])
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, torch.Tensor) else value


def _depend_on(token: torch.Tensor) -> None:
    """An assertion that always holds. No compiler may drop it, nor therefore the operator that made the token."""
    torch._check(token.long().item() < 2)


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, int) else torch.float64
    return torch.scalar_tensor(value, dtype=dtype)
