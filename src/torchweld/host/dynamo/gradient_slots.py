"""One ``.grad`` for each tensor of a trace.

An operator that returns its operand, as ``weight -= update`` does, gives Dynamo a second stand-in for one tensor. It
would keep an assignment to ``.grad`` with the stand-in, and so lose it, or read a gradient from before the call.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator

from torchweld.host.dynamo.cursor import Declined
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.tensors import RELEASE
from torchweld.host.patching import patched

_NAMES = ("grad", "_grad")
_GET_ATTRIBUTE = "var_getattr" if RELEASE < (2, 14) else "tp_getattro_impl"


@contextmanager
def one_gradient_for_each_tensor() -> Iterator[None]:
    def load(original: Any, tensor: Value, tx: Any, name: str) -> Value:
        return original(_first_stand_in(tensor, tx) if name in _NAMES else tensor, tx, name)

    def store(original: Any, effects: Any, owner: Value, name: str, *rest: Any, **options: Any) -> None:
        if name in _NAMES and isinstance(owner, variables.TensorVariable):
            owner = _first_stand_in(owner, InstructionTranslator.current_tx())
        original(effects, owner, name, *rest, **options)

    with patched(variables.TensorVariable, _GET_ATTRIBUTE, load), patched(SideEffects, "store_attr", store):
        yield


def deletions_kept() -> AbstractContextManager[None]:
    """Dynamo puts ``del tensor.name`` into the graph, where a compiler drops it."""

    def call(original: Any, tensor: Value, tx: Any, name: str, args: Any, kwargs: Any) -> Value:
        if name != "__delattr__":
            return original(tensor, tx, name, args, kwargs)
        if args[0].as_python_constant() != "grad" or RELEASE < (2, 13):
            raise Declined("an attribute of a tensor is deleted")
        tx.output.side_effects.store_attr(tensor, "grad", nothing := variables.ConstantVariable.create(None))
        return nothing

    return patched(variables.TensorVariable, "call_method", call)


def _first_stand_in(tensor: Value, tx: Any) -> Value:
    fake = tensor.as_proxy().node.meta.get("example_value")
    if tensor.as_proxy().node.op != "placeholder" and fake is not None:
        for known in (*tx.output.input_source_to_var.values(), *tx.output.leaf_var_creation_order):
            if isinstance(known, variables.TensorVariable) and known.as_proxy().node.meta.get("example_value") is fake:
                return known
    return tensor
