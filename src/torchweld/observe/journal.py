"""Saving tensors just before they are overwritten."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchweld.host.eager.collectives import collectives_refused
from torchweld.host.eager.launches import written_by_launch
from torchweld.host.eager.operator_calls import OperatorCall, OperatorRewrite
from torchweld.host.eager.tensors import (
    UNINITIALIZED,
    flatten,
    may_draw,
    may_write_in_place,
    plain_tensors,
    set_version,
    storage_key,
    tensors_in,
    version,
)
from torchweld.observe.streams import random_streams_kept
from torchweld.rank import is_distributed

_TRUTH_VALUES = ("aten::is_nonzero", "aten::equal", "aten::allclose")


class SavedTensor:
    """A tensor's values and version, put back so that a pending backward notices nothing."""

    __slots__ = ("_memory", "_values", "_version", "tensor")

    def __init__(self, tensor: torch.Tensor, values: bool = True) -> None:
        """Without ``values``, only its place in memory is saved."""
        self.tensor = tensor
        self._version = version(tensor)
        with plain_tensors():
            self._memory = tensor.data
            self._values = _without_repeats(self._memory).clone() if values else None

    def as_it_was(self) -> torch.Tensor:
        """A new tensor with the saved values."""
        assert self._values is not None
        return self._values.expand_as(self._memory).clone()

    def restore_version(self) -> None:
        set_version(self.tensor, self._version)

    def restore(self) -> None:
        with plain_tensors(), torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
            if self._values is not None:
                _without_repeats(self._memory).copy_(self._values)
            if storage_key(self.tensor) != storage_key(self._memory) or self.tensor.shape != self._memory.shape:
                self.tensor.data = self._memory
        self.restore_version()


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to, but its one real row can."""
    if tensor.layout is torch.strided:
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if stride == 0 and size > 1:
                tensor = tensor.narrow(dim, 0, 1)
    return tensor


class WriteJournal(OperatorRewrite):
    """While active, saves each watched tensor that an operator writes to. Nothing else is copied."""

    def __init__(self, watched: Iterable[object] = ()) -> None:
        super().__init__()
        self._watched: dict[int, list[torch.Tensor]] = {}
        self._saved: dict[int, SavedTensor] = {}
        self._repointed: dict[int, SavedTensor] = {}
        self._has_peers = is_distributed()
        self.operators = 0
        self.written_memory: list[int] = []
        """The watched memory that each write went to, in order."""
        self.drew_random = self.read_a_truth_value = self.made_empty_tensors = False
        for value in watched:
            self.watch(value)

    def watch(self, value: object) -> None:
        if isinstance(value, torch.Tensor):
            self._watched.setdefault(storage_key(value), []).append(value)

    def rewrite(self, call: OperatorCall) -> Any:
        name = call.name
        if name in ("aten::set_", "aten::shallow_copy_data_"):
            # The tensor gets other memory, and the values in its present memory stay as they are.
            self._before_repointing(call.args[0])
            return call.run()
        self.made_empty_tensors |= name.removeprefix("aten::") in UNINITIALIZED
        if name in _TRUTH_VALUES or (name == "aten::_local_scalar_dense" and call.args[0].dtype is torch.bool):
            self.read_a_truth_value = True
        self._before_operator(call.written(), call.is_random)
        if name.startswith("aten::") or "c10d" in name or not self._has_peers:
            return call.run()
        with collectives_refused(name):
            return call.run()

    def rewrite_higher_order(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = flatten((args, kwargs))[0]
        bodies = [leaf for leaf in leaves if isinstance(leaf, torch.fx.GraphModule)]
        self.made_empty_tensors |= bool(bodies)
        # What happens inside is out of sight, so any operand may be written unless the bodies show otherwise.
        if "triton" in operator.name():
            written = written_by_launch(kwargs)
        else:
            written = tensors_in(leaves) if any(map(may_write_in_place, bodies)) else []
        self._before_operator(written, any(map(may_draw, bodies)))
        return operator(*args, **kwargs)

    def _before_operator(self, written: list[torch.Tensor], random: bool) -> None:
        self.operators += 1
        self.drew_random |= random
        for target in written:
            if storage_key(target) in self._watched:
                self.written_memory.append(storage_key(target))
            for tensor in self._watched.get(storage_key(target), ()):
                if id(tensor) not in self._saved:
                    self._saved[id(tensor)] = SavedTensor(tensor)

    def _before_repointing(self, tensor: torch.Tensor) -> None:
        if any(tensor is watched for watched in self._watched.get(storage_key(tensor), ())):
            self._repointed.setdefault(id(tensor), SavedTensor(tensor, values=False))

    def repointed(self, value: object) -> bool:
        return id(value) in self._repointed

    def wrote_to(self, value: object) -> bool:
        return id(value) in self._saved

    def restore(self) -> None:
        for saved in reversed([*self._repointed.values(), *self._saved.values()]):
            saved.restore()
        self._repointed.clear()
        self._saved.clear()


@contextmanager
def writes_undone(watched: Iterable[object] = ()) -> Iterator[WriteJournal]:
    """Run operators, and leave the watched tensors and the random streams as they were."""
    journal = WriteJournal(watched)
    with random_streams_kept():
        try:
            with journal:
                yield journal
        finally:
            journal.restore()
