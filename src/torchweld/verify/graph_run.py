"""Running a graph on the user's own tensors, noting all that it does, and undoing it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from torchweld.host.eager.devices import devices_of, is_out_of_memory, seeded_generator
from torchweld.host.eager.isolation import isolated, without_autocast
from torchweld.host.eager.memory import extent
from torchweld.host.eager.tensors import copy_of_values, flatten, has_strides, set_version, storage_key, version
from torchweld.observe.journal import SavedTensor, WriteJournal
from torchweld.observe.stand_ins import private_copies, stand_ins
from torchweld.observe.streams import RandomState
from torchweld.verify import gradient_sums
from torchweld.verify.host_first import HostFirst
from torchweld.verify.spilling import activations_on_disk
from torchweld.verify.strides import Strides

GRADIENT = "the gradient of"
_PRECAUTION_BYTES = 1 << 26
_COMMON_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
Mode = AbstractContextManager[Any] | None


@dataclass
class Outcome:
    """What one run of a graph computed and changed. Every key is the name that a message uses."""

    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    """The type of each output, and whether it requires grad."""
    strides: dict[str, Strides | None] = field(default_factory=dict)
    shared: dict[tuple[str, str], int] = field(default_factory=dict)
    """For an output and what it overlaps: how many bytes after the other's first value its own lies."""
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    overwritten: list[str] = field(default_factory=list)
    """Inputs that this run wrote to and the plain run did not."""
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    ran_backward: bool = False
    has_sums: bool = False
    """The large gradients have been folded into sums."""
    backward_error: Exception | None = None
    random: RandomState | None = None

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return {**self.outputs, **self.inputs, **self.gradients}


