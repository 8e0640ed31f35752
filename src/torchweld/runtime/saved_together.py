"""Saving many small inputs with one operator, as for the weights and the optimizer's state of a training step."""

import torch

from torchweld.host.eager.copying import copy_each
from torchweld.host.eager.tensors import set_version, versions
from torchweld.runtime.calls import Values


class SavedTogether:
    """One call's copies. They are plain, dense and of fixed sizes, so a later call can use the same memory."""

    __slots__ = ("_copies", "_tensors", "_versions")

    def __init__(self, tensors: Values) -> None:
        with torch.inference_mode(False):
            self._copies = [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]

    def save(self, tensors: Values) -> None:
        self._tensors = tensors
        self._versions = versions(tensors)
        copy_each(self._copies, tensors)

    def restore_version(self, index: int) -> None:
        set_version(self._tensors[index], self._versions[index])

    def restore(self) -> None:
        copy_each(self._tensors, self._copies)
        for index in range(len(self._tensors)):
            self.restore_version(index)

    def forget(self) -> None:
        self._tensors = ()


class SpareCopies:
    """A graph's own. A call on another thread finds none, and makes its own."""

    def __init__(self) -> None:
        self._spare: list[SavedTogether] = []

    def __reduce__(self) -> tuple[object, ...]:
        return SpareCopies, ()

    def take(self, tensors: Values) -> SavedTogether:
        try:
            saved = self._spare.pop()
        except IndexError:
            saved = SavedTogether(tensors)
        saved.save(tensors)
        return saved

    def give_back(self, saved: SavedTogether) -> None:
        saved.forget()
        self._spare[:] = [saved]
