"""Trying each of the tuning choices on calls that a program really made."""

import copy
import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from torchweld.causes import Cause
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.tensors import flatten
from torchweld.lifecycle.choices import entry_for, with_choices
from torchweld.lifecycle.program import Program
from torchweld.lifecycle.race import now, sizes_of
from torchweld.plan.choices import (
    AUTOTUNING,
    CHOICES,
    CPP_WRAPPER,
    CUDA_GRAPHS,
    FREEZING,
    ONEDNN,
    REGIONAL,
    STATIC_SIZES,
)
from torchweld.plan.file import PlanFile
from torchweld.policy import POLICY
from torchweld.runtime.calls import Answerer, Args, Call, Function, Kwargs
from torchweld.splitting.layers import Layers, models_near

_TROUBLES = (Cause.WRONG_RESULT, Cause.BACKEND_CRASH, Cause.TOOLCHAIN)


@dataclass
class _RecordedCall:
    fn: Function
    inputs: tuple[Args, Kwargs]
    grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: tuple[tuple[str, torch.dtype], ...] = field(default_factory=active_autocast)

    def seconds(self, answer: Answerer) -> float:
        args, kwargs = _copied(self.inputs)
        with self._modes():
            start = now()
            result = answer(self.fn, args, kwargs)
        if losses := [leaf.sum() for leaf in flatten(result)[0] if getattr(leaf, "grad_fn", None)]:
            torch.autograd.backward(losses)
        return now() - start

    @contextmanager
    def _modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield


@dataclass
class Row:
    choices: tuple[str, ...]
    seconds: float | None = None
    """For one call of each recorded size."""
    speed: float | None = None
    """Over the best row before it, timed side by side."""
    quartiles: tuple[float, float] | None = None
    """Of that speed."""
    verdict: str = ""

    def timed_against(self, seconds: float, ours: list[float], theirs: list[float]) -> "Row":
        """``seconds``: the other row's. Ours follow from the speed, as the machine drifts between two rows."""
        low, speed, high = statistics.quantiles([other / own for own, other in zip(ours, theirs, strict=True)])
        is_faster = speed >= POLICY.speed_worth_keeping and low > 1
        verdict = "kept" if is_faster else "slower" if high < 1 else "no clear gain"
        return Row(self.choices, seconds / speed, speed, (low, high), verdict)


