"""An ``autograd.Function`` with rules that Dynamo refuses, or skips under ``torch.func``."""

from collections.abc import Callable
from typing import Any

import torch

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.cursor.special import functions
from torchweld.host.dynamo.values import Value
from torchweld.repairs.restructure.translations.closed_rules import closed_rules
from torchweld.repairs.restructure.translations.translation import Translation

_MOST_CONSTANTS = 3
"""A number that the rules read is fixed in the graph, so each of its values is a variant."""
_TRANSFORMS = [getattr(torch.func, name) for name in ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian")]


def _as_a_function(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces this; nothing runs it."""
    return lambda *args, **kwargs: apply(*args, **kwargs)


class CustomRules(Translation):
    name = "custom-rules"

    def applies(self, cursor: Cursor, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        cls = functions.class_of(cursor, function, guarded=False)
        if functions.tells_none_from_zeros(cls):
            return None
        has_jvp, has_vjp = (getattr(cls, rule) is not getattr(torch.autograd.Function, rule) for rule in ("jvp", "vjp"))
        tensors = (tensor for value in [*args, *kwargs.values()] for tensor in cursor.tensors_in(value))
        is_recorded = (has_jvp or has_vjp) and torch.is_grad_enabled()
        is_recorded = is_recorded and any(cursor.example(tensor).requires_grad for tensor in tensors)
        if functions.is_transformed() or (is_recorded and has_vjp):
            return None if kwargs else self._left_to_autograd(cursor, function, args)
        if not is_recorded:
            return None
        # While a level of forward AD is open outside the call, no variant runs.
        self.record(cursor, "Dynamo refuses a Function with a jvp rule", "leaves the rule out, as nothing calls it")
        return functions.apply_without_jvp(cursor, function, args, kwargs)

    def _left_to_autograd(self, cursor: Cursor, function: Value, args: list[Value]) -> Value | None:
        cls = functions.class_of(cursor, function, guarded=True)
        if (stage := closed_rules(cls)) is None or not all(_is_plain(cursor, value) for value in args):
            return None
        constants = self.learnt.setdefault(cls, set())
        constants.add(stage.constants)
        if len(constants) > _MOST_CONSTANTS:
            return None
        if stage not in self.attempt.stages:
            self.attempt.stages.append(stage)
        self.record(cursor, "Dynamo cannot follow this Function's rules here", "has the backend trace them")
        given = [v.realize() if cursor.is_tensor(v) or cursor.is_symbol(v) else cursor.specialized(v) for v in args]
        return functions.apply_in_the_graph(cursor, cls, list(map(cursor.wrap, given)))

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        """A transform asks its function for a name, which Dynamo's stand-in for ``apply`` lacks."""
        function = cursor.peek(callee)
        if not (
            args and any(function is transform for transform in _TRANSFORMS) and cursor.name_of(args[0]) == "apply"
        ):
            return None
        return cursor.call(callee, cursor.call(_as_a_function, args[0]), *args[1:], **kwargs)

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        """What is saved for a jvp rule is read by nothing else."""
        if name == "save_for_forward" and cursor.is_function_context(receiver):
            return cursor.callback(lambda inner, args, kwargs: inner.wrap(None))
        return None


def _is_plain(cursor: Cursor, value: Value) -> bool:
    """It has no state, and no code of its own, that the rules could reach."""
    if cursor.kind(value) == "tensor":
        return cursor.type_of(value) in (torch.Tensor, torch.nn.Parameter)
    return cursor.kind(value) in ("symbol", "constant") and not cursor.comes_from_data(value)
