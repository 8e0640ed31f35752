"""Uses of autograd that a graph can serve only by running again, for graphs that cannot."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchweld.host.eager import backward
from torchweld.host.eager.modes import backward_keeps_graph
from torchweld.host.eager.tensors import flatten, history_of
from torchweld.runtime.calls import Values


def notice(answer: object, tell: Callable[[], None]) -> None:
    """Call ``tell`` if a backward through an eager call's result does what a compiled backward cannot."""
    tensors = [
        value for value in flatten(answer)[0] if isinstance(value, torch.Tensor) and history_of(value) is not None
    ]
    results = list({id(tensor): weakref.ref(tensor) for tensor in tensors}.values())
    first_reached: dict[int, object] = {}
    freeing: set[int] = set()

    def look(result: Callable[[], torch.Tensor | None], gradients: object) -> None:
        number = backward.backward_id()
        is_between = first_reached.setdefault(number, result) is not result and _has_observer(result())
        others = [other() for other in results if other is not result]
        is_asked = any(wanted is other for wanted in backward.asked_of_grad() or () for other in others)
        if torch.is_grad_enabled() or is_between or is_asked or (others and freeing - {number}):
            tell()
        if not backward_keeps_graph():
            freeing.add(number)

    for result in results:
        tensor: Any = result()
        tensor.grad_fn.register_prehook(partial(look, result))


def _has_observer(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and (
        tensor.retains_grad or any(map(backward.wants_gradient, backward.hooks_of(tensor).values()))
    )


def forbid(outputs: Values, computed: Sequence[int], tell: Callable[[], None]) -> None:
    """Where no backward is compiled, autograd would differentiate a traced one, and silently leave out terms."""

    def refuse(gradients: object) -> None:
        if torch.is_grad_enabled():
            tell()
            raise RuntimeError(
                "torchweld has no double backward through a compiled autograd.Function or an opaque operator"
            )

    for index in computed:
        if outputs[index].grad_fn is not None:
            outputs[index].grad_fn.register_prehook(refuse)
