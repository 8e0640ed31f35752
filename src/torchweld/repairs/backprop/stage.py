"""backprop at run time: what must hold before the guards read ``.grad``. The graph's own call tests the rest."""

from torchweld.host.dynamo.values import Recipe
from torchweld.runtime.stages import Stage, StagedCall


class StillLeaves(Stage):
    """For the tensors that are no parameters. Reading ``.grad`` of one that has become no leaf would warn."""

    def __init__(self, finds: list[Recipe]) -> None:
        self._finds = finds

    def enter(self, call: StagedCall) -> bool:
        return all(find(call.scope).is_leaf for find in self._finds)
