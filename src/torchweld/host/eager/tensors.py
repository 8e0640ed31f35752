"""What torch tells of a tensor only in private, and what a graph may do to the tensors that it is given."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torchweld.host.eager.operator_calls import OperatorCall

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
map_leaves = _pytree.tree_map
TreeSpec = _pytree.TreeSpec
require = torch._check
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
KEEPS_ASSERTIONS = RELEASE >= (2, 10)
"""Older releases compile an assertion away if it stands in a subgraph, or has fixed its symbol's value."""
DIFFERENTIATES_LOOPS = RELEASE >= (2, 10)
"""In older releases the result of ``while_loop`` has no edge to its inputs, so not even a check's backward raises."""
_data_of: Callable[[torch.Tensor], torch.Tensor] = vars(torch._C.TensorBase)["data"].__get__

UNINITIALIZED = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def has_strides(tensor: torch.Tensor) -> bool:
    """Its sizes, strides and dtype say all about its values."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_ordinary(value: Any) -> bool:
    """A tensor or a parameter, of no subclass, that has strides."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and has_strides(value)


def holds_floats(value: Any) -> bool:
    """An ordinary tensor with at least one value, of a floating type that all kernels know."""
    is_float = is_ordinary(value) and value.is_floating_point() and value.element_size() > 1
    return is_float and not value.is_meta and value.numel() > 0


def is_all_zeros(value: Any) -> bool:
    with plain_tensors():
        # The first value usually settles it, and spares a pass over a weight.
        return holds_floats(value) and not value.detach()[(0,) * value.dim()] and not value.any()


def version(tensor: torch.Tensor) -> int | None:
    # A subclass may refuse the question, as a lazy module's parameter does.
    with torch._C.DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


def is_leaf(tensor: torch.Tensor) -> bool:
    """Asking raises for a view that was made without gradients, once its base has been written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def history_of(tensor: torch.Tensor) -> Any:
    """Its ``grad_fn``. None for such a view, which no gradient can pass."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Each is a dict or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_version(tensor: torch.Tensor, value: int | None) -> None:
    if value is None or tensor._version == value:
        return
    setter: Any = torch._C._autograd._unsafe_set_version_counter
    try:
        setter((tensor,), (value,))
    except TypeError:
        # Older releases take one tensor at a time.
        setter(tensor, value)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's data."""
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]
    return [tensor] if torch._C._has_storage(tensor) else []


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    parts = (tensor,) if type(tensor) is torch.Tensor and tensor.layout is torch.strided else inner_tensors(tensor)
    try:
        return parts[0].untyped_storage()._cdata if parts else id(tensor)
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def is_thin_subclass(value: Any) -> bool:
    """A subclass that holds its own data, and changes only how Python calls on it behave."""
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter or not issubclass(kind, torch.Tensor):
        return False
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not torch.nn.parameter.is_lazy(value)


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        # ``data`` runs no operator, and frozen weights have no history to lose.
        if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad:
            return _data_of(tensor)
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def copy_of_values(tensor: torch.Tensor) -> torch.Tensor:
    with plain_tensors():
        return tensor.detach().clone()


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and repeats included."""
    if not tensor.numel():
        return tensor.detach().clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Treat subclasses as the tensors that they are made of."""
    with torch._C.DisableTorchFunction():
        yield


_IN_PLACE = re.compile(
    r"[^_]_(\.\w+)?$|^i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)$|setitem|(batch|instance)_norm"
)
_DRAWS = re.compile(
    r"rand|dropout|bernoulli|nomial|normal(?!i)|uniform|poisson|(exponential|geometric|cauchy)_"
    r"|standard_gamma|dirichlet|rrelu|gumbel|fractional|attention"
)


def _nodes(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for part in parts for node in part.graph.nodes if node.op.startswith("call")]


def may_draw(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph may draw from torch's random stream, on any path."""
    return any(map(may_draw_at, _nodes(graph)))


def may_draw_at(node: torch.fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return OperatorCall(node.target, node.args, node.kwargs).is_random
    name = str(getattr(node.target, "__name__", node.target))
    if name == "scaled_dot_product_attention":
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    if "dropout" in name:
        given = {**dict(zip(("input", "p", "training"), node.args, strict=False)), **node.kwargs}
        return bool(given.get("p") != 0) and given.get("training", given.get("train")) is not False
    return bool(_DRAWS.search(name))


def may_assert(graph: torch.fx.GraphModule) -> bool:
    return any(re.search("assert|_check", str(node.target)) for node in _nodes(graph))


def may_write_in_place(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph may write to a tensor that it did not make itself."""
    return any(map(may_write_at, _nodes(graph)))


def may_write_at(node: torch.fx.Node, own_too: bool = False) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    if getattr(getattr(node.target, "_schema", None), "is_mutable", False) or node.kwargs.get("out") is not None:
        return True
    if name == "batch_norm" and (node.args[5] if len(node.args) > 5 else node.kwargs.get("training")) is False:
        return False
    is_in_place = bool(node.kwargs.get("inplace") or (_IN_PLACE.search(name) and name not in ("and_", "or_", "not_")))
    return is_in_place and (own_too or "norm" in name or not _writes_own(node))


def _writes_own(node: torch.fx.Node) -> bool:
    written = getattr(next(iter(node.args), None), "meta", {}).get("example_value")
    given = [part.meta.get("example_value") for part in node.graph.nodes if not part.op.startswith(("call", "output"))]
    if isinstance(written, torch.SymInt):
        return True
    theirs = {storage_key(part) for part in given if isinstance(part, torch.Tensor)}
    return isinstance(written, torch.Tensor) and storage_key(written) not in theirs
