"""Two ways to learn how much of a difference rounding can explain: compute in a wider type, or round differently."""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchweld.host.eager.devices import allows_tf32, seeded_generator
from torchweld.host.eager.modes import current_backward_node
from torchweld.host.eager.operator_calls import OperatorCall, OperatorRewrite
from torchweld.host.eager.tensors import map_leaves, tensors_in

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_HALF_TO_FULL = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_TF32_EPSILON = 2.0**-10
_REFUSES_MIXED_TYPES = re.compile(r"conv(_transpose)?\dd|scaled_dot_product_attention")


def _widened(wider: dict[torch.dtype, torch.dtype], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(wider[value.dtype]) if value.dtype in wider else value
    return wider.get(value, value) if isinstance(value, torch.dtype) else value


def _depends_on_dtype(call: OperatorCall) -> bool:
    """Foreign kernels take only the types that they know, and draws and bit casts change with the type."""
    is_foreign = not call.name.startswith(("aten::", "prims::"))
    return call.is_random or is_foreign or (call.name, call.overload) == ("aten::view", "dtype")


def _is_a_product(call: OperatorCall) -> bool:
    return call.name.endswith("mm") or "convolution" in call.name


def _may_use_tf32(call: OperatorCall, result: torch.Tensor) -> bool:
    """Eager's kernel may decline it, as for small sizes, where the compiled one does not."""
    return result.is_cuda and result.dtype is torch.float32 and _is_a_product(call) and allows_tf32(call.name)


class NarrowCalls(OperatorRewrite):
    """Notes the types given to the operators that cannot be widened, and whether the products are narrow."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: dict[str, deque[list[torch.dtype]]] = defaultdict(deque)
        self.multiplies_in_half = False

    def rewrite(self, call: OperatorCall) -> Any:
        if _is_a_product(call):
            self.multiplies_in_half |= any(tensor.dtype in _HALF_TO_FULL for tensor in tensors_in(call.args))
        if _depends_on_dtype(call):
            self.dtypes[call.name].append([tensor.dtype for tensor in tensors_in((call.args, call.kwargs))])
        return call.run()


class _AgreeingTypes(TorchFunctionMode):
    """Some functions, such as a convolution with a bias, refuse mixed types before any operator is called."""

    def __init__(self, widen: Callable[[Any], Any]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _REFUSES_MIXED_TYPES.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = map_leaves(self._widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


class Widening(OperatorRewrite):
    """Computes in float64, or in float32 where the graph multiplies in half precision.

    Each operand is widened as it is used, so no wide copy of the weights is kept.
    """

    changes_values = True

    def __init__(self, narrow: NarrowCalls) -> None:
        super().__init__()
        self._dtypes = {name: dtypes.copy() for name, dtypes in narrow.dtypes.items()}
        self._widen = partial(_widened, _HALF_TO_FULL if narrow.multiplies_in_half else _WIDER)
        self._agreeing = _AgreeingTypes(self._widen)

    def __enter__(self) -> Any:
        self._agreeing.__enter__()
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        self._agreeing.__exit__(*raised)

    def rewrite(self, call: OperatorCall) -> Any:
        widened = self._widen
        if _depends_on_dtype(call):
            dtypes = iter(self._dtypes[call.name].popleft())
            result = _run_on_copies(call, lambda leaf: leaf.to(next(dtypes)) if torch.is_tensor(leaf) else leaf)
            return result if call.is_view or call.written() else map_leaves(widened, result)
        if call.name == "aten::_to_copy" and current_backward_node() is not None and not torch.is_grad_enabled():
            # Autograd hands a narrow input its gradient in that input's type, and accepts no other.
            return call.run()
        if call.is_view:
            return _run_on_copies(call, lambda leaf: leaf if torch.is_tensor(leaf) else widened(leaf))
        result = _run_on_copies(call, widened)
        return result if call.written() else map_leaves(widened, result)


def _run_on_copies(call: OperatorCall, convert: Callable[[Any], Any]) -> Any:
    """Run on converted operands, and carry each write back to the tensor that it was meant for."""
    written = {id(tensor) for tensor in call.written()}
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def converted(leaf: Any) -> Any:
        copy = convert(leaf)
        if id(leaf) in written and copy is not leaf:
            originals[id(copy)] = (leaf, copy)
        return copy

    result = OperatorCall(call.operator, *map_leaves(converted, (call.args, call.kwargs))).run()
    for original, copy in originals.values():
        original.copy_(copy)
    return map_leaves(lambda leaf: originals[id(leaf)][0] if id(leaf) in originals else leaf, result)


class OtherRounding(OperatorRewrite):
    """Moves each computed value by about one rounding error, as another order of operations would.

    This shows what float64 cannot: a tie in ``topk`` or a value on the edge of ``floor`` that eager happens to
    resolve as float64 does. It also works where float64 is not available.
    """

    changes_values = True

    def __init__(self, seed: int, least_error: float = 0.0) -> None:
        super().__init__()
        self._generator_on = cache(partial(seeded_generator, seed=seed))
        self._least_error = least_error

    def rewrite(self, call: OperatorCall) -> Any:
        result = call.run()
        if call.is_view or call.written():
            return result
        for value in tensors_in(result):
            if type(value) is torch.Tensor and value.layout is torch.strided and value.dtype in _WIDER:
                error = _TF32_EPSILON if _may_use_tf32(call, value) else torch.finfo(value.dtype).eps
                self._disturb(value, max(error, self._least_error), uninitialized="empty" in call.name)
        return result

    def _disturb(self, value: torch.Tensor, error: float, uninitialized: bool) -> None:
        if value.is_complex() or 0 in value.stride():
            return
        generator = self._generator_on(value.device)
        noise = torch.rand(value.shape, generator=generator, device=generator.device).to(value.device) * 2 - 1
        if uninitialized:
            value.copy_(noise * 1e4)
            return
        # Whole numbers are counts, indices and masks, which every order of operations gets exactly.
        moved = value + value * noise * error
        value.copy_(torch.where(value == value.round(), value, moved))
