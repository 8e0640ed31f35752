"""Guards on the order of a mapping's keys, where Dynamo has none.

It does not guard the order of unpacked keywords. For an OrderedDict it guards the order of the dict underneath, which
``move_to_end`` leaves alone, and ``popitem`` guards no key at all.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch._dynamo import guards

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.values import Value, path_helpers, source_name


class KeyOrder(Listener):
    def unpacks(self, cursor: Cursor, mapping: Value) -> None:
        if cursor.is_from_outside(mapping) and cursor.kind(mapping) == "dict":
            origin = mapping.realize().source
            keys = tuple(cursor.reader(origin)(cursor.scope))
            if len(keys) > 1 and all(type(key) is str for key in keys):
                guard_keys(origin, keys)

    def finish(self, cursor: Cursor) -> None:
        output = cursor._output
        for found, value, origin in cursor._tracked():
            if not issubclass(type(found), OrderedDict):
                continue
            keys = tuple(OrderedDict.keys(found))
            if output.side_effects.is_modified(value) and all(type(key) in (str, int) for key in keys):
                guard_keys(origin, keys)
            elif len(keys) > 1 and not output.guard_on_key_order.isdisjoint((origin, source_name(origin))):
                # The keys themselves may be ids, which differ between like layers.
                _install(origin, "key_places", _places(found))


def _places(mapping: Any) -> tuple[int, ...]:
    """Where each key of an OrderedDict stands in the dict underneath."""
    places = {key: place for place, key in enumerate(dict.keys(mapping))}
    return tuple(places[key] for key in OrderedDict.keys(mapping))


def guard_keys(origin: Any, keys: tuple[Any, ...]) -> None:
    _install(origin, "tuple", keys)


def guard_dir(origin: Any, names: list[str]) -> None:
    _install(origin, "dir", names)


def _install(origin: Any, view: str, expected: Sequence[Any]) -> None:
    guards.install_guard(origin.make_guard(functools.partial(_guard, view=view, expected=expected)))


def _guard(builder: Any, guard: Any, view: str, expected: Sequence[Any]) -> None:
    # The manager of a dict whose order is guarded takes no test of ours, so this one runs after all others.
    test = [f"{view}({guard.name}) == {expected!r}"]
    builder.add_python_lambda_leaf_guard_to_root(test, test, {**path_helpers(), "key_places": _places})
