"""Checking a loaded variant in two forward runs, where a graph check would add two more, and their backwards.

The graph check compares compiled code with its graph. Both come from the entry, and the process that saved them has
compared them. What is open is whether they fit this process. So the trial runs the compiled code, and the call check
compares that with eager. Whatever is not plain agreement is left to the full checks.
"""

from torchweld.host.backends import Backend
from torchweld.host.eager.tensors import is_all_zeros
from torchweld.ledger import Ledger
from torchweld.lifecycle.variants import TrackedVariant
from torchweld.runtime.calls import Function, Values
from torchweld.runtime.misses import Failed
from torchweld.runtime.variant import MISSED


class BriefCheck:
    def __init__(self, variant: TrackedVariant, backend: Backend) -> None:
        self._variant = variant
        self._backend = backend
        self.applies = self.has_run_the_code = False

    def code_for(self, inputs: Values) -> Function | None:
        """Asked by the trial, once it has the graph's inputs."""
        variant = self._variant
        self.applies = variant.may_check_briefly and self._is_enough(inputs)
        # One that serves is rejected for a difference, which must then be no matter of rounding.
        self.has_run_the_code = self.applies and not variant.state.serves
        return variant.traced.graph.compiled if self.has_run_the_code else None

    def _is_enough(self, inputs: Values) -> bool:
        variant, backend = self._variant, self._backend
        graph = variant.traced.graph
        if backend.asks_for_cuda_graphs or backend.tolerance or (graph.effects.draws and not backend.eager_random):
            return False
        if variant.state.serves and all(is_all_zeros(inputs[at]) for at in graph.novelty.zeros):
            return False
        return variant.passed is not None and variant.passed.cover(graph.novelty, inputs)

    def has_raised(self, trial: object) -> bool:
        """Only a plain run can say whether that is the program's error or the compiled code's."""
        has_failed = trial is MISSED and isinstance(self._variant.last_miss, Failed)
        return self.has_run_the_code and (has_failed or isinstance(trial, Exception))

    def has_passed(self, inputs: Values, ledger: Ledger) -> None:
        """Zeros may have hidden a difference, so the call is checked again once they are gone."""
        variant = self._variant
        assert variant.passed is not None
        new = [None if at in variant.passed.zeros else value for at, value in enumerate(inputs)]
        variant.may_check_briefly = variant.traced.graph.novelty.watch_zeros(new)
        ledger.checked.update(dict.fromkeys(variant.passed.checked))
        ledger.unchecked.update(dict.fromkeys(variant.passed.unchecked))
