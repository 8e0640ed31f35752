"""Outputs that share memory with what the compiled backward has saved.

A backend may hand one out under a version counter of its own. The caller's write in place then spoils the backward with
no error. It may also save an output that eager does not, and so refuse a write that eager allows.
"""

from collections.abc import Iterable

import torch
from torch.autograd.graph import Node

from torchweld.host.eager.backward import saved_by
from torchweld.host.eager.tensors import is_ordinary, storage_key, version
from torchweld.runtime.calls import Values


def positions_of_saved(nodes: Iterable[Node], inputs: Values, outputs: Values) -> list[int]:
    """A view of an input is left out, since it shares the input's counter."""
    saved = {storage_key(tensor) for node in nodes for tensor in saved_by(node) if is_ordinary(tensor)}
    saved -= {storage_key(tensor) for tensor in inputs if is_ordinary(tensor)}
    return [at for at, output in enumerate(outputs) if is_ordinary(output) and storage_key(output) in saved]


class SavedOutputs:
    """Those of one call. They are detached, since the call's nodes own this."""

    def __init__(self, outputs: Values, positions: Iterable[int]) -> None:
        self._handed_out = [(at, outputs[at].detach(), version(outputs[at])) for at in positions]

    def written(self) -> list[int]:
        return [at for at, output, then in self._handed_out if version(output) != then]

    def mark_written(self, replayed: Values) -> None:
        """Eager's nodes then raise if they have saved such an output, as they would have."""
        for at in self.written():
            torch.autograd.graph.increment_version(replayed[at])
