"""The Python objects that the trace has read and written so far."""

from collections.abc import Iterable
from typing import Any

from torchweld.host.cursor.history import History
from torchweld.host.values import DEFERRED, Recipe, reader, source_name


class Effects(History):
    def changed_objects(self) -> list[tuple[Any, Recipe]]:
        """The objects from before the call that the trace has written to so far, and how to find them again."""
        effects = self._output.side_effects
        by_id = {id(found): found for found in effects.keepalive}
        changed = []
        for key, value in effects.id_to_variable.items():
            origin = getattr(value, "source", None) or getattr(getattr(value, "mutable_local", None), "source", None)
            marker = type(getattr(value, "mutation_type", None) or getattr(value, "mutable_local", None)).__name__
            if origin is None or marker.endswith("New") or not effects.is_modified(value):
                continue
            if source_name(origin) != f"L[{DEFERRED!r}]":
                changed.append((by_id.get(key), reader(origin, self._output.global_scope)))
        return changed

    def changes(self, objects: Iterable[int]) -> bool:
        """Whether the trace has written to any of the objects with these ids."""
        return not {id(found) for found, _ in self.changed_objects()}.isdisjoint(objects)

    def rebinds(self, names: set[str]) -> bool:
        """Whether the trace has assigned to a global or an attribute with one of these names."""
        return any(not names.isdisjoint(written) for written in self._output.side_effects.store_attr_mutations.values())
