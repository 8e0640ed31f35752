"""Python that Dynamo does not trace and a backend does: what stands behind custom operators, and patches of torch.

No guard watches it, and what it reads is built into the compiled code. Another process may compile or load that code
only if all of it is the same there.
"""

import dis
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch
from torch._library import custom_ops
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.fingerprints import digest, is_a_value, sketch
from torchweld.host.dynamo.graphs import graphs_in, operator_name, qualified_name
from torchweld.host.dynamo.places import is_infrastructure, is_installed
from torchweld.host.pickling.marks import Unportable
from torchweld.source.building import nested_codes

_OWN_OPERATORS = ("aten::", "prims::", "torchweld::", "weld_status::")
_TRACED_KERNELS = ("", "CompositeImplicitAutograd", "Autograd", "AutogradCPU", "AutogradCUDA")
_OF_A_DEFINITION = ("_abstract_fn", "_backward_fn", "_setup_context_fn")
_MAY_ANSWER_OTHERWISE = sys.stdlib_module_names - {
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
    *("typing", "contextlib", "warnings", "_warnings"),
}
_HIDDEN_READS = {"open", "input", "globals", "eval", "__import__"}
_OFTEN_PATCHED = (torch, torch.functional, torch.nn.functional, torch.Tensor)


def _calls(module: GraphModule) -> list[Node]:
    return [node for part in graphs_in(module) for node in part.graph.nodes if node.op.startswith("call")]


def custom_operators(module: GraphModule) -> dict[str, str]:
    """Each with the digest of its traced Python. Raises ``Unportable``."""
    names = {getattr(getattr(n.target, "overloadpacket", n.target), "_qualified_op_name", "") for n in _calls(module)}
    return {name: operator_digest(name) for name in names if name and not name.startswith(_OWN_OPERATORS)}


def operator_digest(name: str) -> str:
    if name not in custom_ops.OPDEFS:
        kernels = (kernel.split("/") for kernel in torch.library._impls)
        if any(f"{space}::{op.partition('.')[0]}" == name and key in _TRACED_KERNELS for space, op, key in kernels):
            raise Unportable(f"torch traces a Python kernel of {name} that cannot be compared")
    return digest([list(_all_read_by(function, name, set())) for function in _traced_functions(name)])


def _traced_functions(name: str) -> list[FunctionType]:
    found = [getattr(custom_ops.OPDEFS.get(name), part, None) for part in _OF_A_DEFINITION]
    with suppress(AttributeError):
        found.append(torch._library.simple_registry.singleton.find(name).fake_impl.kernel.func)
    return [getattr(function, "__wrapped__", function) for function in found if function is not None]


def homes_of(name: str) -> list[str]:
    """The modules that may have to be imported for an operator to be defined."""
    if name.startswith(_OWN_OPERATORS):
        return []
    functions = [*_traced_functions(name), getattr(custom_ops.OPDEFS.get(name), "_init_fn", None)]
    return [name.partition("::")[0], *(function.__module__ for function in functions if function is not None)]


def _all_read_by(found: Any, operator: str, seen: set[int], names: frozenset[str] = frozenset()) -> Iterator[str]:
    """``names``: the attributes that the code which has ``found`` may ask of it."""
    yield sketch(found)
    file = found.__code__.co_filename if type(found) is FunctionType else _file_of(found)
    home = found.__name__ if isinstance(found, ModuleType) else getattr(found, "__module__", None)
    if (package := str(home).partition(".")[0]) in _MAY_ANSWER_OTHERWISE:
        raise Unportable(f"the Python behind {operator} uses {package}, which may answer otherwise in another process")
    if id(found) in seen or is_a_value(found) or (file and (is_installed(file) or is_infrastructure(file))):
        return
    if type(found) is FunctionType:
        seen.add(id(found))
        names = frozenset(_names_in(found.__code__) | _texts_in(found.__code__))
        if hidden := (_imports_in(found.__code__) - {"torch", "math"}) | (_names_in(found.__code__) & _HIDDEN_READS):
            raise Unportable(f"the Python behind {operator} uses {min(hidden)}, which cannot be compared")
        parts = [found.__globals__[name] for name in sorted(names & found.__globals__.keys())]
        parts += [cell.cell_contents for cell in found.__closure__ or ()]
    elif isinstance(found, ModuleType):
        parts = [vars(found)[name] for name in sorted(names & vars(found).keys()) if vars(found)[name] is not found]
    elif isinstance(found, (custom_ops.CustomOpDef, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return
    else:
        raise Unportable(f"the Python behind {operator} reads a {type(found).__name__} of the program's")
    for part in parts:
        yield from _all_read_by(part, operator, seen, names)


def _file_of(found: Any) -> str | None:
    return vars(found).get("__file__", "<frozen>") if isinstance(found, ModuleType) else None


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*map(_names_in, nested_codes(code)))


def _texts_in(code: CodeType) -> set[str]:
    """Any may be a name for ``getattr``."""
    return {text for text in code.co_consts if type(text) is str}.union(*map(_texts_in, nested_codes(code)))


def _imports_in(code: CodeType) -> set[str]:
    own = {step.argval.partition(".")[0] for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    return own.union(*map(_imports_in, nested_codes(code)))


def patches_of_torch() -> dict[str, str]:
    """The functions from outside torch that stand in its main namespaces."""
    members = ((name, member) for owner in _OFTEN_PATCHED for name, member in list(vars(owner).items()))
    return {name: sketch(member) for name, member in members if _is_a_patch(member)}


def call_of_a_replaced_function(module: GraphModule) -> Node | None:
    """A graph's code calls a function by its name, and would so reach the patch from inside that patch.

    A library's patch passes plain tensors on, so that does no harm.
    """
    patches = patches_of_torch()
    calls = (node for node in _calls(module) if node.op == "call_function") if patches else ()
    named = (node for node in calls if operator_name(node) in patches)
    found = ((node, _by_its_name(node.target)) for node in named)
    return next(
        (node for node, patch in found if _is_a_patch(patch) and not is_installed(patch.__code__.co_filename)), None
    )


def _by_its_name(function: Any) -> Any:
    with suppress(AttributeError, ImportError, ValueError, RuntimeError):
        return pkgutil.resolve_name(qualified_name(function))
    return function


def _is_a_patch(member: object) -> bool:
    return type(member) is FunctionType and not is_infrastructure(member.__code__.co_filename)


def require_unpatched(module: GraphModule) -> None:
    patches = patches_of_torch()
    pending: list[Any] = [node.target for node in _calls(module)] if patches else []
    # A native method does not go by way of the function that has its name.
    methods = {name: inspect.getattr_static(torch.Tensor, name, None) for name in pending if type(name) is str}
    names = {name for name, method in methods.items() if type(method) is not MethodDescriptorType}
    pending += methods.values()
    while pending:
        if type(function := pending.pop()) is FunctionType:
            new = _names_in(function.__code__) - names
            names |= new
            pending += [function.__globals__.get(name) for name in new]
    if patched := names & patches.keys():
        raise Unportable(f"the program has replaced torch's {min(patched)}")
