"""What a worker is asked, and what it answers."""

import io
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from torchweld.contain import CompiledGraph
from torchweld.host.backends import Backend
from torchweld.host.dynamo.fingerprints import digest
from torchweld.host.dynamo.graphs import graphs_in
from torchweld.host.dynamo.untraced_python import custom_operators
from torchweld.host.inductor.compile_state import CompileState
from torchweld.host.pickling import fakes
from torchweld.host.pickling.graphs import require_self_contained
from torchweld.host.pickling.marks import Unportable, name_in_its_module
from torchweld.host.pickling.objects import Pickler, Unpickler
from torchweld.observe.stand_ins import as_intermediate
from torchweld.plan.entry import Entry
from torchweld.runtime.calls import Values
from torchweld.verify.strides import Strides


@dataclass(frozen=True)
class Order:
    """The arguments of ``compile_graph`` that are no part of the graph."""

    backend: Backend
    known: Sequence[Entry]
    distrust: bool
    bucket_bytes: int | None
    stops_at_a_crash: bool
    """Another trace may avoid it, which is cheaper than a search for the fault."""
    fixed_floats: frozenset[str]


@dataclass(frozen=True)
class Job:
    identity: str
    """Equal in the processes that have traced the same graph."""
    path: list[str]
    environment: dict[str, str]
    content: bytes
    """The shape environment, ``Order``, ``CompileState``, graph, examples, and the operators' kernels."""
    operators: dict[str, str]
    """The digest of each custom operator's Python, which must be the same in the worker."""
    inputs: bytes | None
    """Sent only for the search for a wrong result."""
    restride: dict[int, Strides] = field(default_factory=dict)
    """Eager's strides, for the outputs that lacked them in the code of an earlier reply."""

    @classmethod
    def of(
        cls, order: Order, graph: GraphModule, examples: Values, inputs: Values | None, kernels: Sequence[object]
    ) -> "Job":
        """Inside a Dynamo backend. Raises ``Unportable``."""
        if not is_importable(order.backend):
            raise Unportable("its backend cannot be imported by another process")
        require_self_contained(graph)
        given = fakes.fakes_for(list(examples))
        parts = fakes.current_shapes(), order, CompileState.now(), graph, given, () if inputs is None else kernels
        content = Pickler(for_a_worker=True).dumps(*parts)
        sizes = [getattr(example, "shape", example) for example in given]
        identity = digest((order.backend.name, sizes, [part.graph.python_code("").src for part in graphs_in(graph)]))
        path = [os.path.abspath(folder) for folder in sys.path]
        operators = custom_operators(graph)
        return cls(identity, path, dict(os.environ), content, operators, None if inputs is None else _saved(inputs))

    def real_inputs(self) -> list[object] | None:
        if self.inputs is None:
            return None
        values, have_history = torch.load(io.BytesIO(self.inputs), weights_only=True)
        return [as_intermediate(value) if has else value for value, has in zip(values, have_history, strict=True)]


def is_importable(backend: Backend) -> bool:
    target = backend.target
    return isinstance(target, str) or (name_in_its_module(target) is not None and target.__module__ != "__main__")


def _saved(inputs: Values) -> bytes:
    tensors = {at: value for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
    values = [v.detach().requires_grad_(v.requires_grad) if isinstance(v, torch.Tensor) else v for v in inputs]
    torch.save((values, [at in tensors and not tensors[at].is_leaf for at in range(len(inputs))]), file := io.BytesIO())
    return file.getvalue()


@dataclass(frozen=True)
class Compiled:
    code: bytes
    """For ``loaded``."""


@dataclass(frozen=True)
class Crashed:
    error: str


@dataclass(frozen=True)
class FixFloats:
    """The backend wants another trace, in which these floats are constants."""

    names: frozenset[str]


@dataclass(frozen=True)
class Refused:
    """The graph must be compiled in the process that traced it."""

    why: str


@dataclass(frozen=True)
class Lost:
    """No worker lived to answer."""

    why: str


Reply = Compiled | Crashed | FixFloats | Refused | Lost


def pickled(compiled: CompiledGraph, backend: Backend) -> bytes:
    """Raises ``Unportable``. No verdict goes with it, since whoever loads the code checks it."""
    home = getattr(backend.target, "__module__", None) or ""
    kept = {name: value for name, value in vars(compiled).items() if name not in ("verdict", "faults", "is_from_cache")}
    return Pickler(packages=[home.partition(".")[0]]).dumps(kept)


def loaded(code: bytes) -> CompiledGraph:
    return CompiledGraph(**Unpickler(code).load())


def reply_from(data: bytes) -> Reply:
    return pickle.loads(data)
