"""Attention over jagged tensors, where torch has no fused kernel and goes by way of a layout that cannot be traced."""

import torch

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.layouts import ragged_dimension
from torchweld.repairs.restructure.translations import dense_forms
from torchweld.repairs.restructure.translations.translation import Translation, by_name

_TENSORS = ("query", "key", "value")
_SWITCHES = ("attn_mask", "dropout_p", "is_causal", "enable_gqa")


class JaggedAttention(Translation):
    name = "jagged-attention"
    errors = r"_nested_tensor_from_tensor_list|scaled_dot_product_attention.*NestedTensor"

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if cursor.peek(callee) is not torch.nn.functional.scaled_dot_product_attention:
            return None
        given = by_name((*_TENSORS, *_SWITCHES, "scale"), args, kwargs)
        if not given or len(args) > 6 or not all(name in given and cursor.is_tensor(given[name]) for name in _TENSORS):
            return None
        examples = query, key, value = [cursor.example(given[name].realize()) for name in _TENSORS]
        if not all(part.layout is torch.jagged and part.is_cpu for part in examples):
            return None
        if any(cursor.is_tensor(given[name]) or cursor.specialized(given[name]) for name in given.keys() & _SWITCHES):
            raise self.decline("the attention has a mask or dropout, or shares heads")
        is_usual = all(part.dim() == 4 and ragged_dimension(part) == 2 for part in examples)
        if not (is_usual and query.size(1) == key.size(1) == value.size(1)) or active_autocast():
            raise self.decline("the attention is not over batch, heads, a ragged length and features")
        self.record(cursor, "Dynamo cannot trace attention over jagged tensors", "pads them, and attends under a mask")
        return self.form(cursor, dense_forms.jagged_attention, *(given[name] for name in _TENSORS), given.get("scale"))
