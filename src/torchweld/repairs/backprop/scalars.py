"""Rates that change from step to step, as factors of tensors.

An operator's ``alpha``, ``value`` or ``weight`` is built into compiled code, so each new rate would need a variant. A
float64 tensor without dimensions computes and promotes as a Python float does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.values import Value, is_symbolic_float

Tensor = torch.Tensor
_FOREACH = "_foreach_"


class _Form(NamedTuple):
    tensors: int
    """How many operands stand ahead of the number."""
    keyword: str
    compute: Callable[..., Tensor]


def _add(base: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return base + other * factor


def _sub(base: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return base - other * factor


def _addcmul(base: Tensor, first: Tensor, second: Tensor, factor: Tensor) -> Tensor:
    return base + first * factor * second


def _addcdiv(base: Tensor, first: Tensor, second: Tensor, factor: Tensor) -> Tensor:
    return base + first * factor / second


def _lerp(base: Tensor, end: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(base, end, factor.to(base.dtype))


def _mul(base: Tensor, factor: Tensor) -> Tensor:
    return base * factor


def _div(base: Tensor, factor: Tensor) -> Tensor:
    return base / factor


_FORMS = {
    "add": _Form(2, "alpha", _add),
    "sub": _Form(2, "alpha", _sub),
    "addcmul": _Form(3, "value", _addcmul),
    "addcdiv": _Form(3, "value", _addcdiv),
    "lerp": _Form(2, "weight", _lerp),
    "mul": _Form(1, "other", _mul),
    "div": _Form(1, "other", _div),
}


def with_tensor_factors(cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
    """None unless this is such an operator, with a number that varies."""
    name = cursor.name_of(callee) or ""
    form = _FORMS.get(name.removeprefix(_FOREACH).removesuffix("_"))
    if form is None or not cursor.is_torch_operator(callee) or not kwargs.keys() <= {form.keyword}:
        return None
    given = [*([cursor.receiver(callee)] if cursor.is_method(callee) else []), *args, *kwargs.values()]
    if len(given) != form.tensors + 1:
        return None
    is_a_list = name.startswith(_FOREACH)
    columns = _columns(cursor, given) if is_a_list else [given]
    if not columns or not all(_fits(cursor, form, column) for column in columns):
        return None
    in_place = name.endswith("_")
    results = [cursor.call(_apply, form.compute, in_place, *column) for column in columns]
    return results[0] if not is_a_list else given[0] if in_place else cursor.wrap(tuple(results))


def _columns(cursor: Cursor, given: list[Value]) -> list[list[Value]]:
    """The operands of a ``_foreach_`` operator, for each of its tensors."""
    *lists, numbers = given
    if not all(cursor.kind(part) in ("list", "tuple") for part in lists):
        return []
    rows = [cursor.items(part) for part in lists]
    if cursor.kind(numbers) in ("list", "tuple"):
        rows.append(cursor.items(numbers))
    elif cursor.is_tensor(numbers) and cursor.example(numbers).dim() == 1:
        rows.append(cursor.items(cursor.method(numbers, "unbind")))
    else:
        rows.append([numbers] * len(rows[0]))
    return [list(column) for column in zip(*rows, strict=True)] if len(set(map(len, rows))) == 1 else []


def _fits(cursor: Cursor, form: _Form, column: list[Value]) -> bool:
    *operands, number = (value.realize() for value in column)
    if not all(cursor.kind(operand) == "tensor" for operand in operands):
        return False
    base, *others = map(cursor.example, operands)
    is_alike = all(other.dtype == base.dtype and other.shape == base.shape for other in others)
    if not (is_alike and base.is_floating_point()) or torch.is_grad_enabled():
        return False
    if cursor.kind(number) == "tensor":
        # The others take a tensor as it is.
        is_read = form.keyword in ("alpha", "value")
        return is_read and not cursor.example(number).dim() and cursor.example(number).is_floating_point()
    return is_symbolic_float(number) and not cursor.comes_from_data(number)


def _apply(compute: Callable[..., Tensor], in_place: bool, base: Tensor, *rest: Any) -> Tensor:
    """Traced. Like torch's kernels, it computes in float32 at least."""
    wide = torch.float64 if base.dtype == torch.float64 else torch.float32
    number = rest[-1]
    factor = number if isinstance(number, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * number
    result = compute(base.to(wide), *[other.to(wide) for other in rest[:-1]], factor.to(wide))
    return base.copy_(result) if in_place else result.to(base.dtype)
