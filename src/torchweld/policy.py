"""Every limit of the core, and the decisions that follow from the limits alone. It needs no torch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # One search
    most_traces: int = 80
    most_search_seconds: float = 300
    most_proposals: int = 8
    """For one obstacle, from one repair."""
    sites_that_make_a_kind: int = 2
    """Once so many calls of one callee have needed the same answer, its other calls get it at once."""
    most_static_variants: int = 4
    """With more sizes than this, a slow symbolic compile is worth the wait."""
    fewest_operators: int = 3
    """Below this, entering a region's graph costs more than it saves."""

    # A training step as one graph
    most_weights_in_a_step: int = 256
    most_bytes_in_a_step: int = 64 << 20
    """Of weights. A check holds several copies of them and of the optimizer's state."""

    # Checks
    first_check_again: int = 100
    """A variant is checked again on this call of its own, and at each tenfold."""
    most_inconclusive_checks: int = 4
    most_checks_without_room: int = 4
    calls_looking_at_zeros: int = 8
    most_doubts: int = 2
    """Failed checks that lazy set-up in eager may excuse."""

    # Assumptions
    most_paths: int = 4
    """Variants for one assumption."""
    misses_before_judging: int = 8
    tolerable_miss_rate: float = 0.25

    # Regions
    most_setbacks: int = 8
    """A setback is a search or a check that ends without a variant that serves."""
    most_setbacks_to_repair: int = 2
    """Up to here, the line at which a wrong trace parts from eager is offered to the repairs."""
    most_set_ups: int = 16
    most_layers: int = 128
    most_splits_over_recompiles: int = 2
    most_regions: int = 512

    # The worker
    worker_niceness: int = 5
    polling_seconds: float = 0.02
    heartbeat_seconds: float = 0.5
    most_silent_seconds: float = 60
    most_job_seconds: float = 1800
    most_workers_for_a_job: int = 2
    most_idle_seconds: float = 60
    """It then ends, and gives its memory back. The next job starts another."""

    # The cache
    most_cache_megabytes: int = 2048
    most_entries_tried: int = 16
    """For one call."""
    most_entries_named: int = 3

    # The race against eager
    steady_calls_before_race: int = 64
    long_call_seconds: float = 1e-3
    """A program that needed no costly repair gives way only where a loss would be felt."""
    race_samples: int = 7
    most_race_pairs: int = 28
    """Where sizes vary, each group of them has its own samples."""
    most_race_calls: int = 200
    race_margin: float = 1.1

    draws_worth_fusing: int = 1 << 16
    """From so many random values in a call, the report points to the fused stream."""

    # CUDA graphs
    runs_until_a_replay: int = 3
    """torch warms a graph up, records it, and only then replays it."""
    most_repeats_in_a_step: int = 8
    """Calls of one program whose arguments a CUDA graph has made. Each is recorded as a graph of its own."""
    calls_with_kept_results: int = 4
    """After so many, the program is compiled without CUDA graphs."""

    # Tuning
    most_tuned_calls: int = 4
    most_warm_up_rounds: int = 8
    speed_worth_keeping: float = 1.03

    # Memory
    bytes_cheap_to_save: int = 4 << 20
    """A graph that cannot miss saves up to so much of what it writes, where eager or a replay may need it."""
    bytes_saved_whole: int = 16 << 10
    """Of a larger input, only the part that the graph writes is saved, if that can be known beforehand."""
    most_nodes_for_an_index: int = 16
    most_activations_beside_a_search: int = 1 << 22
    """A first call that keeps more values for its backward leaves the search to the second."""
    most_bytes_copied_for_replay: int = 64 << 20
    most_predictions: int = 256
    most_earlier_programs: int = 256
    most_expired_variants: int = 8
    most_evidence: int = 4
    most_variants_told: int = 64
    """Of one region, in the report."""

    def is_search_over(self, traces: int, seconds: float) -> bool:
        return traces >= self.most_traces or seconds > self.most_search_seconds

    def is_a_changing_value(self, distinct_failures: int, variants: int) -> bool:
        """Whether the variants differ in a Python value, and not just in their sizes and a flag or two."""
        return 2 * distinct_failures > variants

    def next_check(self, calls: int, planned: int) -> int:
        return planned * 10 if calls >= planned else planned

    def looks_at_zeros(self, calls: int) -> bool:
        """Whether to see if an input still holds zeros alone. Each look waits for the device, so they grow rare."""
        return calls <= self.calls_looking_at_zeros or calls.bit_count() == 1

    def misses_too_often(self, misses: int, calls: int) -> bool:
        return misses >= max(self.misses_before_judging, self.tolerable_miss_rate * calls)

    def takes_too_many_paths(self, searches: int, is_a_loop: bool) -> bool:
        """A loop that has run for two different lengths will run for many."""
        return searches >= (1 if is_a_loop else self.most_paths)

    def room_for_variants(self, recompile_limit: int, layers: int) -> int:
        """Layers that share a region may each need a variant of their own."""
        return recompile_limit + min(max(layers - 1, 0), self.most_layers)

    def calls_until_next_search(self, raised: int) -> int:
        """A program that raises call after call is traced ever more seldom."""
        return 1 << (raised - 1)

    def may_be_set_up(self, call: int, blocked_calls: Sequence[int]) -> bool:
        """Whether a search may have met work that is done once, such as filling a cache for a new length.

        The next call then gets past it. So it is no set-up if it blocks two calls in a row, or very many.
        """
        return call - 1 not in blocked_calls and len(blocked_calls) < self.most_set_ups

    def next_race(self, calls: int) -> int:
        """The load of the machine and the traffic change, and one race can be unlucky."""
        return 10 * calls

    def are_comparable(self, values: int, other: int) -> bool:
        """Whether two calls whose arguments hold so many values may be timed against each other."""
        return 10 * abs(values - other) <= max(values, other)

    def slowdown(self, compiled: Sequence[float], eager: Sequence[float]) -> float | None:
        """How much longer than eager the compiled calls take, where the best and the median times both say so."""
        if len(eager) < self.race_samples:
            return None
        least = min(min(compiled) / min(eager), statistics.median(compiled) / statistics.median(eager))
        return least if least > self.race_margin else None


POLICY = Policy()
