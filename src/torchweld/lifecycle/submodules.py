"""The submodules that a compiled module's ``generate()`` calls directly, round the module's own call."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torchweld.settings import Settings

if TYPE_CHECKING:
    from torchweld.lifecycle.program import Program


class Submodules:
    """Each class of them is a program of its own, so that an encoder takes no variants from the decoder."""

    def __init__(self, owner: "Program", new_program: Callable[[str, Settings], "Program"]) -> None:
        self._owner = weakref.ref(owner)
        self._new_program = new_program
        self.programs: dict[str, Program] = {}
        self._heir: str | None = None

    def program_for(self, kind: str, generates: bool) -> "Program":
        """``generates``: the work was handed over to its own ``generate()``, as a wrapper with adapters does."""
        owner = self._owner()
        assert owner is not None
        if generates and self._heir is None and not owner.context.calls:
            self._heir = kind
        if generates and self._heir == kind:
            return owner
        if kind not in self.programs:
            settings = _for_a_part(owner.settings, f"{owner.settings.name or owner.name}.{kind}")
            self.programs.setdefault(kind, self._new_program(kind, settings))
        program = self.programs[kind]
        program.disabled |= owner.disabled
        program.context.frozen = owner.context.frozen
        return program

    def notes(self) -> list[str]:
        notes = [f"generate() hands over to {self._heir}, whose calls these are"] if self._heir else []
        for kind, program in list(self.programs.items()):
            summary = program.summary()
            notes.append(
                f"generate() calls {kind} directly, which is compiled by itself: compiled code answered "
                f"{summary.calls - summary.eager_calls} of its {summary.calls} calls"
                + (f", with {summary.graphs_per_call} graphs each" if (summary.graphs_per_call or 0) > 1 else "")
            )
            notes += [f"in {kind}: an internal error: {error}" for error in summary.internal_errors]
        return notes


def _for_a_part(settings: Settings, name: str) -> Settings:
    """Nobody has asked for one graph of it. Its results are kept over many steps, which CUDA graphs would overwrite."""
    backend = settings.backend
    if backend.asks_for_cuda_graphs:
        backend = backend.with_options({"triton.cudagraphs": False})
    disabled = settings.disabled or backend.asks_for_cuda_graphs
    return replace(settings, backend=backend, name=name, fullgraph=False, disabled=disabled)
