"""Sparse, packed and jagged computations in dense operators. Dynamo traces these; nothing runs them.

A branch on a tensor here becomes an assumption, so eager answers a call for which the form does not hold.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld.host.eager.layouts import known_extremes
from torchweld.host.eager.modes import has_hooks
from torchweld.host.eager.tensors import require


def give_up() -> None:
    """The repair declines when the trace calls this. An exception could be caught by the program."""


def _rule_out(unusual: Any) -> None:
    if unusual:
        give_up()


def _longest(lengths: Tensor) -> Any:
    longest = lengths.max().item()
    require(longest >= 1)
    return longest


# Sparse matrices


def coo_indices(indices: Tensor) -> tuple[Tensor, Tensor]:
    return indices[0], indices[1]


def csr_indices(starts: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.arange(columns.size(0), dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts.contiguous(), places, right=True) - 1, columns


def checked_indices(indices: Tensor, values: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    _rule_out(indices.size(0) != 2 or indices.size(1) != values.size(0))
    rows, columns = coo_indices(indices)
    _rule_out(((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).any())
    return rows, columns


def sparse_product(rows: Tensor, columns: Tensor, values: Tensor, height: int, dense: Tensor) -> Tensor:
    terms = dense.index_select(0, columns) * (values[:, None] if dense.dim() == 2 else values)
    return dense.new_zeros((height, *dense.shape[1:])).index_add(0, rows, terms)


def finite_product(rows: Tensor, columns: Tensor, values: Tensor, height: int, dense: Tensor) -> Tensor:
    """Only then is it the same whether two entries at one place are summed before the product or after it."""
    product = sparse_product(rows, columns, values, height, dense)
    _rule_out(~product.isfinite().all())
    return product


# Packed sequences, which stay padded: time comes first, and the batch keeps its order.


def packed(padded: Tensor, lengths: Any, batch_first: bool, enforce_sorted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The steps, which of them are within their sequence, and the lengths."""
    steps = padded.transpose(0, 1) if batch_first else padded
    lengths = lengths.to(torch.int64, copy=True) if isinstance(lengths, Tensor) else torch.tensor(lengths)
    _rule_out(lengths.dim() != 1 or lengths.size(0) != steps.size(1) or steps.numel() == 0)
    _rule_out(lengths.dtype != torch.int64 or lengths.device.type != "cpu")
    # The lengths are on the host, so an assertion waits for nothing.
    odd = ((lengths < 1) | (lengths > steps.size(0))).sum()
    require((odd + (lengths[1:] > lengths[:-1]).sum() if enforce_sorted else odd).item() < 1)
    within = (torch.arange(steps.size(0), device=steps.device)[:, None] < lengths.to(steps.device))[..., None]
    # Whatever the padding holds, it reaches no result and no gradient.
    return torch.where(within, steps, 0), within, lengths


def is_plain_recurrence(module: Any) -> bool:
    """Dropout between layers would draw for the packed layout."""
    drops = module.training and module.dropout != 0 and module.num_layers > 1
    is_torchs = "forward" not in module.__dict__ and type(module).forward.__module__ == "torch.nn.modules.rnn"
    return is_torchs and not (drops or has_hooks(module))


def recurrence(module: Any, steps: Tensor, within: Tensor, given: Any) -> tuple[Tensor, Any]:
    """Past its end, a sequence keeps its state."""
    directions = ("", "_reverse") if module.bidirectional else ("",)
    widths = [module.proj_size or module.hidden_size, *([module.hidden_size] if module.mode == "LSTM" else [])]
    shapes = [(module.num_layers * len(directions), steps.size(1), width) for width in widths]
    if given is None:
        starts = [steps.new_zeros(shape) for shape in shapes]
    else:
        _rule_out(isinstance(given, Tensor) == (module.mode == "LSTM"))
        starts = list(given) if module.mode == "LSTM" else [given]
    _rule_out([tuple(start.shape) for start in starts] != shapes or any(s.dtype != steps.dtype for s in starts))
    ends: list[list[Tensor]] = []
    for layer in range(module.num_layers):
        outputs = []
        for direction in directions:
            suffix = f"l{layer}{direction}"
            gates = _linear(module, f"ih_{suffix}", steps).unbind()
            state = [start[len(ends)] for start in starts]
            seen = []
            for time in range(len(gates) - 1, -1, -1) if direction else range(len(gates)):
                new = _cell(module, suffix, gates[time], state)
                state = [torch.where(within[time], new[part], state[part]) for part in range(len(state))]
                seen.append(state[0])
            outputs.append(torch.stack(seen[::-1] if direction else seen))
            ends.append(state)
        steps = torch.cat(outputs, -1)
    final = [torch.stack([end[part] for end in ends]) for part in range(len(starts))]
    return steps, tuple(final) if module.mode == "LSTM" else final[0]


