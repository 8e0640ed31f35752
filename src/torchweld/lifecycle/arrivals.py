"""A region's variants whose graphs are with the worker. Eager answers the calls that fit them."""

import time
from collections.abc import Mapping
from dataclasses import replace

from torchweld.background.job import Compiled, Crashed, FixFloats, Lost, Refused, Reply, loaded
from torchweld.background.worker import Ticket
from torchweld.host.dynamo.tracer import quiet
from torchweld.host.inductor.toolchain import loading_with_a_private_cache
from torchweld.lifecycle.variants import TrackedVariant, Variants
from torchweld.log import log
from torchweld.observe.streams import random_streams_kept
from torchweld.runtime.calls import Call
from torchweld.search.context import Context
from torchweld.search.offloading import Offloaded
from torchweld.search.search import Search
from torchweld.verify.graph_check import describe
from torchweld.verify.strides import Strides


class Arrivals:
    def __init__(self, name: str, variants: Variants, search: Search, context: Context) -> None:
        self._name = name
        self._variants = variants
        self._search = search
        self._context = context
        self._has_seen_a_repeat = False

    def _jobs(self) -> list[tuple[TrackedVariant, Offloaded]]:
        return [(variant, variant.job) for variant in self._variants.compiling if variant.job is not None]

    def expects(self, call: Call) -> bool:
        """Whether the call fits one of them. A job is sent only now, as what is seen once is not worth a compile."""
        variant = next((variant for variant in self._variants.compiling if variant.fits(*call)), None)
        if variant is not None and variant.job is not None and not self._context.frozen:
            self._has_seen_a_repeat = True
            variant.job.ticket.send()
        return variant is not None

    def send_warm_up(self) -> None:
        """Where no call has come twice, whoever waits has made each call as a warm-up."""
        is_warm = self._has_seen_a_repeat or any(variant.state.serves for variant in self._variants.all())
        for _, job in () if is_warm or self._context.frozen else reversed(self._jobs()):
            job.ticket.send()

    def drop_one_seen_once(self) -> None:
        if unsent := [variant for variant, job in self._jobs() if not job.ticket.is_sent]:
            self._variants.retire(unsent[-1], is_at_fault=False)

    def with_strides(self, variant: TrackedVariant, restride: Mapping[int, Strides]) -> TrackedVariant | None:
        """Its successor, whose outputs are copied into these strides. That takes no trace, and none of the tensors."""
        job = variant.answered_job
        if job is None or variant.offloaded_graph is None or restride.keys() <= job.restride.keys():
            return None
        ticket = Ticket(replace(job, restride={**job.restride, **restride}))
        successor = TrackedVariant(variant.traced, Offloaded(ticket, variant.offloaded_graph))
        successor.saved_trace = variant.saved_trace
        return successor

    def under_way(self) -> int:
        """How many jobs the worker has yet to answer."""
        return sum(self._poll(job) is None and job.ticket.is_sent for _, job in self._jobs())

    def _poll(self, job: Offloaded) -> Reply | None:
        reply = job.ticket.poll()
        ledger = self._context.ledger
        if isinstance(reply, Lost):
            ledger.note(f"a variant of {self._name} is not compiled, as {reply.why}; its calls run eager")
        elif job.ticket.mishaps:
            ledger.note(f"{job.ticket.mishaps[0]}, and was started again")
        return reply

    def collect(self) -> None:
        offloading = self._search.offloading
        for variant, job in self._jobs():
            reply = self._poll(job)
            if reply is None:
                continue
            log.debug("%s: the worker has answered: %s", self._name, type(reply).__name__)
            variant.job = None
            if isinstance(reply, Compiled):
                self._install(variant, reply.code, job)
            elif isinstance(reply, Crashed):
                offloading.crashes[job.graph] = reply.error
            elif isinstance(reply, FixFloats):
                self._search.fixed_floats.update(reply.names)
            elif isinstance(reply, Refused):
                offloading.refusals[job.graph] = reply.why
            if not isinstance(reply, (Compiled, Lost)):
                self._variants.retire(variant)

    def _install(self, variant: TrackedVariant, code: bytes, job: Offloaded) -> None:
        start = time.monotonic()
        try:
            with quiet(), random_streams_kept():
                compiled = loading_with_a_private_cache(lambda: loaded(code))
        except Exception as error:
            why = f"its code does not load ({describe(error)})"
            self._context.ledger.note(f"a variant of {self._name} is not compiled, as {why}; its calls run eager")
            return
        finally:
            self._context.ledger.seconds += time.monotonic() - start
        variant.offloaded_graph = job.graph
        variant.answered_job = job.ticket.job if job.ticket.job.inputs is None else None
        variant.saved_code = code if variant.saved_trace else None
        self._variants.has_arrived(variant, compiled)
