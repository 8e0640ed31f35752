"""What a trace says that its calls will write."""

from torchweld.host.cursor import Cursor
from torchweld.host.hooks import Listener
from torchweld.host.values import Recipe


class Footprint(Listener):
    def __init__(self) -> None:
        self.written: list[Recipe] = []

    def finish(self, cursor: Cursor) -> None:
        self.written = [recipe for _, recipe in cursor.changed_objects()]