class _Precaution:
    """Miscompiled code may write where eager does not, so small inputs that are not weights are saved regardless."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._versions = {name: version(tensor) for name, tensor in tensors.items()}
        self._copies: dict[str, torch.Tensor] = {}
        budget = _PRECAUTION_BYTES
        for name, tensor in tensors.items():
            if type(tensor) is torch.Tensor and has_strides(tensor) and not tensor.is_meta and tensor.nbytes < budget:
                self._copies[name] = copy_of_values(tensor)
                budget -= tensor.nbytes

    def undo_writes(self) -> list[str]:
        """Writes only to what has changed, because an input may lie in read-only memory."""
        written = []
        for name, tensor in self._tensors.items():
            copy = self._copies.get(name)
            if copy is not None and not _is_unchanged(tensor, copy):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.detach().copy_(copy)
                written.append(name)
            elif copy is None and version(tensor) != self._versions[name]:
                written.append(name)
            set_version(tensor, self._versions[name])
        return written


def _is_unchanged(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """The first test needs no memory, and fails only for a write or a NaN."""
    return (tensor.dtype in _COMMON_TYPES and torch.equal(tensor, copy)) or bool(
        ((tensor == copy) | (copy != copy)).all()
    )


class GraphRunner:
    """Runs callables with a graph's signature on one set of inputs, each from the same state."""

    def __init__(
        self, inputs: Sequence[Any], names: Sequence[str], held: Iterable[tuple[str, torch.Tensor]], backward: bool
    ) -> None:
        self._private: set[int] | None = None
        """Where other threads run: the ids of the inputs that are copies. Restoring another would undo their writes."""
        if threading.active_count() > 1:
            with isolated():
                copies = private_copies(sorted(inputs, key=_is_a_weight), _PRECAUTION_BYTES)
            inputs = [copies.get(id(value), value) for value in inputs]
            self._private = set(map(id, copies.values()))
        self._inputs = list(inputs)
        self._names = list(names)
        self._runs_backward = backward
        self._held = dict(held)
        given = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, torch.Tensor)}
        self._tensors = {**given, **self._held}
        self._saved: dict[str, SavedTensor] = {}
        self.written: list[str] = []
        self.drew_random = False
        self.made_empty_tensors = False
        self.is_on_accelerators = bool(devices_of(self._tensors.values()))

    def written_positions(self) -> list[int]:
        return [position for position, name in enumerate(self._names) if name in self.written]

    def constant_tensors(self) -> list[torch.Tensor]:
        """The inputs and constants that the graph does not write to."""
        return [tensor for name, tensor in self._tensors.items() if name not in self.written]

    def first_run(self, graph: Callable[..., Any], forward_watch: AbstractContextManager[Any]) -> Outcome:
        """The plain run, which also finds out what has to be restored after every later one."""
        with isolated():
            journal = WriteJournal(self._tensors.values())

            def forward(*inputs: Any) -> Any:
                with forward_watch:
                    return graph(*inputs)

            try:
                return self._run(forward, journal, journal.wrote_to)
            finally:
                self.written = [name for name, tensor in self._tensors.items() if journal.wrote_to(tensor)]
                self.drew_random = journal.drew_random
                self.made_empty_tensors = journal.made_empty_tensors
                journal.restore()
                self._saved = {name: SavedTensor(self._tensors[name]) for name in self.written}

    def run(self, function: Callable[..., Any], mode: Mode = None, offloads: bool = False) -> Outcome:
        """``offloads``: what the backward needs waits on the host, or on disk if that is where it is made."""
        with isolated(), self._offloading() if offloads else nullcontext():
            constants = {name: tensor for name, tensor in self._tensors.items() if name not in self._saved}
            if self._private is not None:
                constants = {name: tensor for name, tensor in constants.items() if id(tensor) in self._private}
            precaution = _Precaution(constants)
            try:
                outcome = self._run(function, mode, lambda _: False)
            finally:
                overwritten = precaution.undo_writes()
                for saved in self._saved.values():
                    saved.restore()
            outcome.overwritten = overwritten
            return outcome

    def _offloading(self) -> AbstractContextManager[Any]:
        if self.is_on_accelerators:
            return torch.autograd.graph.save_on_cpu()
        return activations_on_disk(self._tensors.values())

    def _run(self, function: Callable[..., Any], mode: Mode, wrote_to: Callable[[Any], bool]) -> Outcome:
        outcome = Outcome()
        with ExitStack() as stack:
            stack.callback(RandomState().restore)
            for generator in (value for value in self._inputs if isinstance(value, torch.Generator)):
                stack.callback(generator.set_state, generator.get_state())
            inputs, leaves = stand_ins(self._inputs)
            arguments = {name: v for name, v in zip(self._names, inputs, strict=True) if isinstance(v, torch.Tensor)}
            histories = {name: tensor.grad_fn for name, tensor in arguments.items()}
            with self._harmlessly(mode), mode or nullcontext():
                returned = function(*inputs)
            outputs = {f"output {index}": value for index, value in enumerate(flatten(returned)[0])}
            tensors = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
            outcome.kinds = {name: _kind(value) for name, value in outputs.items()}
            outcome.strides = {name: Strides.of(value) for name, value in tensors.items()}
            outcome.shared = _shared_memory(tensors, arguments)
            watched = {**arguments, **self._held}
            changing = [name for name in watched if name in self._saved or wrote_to(self._tensors[name])]
            constant = {storage_key(watched[name]) for name in watched if name not in changing}
            for name, value in outputs.items():
                if isinstance(value, torch.Tensor):
                    outcome.outputs[name] = value.detach() if storage_key(value) in constant else copy_of_values(value)
                elif isinstance(value, (bool, int, float)):
                    outcome.outputs[name] = torch.tensor(value, device="cpu")
            roots = [*tensors.values(), *(v for name, v in arguments.items() if v.grad_fn is not histories[name])]
            if self._runs_backward and leaves and any(root.requires_grad for root in roots):
                self._backward(roots, leaves, mode, outcome)
                for name, value in tensors.items():
                    if storage_key(value) not in constant:
                        outcome.outputs[f"{name} after backward"] = copy_of_values(value)
            for name, tensor in watched.items():
                if name in self._saved or wrote_to(self._tensors[name]):
                    outcome.inputs[f"{name} after the call"] = copy_of_values(tensor)
            outcome.random = RandomState(("torch",))
        return outcome

    def _harmlessly(self, mode: Mode) -> AbstractContextManager[Any]:
        return HostFirst() if self.is_on_accelerators and getattr(mode, "changes_values", False) else nullcontext()

    def _backward(
        self, roots: list[torch.Tensor], leaves: dict[int, torch.Tensor], mode: Mode, outcome: Outcome
    ) -> None:
        seeded = [(root, _cotangent(root, seed)) for seed, root in enumerate(roots) if root.requires_grad]
        try:
            with gradient_sums.folded(leaves) as sums, without_autocast(), mode or nullcontext():
                gradients = torch.autograd.grad(
                    [root for root, _ in seeded], list(leaves.values()), [seed for _, seed in seeded], allow_unused=True
                )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outcome.backward_error = error
            return
        outcome.ran_backward = True
        outcome.has_sums = bool(sums)
        for position, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                outcome.gradients[f"{GRADIENT} {self._names[position]}"] = sums.get(position, gradient).detach()


def _is_a_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _kind(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"of type {type(value).__name__}"
    name = "Tensor" if type(value) is torch.nn.Parameter else type(value).__name__
    return f"a {name} that requires grad" if value.requires_grad else f"a {name}"


def _cotangent(root: torch.Tensor, seed: int) -> torch.Tensor:
    """Random, because ones cancel in the backward of a softmax or a normalization; the same in every dtype."""
    if not has_strides(root) or type(root.detach()) is not torch.Tensor:
        return root.detach().clone()
    generator = seeded_generator(root.device, seed)
    noise = torch.randn(root.shape, generator=generator, device=generator.device, dtype=torch.float32)
    return noise.bfloat16().to(root.device, root.dtype)


def _shared_memory(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> dict[tuple[str, str], int]:
    spans: dict[int, list[tuple[str, int, int]]] = {}
    pairs: dict[tuple[str, str], int] = {}
    for name, tensor in (*inputs.items(), *outputs.items()):
        if not has_strides(tensor) or not tensor.numel():
            continue
        start = int(tensor.storage_offset()) * tensor.element_size()
        end = start + extent(tensor)
        neighbours = spans.setdefault(storage_key(tensor), [])
        if name in outputs:
            pairs |= {(name, other): start - low for other, low, high in neighbours if low < end and start < high}
        neighbours.append((name, start, end))
    return pairs
