"""A region's dealings with the cache: a variant is packed when it is traced, and written once it has been checked."""

import time

from torchweld.background.job import pickled
from torchweld.cache.packing import Surroundings, packed
from torchweld.cache.program_cache import ProgramCache, SavedVariant, arguments_of
from torchweld.host.dynamo.tracer import quiet
from torchweld.host.pickling.marks import Unportable
from torchweld.lifecycle.states import VariantState
from torchweld.lifecycle.variants import TrackedVariant
from torchweld.log import log
from torchweld.observe.streams import random_streams_kept
from torchweld.runtime.calls import Call
from torchweld.search.context import Context
from torchweld.search.search import Search


class Keeping:
    def __init__(self, name: str, cache: ProgramCache, search: Search, context: Context) -> None:
        self._name = name
        self.cache = cache
        self._search = search
        self._context = context
        self._surroundings = Surroundings(context.tally, search.memory.refused)

    def load(self, call: Call) -> TrackedVariant | None:
        start = time.monotonic()
        with quiet(), random_streams_kept():
            found = self.cache.load(self._name, call, self._surroundings)
        self._context.ledger.seconds += time.monotonic() - start
        if found is None:
            return None
        log.debug("%s: loaded a variant from the cache", self._name)
        variant = TrackedVariant(found.traced)
        variant.entry = found.name
        variant.is_loaded = True
        if found.passed is not None:
            found.passed.resume(variant.traced.graph.novelty)
            variant.passed = variant.passed_in_entry = found.passed
            variant.may_check_briefly = True
        self._search.memory.keep_alive += variant.traced.kernels
        self._context.ledger.loaded += 1
        return variant

    def pack(self, variant: TrackedVariant, call: Call) -> None:
        traced = variant.traced
        try:
            with quiet(), random_streams_kept():
                trace = packed(traced, self._surroundings)
                variant.saved_code = None if variant.job else pickled(traced.compiled, self._context.backend)
            variant.saved_trace = SavedVariant(traced.identity(), arguments_of(call), trace)
        except Unportable as obstacle:
            self._context.ledger.note(f"a variant of {self._name} is not kept in the cache, as {obstacle}")
        finally:
            traced.captured.forget_the_call()

    def was_checked(self, variant: TrackedVariant) -> None:
        if variant.entry is not None and variant.passed is not None and variant.passed != variant.passed_in_entry:
            self.cache.note_checks(variant.entry, variant.passed)
            variant.passed_in_entry = variant.passed

    def has_moved(self, variant: TrackedVariant, is_at_fault: bool) -> None:
        if variant.state.serves and variant.saved_trace and variant.saved_code:
            # Plain graphs that stand in for a broken compiler would outlive its repair.
            if not variant.traced.compiled.is_makeshift:
                variant.entry = self.cache.save(self._name, variant.saved_trace, variant.saved_code, variant.passed)
                variant.passed_in_entry = variant.passed
            variant.saved_trace = variant.saved_code = None
        elif variant.state is VariantState.RETIRED and is_at_fault and variant.entry is not None:
            self.cache.remove(variant.entry)
