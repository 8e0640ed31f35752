"""A piece of a program that is compiled as one graph, and the hot path through it."""

from collections.abc import Callable
from typing import Any

import torch

from torchweld.engine.context import Context
from torchweld.engine.learning import Learner
from torchweld.engine.variant import MISSED, UNCHECKED, NoAnswer, Variant
from torchweld.host.modes import enclosing_checkpoints

_EAGER, _SPLIT = "eager", "split"
_MOST_PREDICTIONS = 256


class Region:
    def __init__(self, context: Context, name: str, fences: Any, is_root: bool = False) -> None:
        self.name, self.is_root = name, is_root
        self.trusted: list[Variant] = []
        """Replaced, never changed in place, since other threads walk it."""
        self.split: Callable[[Any, Any, Any], Any] | None = None
        self.is_settled = False
        """Nothing more is learnt here."""
        self.calls = 0
        self.learner = Learner(self, context, fences)
        self._context = context
        self._last_served: dict[Any, Variant] = {}
        self._previous: Variant | None = None
        self.predicts = False

    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        route: list[Any] | None = None
        if torch.is_grad_enabled():
            checkpoints, recomputation = enclosing_checkpoints()
            if checkpoints:
                recorded = checkpoints.pop().next(recomputation) if recomputation is not None else None
                route = [] if recorded is None else recorded
                for checkpoint in checkpoints:
                    checkpoint.taken.append(route)
                if recomputation is not None:
                    return self._retrace_steps(route, fn, args, kwargs)

        self.calls += 1
        due: Variant | None = None
        missed: list[Variant] = []
        key = self._key(args, kwargs) if self.predicts else None
        for variant in self.trusted if key is None else self._likeliest_first(key):
            if self._context.spot_check_every and self.learner.is_spot_check_due():
                break
            if route is not None:
                route.append(variant)
            result = variant(fn, args, kwargs)
            if type(result) is not NoAnswer:
                if key is not None:
                    self.remember(variant, key)
                return result
            if result is MISSED:
                missed.append(variant)
                self.learner.note_miss(variant)
            elif route is not None:
                route.pop()
            if result is UNCHECKED:
                due = variant
                break

        def eager() -> Any:
            if route is not None:
                route.append(_EAGER)
            return fn(*args, **kwargs)

        def split() -> Any:
            assert self.split is not None
            if route is not None:
                route.append(_SPLIT)
            return self.split(fn, args, kwargs)

        if due is None and self.split is not None:
            return split()
        if due is None and self.is_settled:
            return eager()
        return self.learner.answer(fn, args, kwargs, eager, split, due, missed)

    def _retrace_steps(self, route: list[Any], fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A checkpoint's recomputation must save the same tensors as its forward did, and so never searches."""
        for step in route:
            if step is _SPLIT and self.split is not None:
                return self.split(fn, args, kwargs)
            if isinstance(step, Variant) and type(result := step(fn, args, kwargs)) is not NoAnswer:
                return result
        return fn(*args, **kwargs)

    # Variants that differ only in what they assume pass the same guards. Trying the wrong one first costs a graph.

    def _key(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        tensors = [value for value in (*args, *kwargs.values()) if type(value) is torch.Tensor]
        return tuple([t.shape for t in tensors]), tuple([t.tolist() for t in tensors if t.is_cpu and not t.dim()])

    def _likeliest_first(self, key: tuple[Any, ...]) -> list[Variant]:
        served = self._last_served
        likeliest = served.get(key) if key[1] else None
        likeliest = likeliest or served.get((key[0], self._previous)) or served.get(key[0])
        trusted = self.trusted
        if likeliest is None or likeliest not in trusted:
            return trusted
        return [likeliest, *(variant for variant in trusted if variant is not likeliest)]

    def remember(self, variant: Variant, key: tuple[Any, ...]) -> None:
        if len(self._last_served) > _MOST_PREDICTIONS:
            self._last_served.clear()
        self._last_served.update(dict.fromkeys([key, key[0], (key[0], self._previous)], variant))
        self._previous = variant

    def served(self, variant: Variant, args: Any, kwargs: Any) -> None:
        if variant.assumptions:
            self.remember(variant, self._key(args, kwargs))
            self.predicts = len(self.trusted) > 1