class Tuner:
    """Records a program's calls while eager answers them. Nothing is compiled before ``tune``."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._calls: dict[object, _RecordedCall] = {}
        self.problem: str | None = None
        program.interceptor = self._record

    def _record(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        key = sizes_of(args, kwargs), torch.is_grad_enabled()
        try:
            if key in self._calls or len(self._calls) < POLICY.most_tuned_calls:
                self._calls[key] = _RecordedCall(fn, _copied((args, kwargs)))
        except Exception as error:
            self.problem = f"its arguments cannot be copied ({type(error).__name__}: {error})"
        return fn(*args, **kwargs)

    @property
    def was_called(self) -> bool:
        return bool(self._calls or self.problem)

    def applicable(self, fixed_weights: bool) -> list[str]:
        calls = list(self._calls.values())
        backend = self.program.settings.backend
        parts = Call(calls[0].fn, *calls[0].inputs)
        on_gpu = any(getattr(leaf, "is_cuda", False) for call in calls for leaf in flatten(call.inputs)[0])
        is_inference = bool(models_near(parts)) and not any(call.grad for call in calls)
        applies = {
            STATIC_SIZES: len(calls) > 1 and backend.dynamic is None,
            ONEDNN: not on_gpu and backend.with_onednn() != backend,
            CPP_WRAPPER: backend.is_inductor,
            FREEZING: backend.is_inductor and fixed_weights and is_inference,
            AUTOTUNING: backend.is_inductor,
            CUDA_GRAPHS: backend.is_inductor and on_gpu,
            REGIONAL: bool(Layers.of(parts, True).blocks) and not self.program.settings.regional,
        }
        return [choice for choice in CHOICES if applies[choice]]

    def tune(self, choices: list[str], rounds: int) -> Iterator[Row]:
        """Each choice is tried on top of those kept so far. The last row that is kept is the best."""
        kept: tuple[str, ...] = ()
        best = self._warmed_up(kept)
        eager, untuned = self._side_by_side(lambda fn, args, kwargs: fn(*args, **kwargs), best.call, rounds)
        seconds = statistics.median(eager)
        yield Row(("eager",), seconds)
        row = Row(kept).timed_against(seconds, untuned, eager)
        seconds = row.seconds or seconds
        yield replace(row, verdict="slower than eager" if row.verdict == "slower" else "")
        for group in _groups(choices):
            if len(group) > 1 and FREEZING in kept:
                continue
            row = Row((*kept, *(choice for choice in group if choice not in kept)))
            try:
                candidate = self._warmed_up(row.choices)
                row.verdict = _fault_of(candidate, best) or ""
            except Exception as error:
                row.verdict = f"raises {type(error).__name__}"
            if not row.verdict:
                theirs, ours = self._side_by_side(best.call, candidate.call, rounds)
                row = row.timed_against(seconds, ours, theirs)
            if row.verdict == "kept":
                kept = row.choices
                best = candidate
                seconds = row.seconds or seconds
            yield row
        self._save(best, kept)

    def _warmed_up(self, choices: tuple[str, ...]) -> Program:
        settings = with_choices(
            replace(self.program.settings, plan=None, verify=True, background=False, cache=None, race=False), choices
        )
        program = Program(self.program.name, settings)
        program.context.ledger.is_announced = True
        for _ in range(POLICY.most_warm_up_rounds):
            steps = program.context.learning_steps
            self._round(program.call)
            if program.context.learning_steps == steps:
                break
        return program

    def _round(self, answer: Answerer) -> float:
        return sum(call.seconds(answer) for call in self._calls.values())

    def _side_by_side(self, one: Answerer, other: Answerer, rounds: int) -> list[list[float]]:
        order = random.Random(0)
        samples: list[list[float]] = [[], []]
        for _ in range(rounds):
            for side in order.sample((0, 1), 2):
                samples[side].append(self._round((one, other)[side]))
        return samples

    def _save(self, best: Program, choices: tuple[str, ...]) -> None:
        if (path := self.program.settings.plan) is not None:
            plan = PlanFile(path)
            ledger = best.context.ledger
            plan.entries(ledger.name)
            plan.save(ledger.name, [*map(entry_for, choices), *ledger.saved_entries()])


def _groups(choices: list[str]) -> Iterator[tuple[str, ...]]:
    """On a CPU, Inductor writes its own matrix kernels only for frozen weights, so each alone may gain nothing."""
    for choice in choices:
        yield (choice,)
        if choice == AUTOTUNING and FREEZING in choices:
            yield FREEZING, AUTOTUNING


def _fault_of(candidate: Program, best: Program) -> str | None:
    known = {finding.cause for finding in best.summary().findings}
    summary = candidate.summary()
    if causes := [finding.cause for finding in summary.findings if finding.cause in set(_TROUBLES) - known]:
        return f"rejected: {causes[0]}"
    return None if summary.graphs_per_call else "rejected: nothing was compiled"


def _copied(inputs: tuple[Args, Kwargs]) -> tuple[Args, Kwargs]:
    """Modules and parameters are shared. A tensor with a history cannot be deep-copied, so it starts anew."""
    leaves = flatten(inputs)[0]
    memo = {id(leaf): leaf for leaf in leaves if isinstance(leaf, (torch.nn.Module, torch.nn.Parameter))}
    with_history = (leaf for leaf in leaves if getattr(leaf, "grad_fn", None))
    return copy.deepcopy(inputs, memo | {id(leaf): leaf.detach().clone().requires_grad_() for leaf in with_history})
