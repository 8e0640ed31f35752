"""One job, inside the worker."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock

import torchweld.repairs  # noqa: F401  They define operators that graphs call.
from torchweld.background.job import Compiled, Crashed, FixFloats, Job, Order, Refused, Reply, pickled
from torchweld.contain import compile_graph
from torchweld.host.dynamo.lone_backend import NewGuards, outside_a_trace
from torchweld.host.dynamo.tracer import own_fixed_floats
from torchweld.host.dynamo.untraced_python import operator_digest, require_unpatched
from torchweld.host.inductor.attempts import chain, is_dynamo_signal
from torchweld.host.inductor.toolchain import load_inductor, lock_file
from torchweld.host.pickling.marks import Unportable
from torchweld.host.pickling.objects import Unpickler
from torchweld.internal import Signal
from torchweld.policy import POLICY
from torchweld.verify.graph_check import describe

load_inductor()


class _Crash(Signal):
    pass


def answer(data: bytes) -> bytes:
    job: Job = pickle.loads(data)
    sys.path[:] = job.path
    os.environ.clear()
    os.environ.update(job.environment)
    reply: Reply
    try:
        # Beside a fake mode, torch would load tensors without their data.
        inputs = job.real_inputs()
        with _alone_with(job), outside_a_trace():
            reply = _compile(job, inputs)
    except _Crash as crash:
        reply = Crashed(str(crash))
    except Unportable as obstacle:
        reply = Refused(str(obstacle))
    except Exception as error:
        reply = Refused(f"it raises {describe(error)} in another process")
    return pickle.dumps(reply)


@contextmanager
def _alone_with(job: Job) -> Iterator[None]:
    """The workers of other ranks wait, and then find the graph in torch's caches."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(lock_file(job.identity), timeout=POLICY.most_job_seconds / 2))
        yield


def _compile(job: Job, inputs: list[object] | None) -> Reply:
    content = Unpickler(job.content)
    _, order, state, graph, examples, _kernels = (content.load() for _ in range(6))
    assert isinstance(order, Order)
    for name, known in job.operators.items():
        if operator_digest(name) != known:
            raise Unportable(f"the Python behind {name} reads values that the program has changed")
    require_unpatched(graph)

    def reconsider(error: BaseException) -> None:
        if order.stops_at_a_crash:
            raise _Crash(" ".join(str(link).strip().partition("\n")[0] for link in chain(error)))

    floats = set(order.fixed_floats)
    new_guards = NewGuards(examples)
    with state.applied(), own_fixed_floats(floats):
        try:
            compiled = compile_graph(
                graph,
                examples,
                inputs,
                order.backend.saving_code(),
                known=order.known,
                distrust=order.distrust,
                reconsider=reconsider,
                bucket_bytes=order.bucket_bytes,
                is_checked_later=True,
                restride=job.restride,
            )
        except Exception as error:
            if is_dynamo_signal(error) and floats != order.fixed_floats:
                return FixFloats(frozenset(floats))
            raise
        compiled.size_guard = new_guards.on_inputs()
        return Compiled(pickled(compiled, order.backend))
