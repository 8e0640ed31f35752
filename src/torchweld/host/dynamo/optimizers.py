"""Tracing an optimizer as the Python object that it is.

Dynamo's own stand-in runs ``_init_group`` for real, on the gradients from before the call, and traces the step as if
it were ``capturable``, with its bias corrections in float32.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import guards, trace_rules, variables
from torch._dynamo.variables.builder import VariableBuilder
from torch.amp import grad_scaler
from torch.optim import Optimizer, optimizer

from torchweld.host.dynamo.places import is_infrastructure
from torchweld.host.dynamo.values import Value, is_symbolic_float, is_tensor, unwrapped
from torchweld.host.patching import patched

NORMS = torch._foreach_norm
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_
UPDATE_SCALE = torch._amp_update_scale_
READ_COUNTER = optimizer._get_value
"""Eager's step reads its counters into Python floats with this. A traced step keeps the tensors."""


def plain_optimizers(is_wanted: Callable[[Optimizer], bool]) -> AbstractContextManager[None]:
    def wrap(original: Any, builder: Any, value: Any) -> Value:
        if not (issubclass(type(value), Optimizer) and is_wanted(value)):
            return original(builder, value)
        for state in value.state.values():
            for tensor in state.values() if isinstance(state, dict) else ():
                # A CUDA graph may write only to inputs that stay where they are.
                if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                    torch._dynamo.mark_static_address(tensor, guard=False)
        builder.install_guards(guards.GuardBuilder.TYPE_MATCH)
        plain = variables.UserDefinedObjectVariable(value, source=builder.source)
        return builder.tx.output.side_effects.track_object_existing(value, plain)

    return patched(VariableBuilder, "_wrap", wrap)


def symbolic_bases() -> AbstractContextManager[None]:
    """``beta ** counter`` would make a tensor of ``beta`` by reading it, and so need a variant for each value."""

    def call(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Value:
        if builtin.fn is operator.pow and len(args) == 2 and is_tensor(args[1]):
            base, exponent = (value.realize() for value in args)
            if (
                is_symbolic_float(base)
                and type(exponent) is variables.TensorVariable
                and exponent.dtype is torch.float64
            ):
                ones = variables.TorchInGraphFunctionVariable(torch.ones_like).call_function(tx, [exponent], {})
                args = [original(variables.BuiltinVariable(operator.mul), tx, [ones, base], {}), exponent]
        return original(builtin, tx, args, kwargs)

    return patched(variables.BuiltinVariable, "call_function", call)


@contextmanager
def traced_scalers() -> Iterator[None]:
    """Dynamo skips ``GradScaler``'s file, and takes the function that starts its notes for an operator."""

    def look_up(original: Any, found: object, *rest: Any, **options: Any) -> Any:
        is_for_notes = found is grad_scaler._refresh_per_optimizer_state
        return variables.UserFunctionVariable if is_for_notes else original(found, *rest, **options)

    def check(original: Any, file: Any, *rest: Any, **options: Any) -> Any:
        result = original(file, *rest, **options)
        return type(result)(False, "inlined by torchweld") if file == grad_scaler.__file__ else result

    with patched(trace_rules, "check_file", check), patched(trace_rules, "lookup", look_up):
        yield


def is_plain(value: Value) -> bool:
    value = unwrapped(value)
    return type(value) is variables.UserDefinedObjectVariable and issubclass(type(value.value), Optimizer)


def kept_from_dynamo(method: object) -> Value | None:
    """The function behind one of torch's own methods that it keeps Dynamo out of, though it can be traced."""
    if type(method) is not FunctionType or method.__name__ not in ("zero_grad", "_init_group"):
        return None
    own = method.__dict__.get("__wrapped__")
    if type(own) is not FunctionType or not all(is_infrastructure(f.__code__.co_filename) for f in (method, own)):
        return None
    return variables.UserFunctionVariable(own)


def start_symbolic(number: Value) -> None:
    """Dynamo would compile for a float's first value, and make it an input only once it has seen a second."""
    with torch._dynamo.config.patch(assume_static_by_default=False):
        number.realize()
