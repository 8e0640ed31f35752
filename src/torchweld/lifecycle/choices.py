"""The choices that ``torchweld tune`` makes and a plan keeps."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from torchweld.causes import Cause
from torchweld.host.eager.tensors import version
from torchweld.plan.choices import AUTOTUNING, CPP_WRAPPER, CUDA_GRAPHS, FREEZING, ONEDNN, REGIONAL, STATIC_SIZES
from torchweld.plan.entry import Entry
from torchweld.settings import Settings

TUNE = "tune"


def _inductor(**options: object) -> Callable[[Settings], Settings]:
    return lambda settings: replace(settings, backend=settings.backend.with_options(options))


# A plan names a choice, never a setting, so that it cannot reach the rest of torch's configuration.
_EFFECTS: dict[str, Callable[[Settings], Settings]] = {
    STATIC_SIZES: lambda settings: replace(settings, backend=settings.backend.with_static_sizes()),
    ONEDNN: lambda settings: replace(settings, backend=settings.backend.with_onednn()),
    CPP_WRAPPER: _inductor(cpp_wrapper=True),
    FREEZING: _inductor(freezing=True),
    AUTOTUNING: _inductor(max_autotune=True, max_autotune_report_choices_stats=False, autotune_num_choices_displayed=0),
    CUDA_GRAPHS: _inductor(**{"triton.cudagraphs": True}),
    REGIONAL: lambda settings: replace(settings, regional=settings.regional or True),
}


def entry_for(choice: str) -> Entry:
    return Entry.of(TUNE, Cause.UNKNOWN, choice=choice)


def chosen_in(entries: Iterable[Entry]) -> list[str]:
    return [choice for entry in entries if entry.repair == TUNE and (choice := str(entry.get("choice"))) in _EFFECTS]


def with_choices(settings: Settings, choices: Iterable[str]) -> Settings:
    for choice in choices:
        settings = _EFFECTS[choice](settings)
    return settings


class FixedWeights:
    """Frozen code holds its own copy of the weights, so a change to them must be noticed."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self._weights = [weight for model in models for weight in (*model.parameters(), *model.buffers())]
        self._state = self._now()

    def _now(self) -> list[tuple[int | None, int]]:
        return [(version(weight), weight.data_ptr()) for weight in self._weights]

    def have_changed(self) -> bool:
        return self._now() != self._state
