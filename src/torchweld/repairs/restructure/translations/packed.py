"""A packed sequence stays padded, and a recurrent layer steps through it under a mask."""

from dataclasses import dataclass, replace

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.isolation import active_autocast
from torchweld.repairs.contract import where
from torchweld.repairs.restructure.translations import dense_forms
from torchweld.repairs.restructure.translations.tokens import WithTokens
from torchweld.repairs.restructure.translations.translation import by_name

_LAYERS = (torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM)
_MOST_CELLS = 64
"""In one call of a layer. They are unrolled, so more would take minutes to compile."""
_MOST_LENGTHS = 4
"""Each is a variant. With more, the layers round a fence serve every length."""


@dataclass(frozen=True)
class Padded:
    steps: Value
    within: Value
    lengths: Value
    is_sorted: bool


class PackedSequences(WithTokens[Padded]):
    name = "packed"
    errors = r"pack_padded_sequence"
    what = "a packed sequence"

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if function is pack_padded_sequence:
            return self._pack(cursor, by_name(("input", "lengths", "batch_first", "enforce_sorted"), args, kwargs))
        if args and (padded := self.meaning_of(cursor, args[0])):
            if function is pad_packed_sequence:
                parts = padded.steps, padded.within, padded.lengths, padded.is_sorted
                return self.form(cursor, dense_forms.unpacked, *parts, *args[1:], **kwargs)
            if function is isinstance:
                return cursor.wrap(issubclass(PackedSequence, cursor.specialized(args[1])))
            if cursor.type_of(callee) in _LAYERS and (given := by_name(("input", "hx"), args, kwargs)):
                return self._run(cursor, callee.realize(), padded, given.get("hx"))
        self.require_only_passed_on(cursor, callee, [*args, *kwargs.values()])
        return None

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> None:
        if self.meaning_of(cursor, receiver):
            raise self.decline(f"the call uses {name} of a packed sequence")

    def _pack(self, cursor: Cursor, given: dict[str, Value] | None) -> Value:
        if not given or not given.keys() >= {"input", "lengths"} or cursor.kind(given["input"]) != "tensor":
            raise self.decline("a sequence is packed in an unusual way")
        example = cursor.example(given["input"].realize())
        if example.dim() != 3 or example.dtype not in (torch.float32, torch.float64) or active_autocast():
            raise self.decline("what is packed is no batch of vectors in float32 or float64")
        batch_first, is_sorted = (
            bool(cursor.specialized(given.get(name, cursor.wrap(default))))
            for name, default in (("batch_first", False), ("enforce_sorted", True))
        )
        parts = self.form(cursor, dense_forms.packed, given["input"], given["lengths"], batch_first, is_sorted)
        steps, within, lengths = cursor.items(parts)
        self.record(
            cursor, "Dynamo cannot trace a packed sequence", "keeps it padded, and steps through it under a mask"
        )
        return self.token(cursor, Padded(steps, within, lengths, is_sorted), [], lengths)

    def _run(self, cursor: Cursor, layer: Value, padded: Padded, start: Value | None) -> Value:
        if not cursor.specialized(self.form(cursor, dense_forms.is_plain_recurrence, layer)) or active_autocast():
            raise self.decline("the recurrent layer has hooks, dropout or a forward of its own")
        module = cursor.peek(layer)
        length = cursor.specialized(cursor.method(padded.steps, "size", 0))
        lengths = self.learnt.setdefault(where(cursor)[1], set())
        lengths.add(length)
        if len(lengths) > _MOST_LENGTHS or length * module.num_layers * (1 + module.bidirectional) > _MOST_CELLS:
            raise self.decline("the sequences are too long, or of too many lengths, to be unrolled")
        steps, end = cursor.items(self.form(cursor, dense_forms.recurrence, layer, padded.steps, padded.within, start))
        return cursor.wrap((self.token(cursor, replace(padded, steps=steps), [], padded.lengths), end))