def _linear(module: Any, name: str, given: Tensor) -> Tensor:
    return F.linear(given, getattr(module, f"weight_{name}"), getattr(module, f"bias_{name}") if module.bias else None)


def _cell(module: Any, suffix: str, from_input: Tensor, state: list[Tensor]) -> list[Tensor]:
    from_state = _linear(module, f"hh_{suffix}", state[0])
    if module.mode == "GRU":
        given, kept = from_input.chunk(3, -1), from_state.chunk(3, -1)
        new = (given[2] + (given[0] + kept[0]).sigmoid() * kept[2]).tanh()
        return [new + (given[1] + kept[1]).sigmoid() * (state[0] - new)]
    gates = from_input + from_state
    if module.mode != "LSTM":
        return [gates.tanh() if module.mode == "RNN_TANH" else gates.relu()]
    admit, forget, new, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return [F.linear(hidden, getattr(module, f"weight_hr_{suffix}")) if module.proj_size else hidden, cell]


def unpacked(
    steps: Tensor,
    within: Tensor,
    lengths: Tensor,
    was_sorted: bool,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    steps = torch.where(within, steps, padding_value)
    if total_length is None:
        longest = _longest(lengths)
        require(longest <= steps.size(0))
        steps = steps.narrow(0, 0, longest)
    else:
        _rule_out(lengths.max() > total_length)
        steps = F.pad(steps, (0, 0, 0, 0, 0, total_length - steps.size(0)), value=padding_value)
    # Eager lays the result out by time, unless it has to put the batch back in order.
    if batch_first and not was_sorted:
        return steps.transpose(0, 1).clone(memory_format=torch.contiguous_format), lengths.clone()
    steps = steps.clone(memory_format=torch.contiguous_format)
    return steps.transpose(0, 1) if batch_first else steps, lengths.clone()


# Jagged tensors


def jagged_attention(query: Any, key: Any, value: Any, scale: float | None) -> Tensor:
    """Each is padded to its longest sequence, as eager does on the CPU."""
    _rule_out(any(part.lengths() is not None or part.size(0) != query.size(0) for part in (query, key, value)))
    _rule_out((key.offsets() != value.offsets()).any() | _is_odd(query) | _is_odd(key) | _is_odd(value))
    (queries, _), (keys, within), (values, _) = [_padded(part) for part in (query, key, value)]
    attended = F.scaled_dot_product_attention(queries, keys, values, within[:, None, None], scale=scale)
    offsets = query.offsets()
    places = torch.arange(query.transpose(1, 2).values().size(0), device=offsets.device)
    owners = torch.searchsorted(offsets, places, right=True) - 1
    rows = attended.transpose(1, 2)[owners, places - offsets[owners]].contiguous()
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **known_extremes(query)).transpose(1, 2)


def _is_odd(jagged: Any) -> Tensor:
    """A sequence is empty, or some rows belong to none."""
    offsets = jagged.offsets()
    rows = jagged.transpose(1, 2).values().size(0)
    return (offsets[1:] <= offsets[:-1]).any() | (offsets[0] != 0) | (offsets[-1] != rows)


def _padded(jagged: Any) -> tuple[Tensor, Tensor]:
    rows, offsets = jagged.transpose(1, 2).values(), jagged.offsets()
    lengths = offsets[1:] - offsets[:-1]
    places = torch.arange(_longest(lengths), device=offsets.device)
    within = places < lengths[:, None]
    taken = rows[offsets[:-1, None] + torch.where(within, places, 0)]
    return torch.where(within[..., None, None], taken, 0).transpose(1, 2), within
