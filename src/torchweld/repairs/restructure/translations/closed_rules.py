"""Whether a Function's rules compute from their arguments alone, so that one run of them stands for all.

The backend runs them once, and Dynamo guards nothing that they read. So all that they name from outside must be an
operator, a constant or another such function, and a stage tests on every call that each name still means the same.
"""

import builtins
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from torchweld.host.pickling.marks import Unportable
from torchweld.purity.known_calls import Effect, effect_of, is_the_programs, name_of
from torchweld.runtime.stages import Stage, StagedCall

_RULES = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
_CONSTANTS = (bool, int, float, complex, str, type(None), torch.dtype)
_FUNCTIONS = (abs, len, range, min, max, sum, zip, enumerate, reversed, tuple, list, int, float, bool, isinstance)
_OTHERS = (torch.Tensor, torch.finfo, torch.no_grad, AssertionError, ValueError, NotImplementedError)
_OF_THE_CONTEXT = {
    *("save_for_backward", "save_for_forward", "saved_tensors", "needs_input_grad"),
    *("mark_non_differentiable", "set_materialize_grads"),
}
_METADATA = {"shape", "dtype", "device", "ndim", "T", "mT", "real", "imag", "eps", "tiny", "batch_size", "append"}
_OPERATORS = re.compile(r"math\.|torch\.(\w+\.Tensor(Base)?|_VariableFunctions\w*|_C\._\w+|(nn\.)?functional)\.")
_NOT_COMPUTING = re.compile(
    r"rand|bernoulli|normal(?!ize)|uniform|multinomial|dropout|rrelu|poisson|gumbel|gamma_|binomial|sample|attention"
    r"|(exponential|geometric|cauchy)_|^(item|tolist|numpy|data_ptr|from_numpy|is_(?!floating|complex|tensor)\w+)$"
    r"|^(requires_grad|detach|share_memory|resize\w*)_$|^(get|set)_"
)
_STORES_OUTSIDE = ("STORE_GLOBAL", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_DEREF", "IMPORT_NAME", "LOAD_BUILD_CLASS")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class _Open(Exception):
    pass


@dataclass
class SameNames(Stage):
    cls: type
    meanings: list[tuple[Callable[[], Any], Any]] = field(default_factory=list, compare=False)

    @property
    def constants(self) -> str:
        return repr([meaning for _, meaning in self.meanings if type(meaning) in (*_CONSTANTS, tuple)])

    def enter(self, call: StagedCall) -> bool:
        return all(_is_same(find(), meaning) for find, meaning in self.meanings)

    def __reduce__(self) -> NoReturn:
        raise Unportable("the backend has traced a Function's rules")


def _is_same(found: Any, meaning: Any) -> bool:
    return found is meaning or (
        type(found) is type(meaning) and type(found) in _CONSTANTS and repr(found) == repr(meaning)
    )


def closed_rules(cls: type) -> SameNames | None:
    """None unless all its rules are closed."""
    reader = _Reader(cls)
    try:
        reader.read_class()
    except (_Open, LookupError, AttributeError, ValueError):
        return None
    return reader.stage


class _Reader:
    def __init__(self, cls: type) -> None:
        self.stage = SameNames(cls)
        self._seen: set[FunctionType] = set()
        self._stored: set[str] = set()
        self._read: set[str] = set()

    def read_class(self) -> None:
        cls = self.stage.cls
        if inspect.getattr_static(cls, "apply") is not inspect.getattr_static(torch.autograd.Function, "apply"):
            raise _Open
        self._bind(partial(getattr, cls, "generate_vmap_rule"))
        for name in _RULES:
            if (rule := self._bind(partial(getattr, cls, name))) is not getattr(torch.autograd.Function, name):
                self._function(rule)
        for name in self._read:
            is_a_method = callable(getattr(torch.Tensor, name, None)) and _is_an_operator(getattr(torch.Tensor, name))
            is_kept = name in self._stored and not hasattr(torch.Tensor, name)
            if not (is_a_method or is_kept or name in _OF_THE_CONTEXT or name in _METADATA):
                raise _Open

    def _bind(self, find: Callable[[], Any]) -> Any:
        self.stage.meanings.append((find, meaning := find()))
        return meaning

    def _function(self, function: Any) -> None:
        if not is_the_programs(function):
            raise _Open
        if function in self._seen:
            return
        self._seen.add(function)
        code = self._bind(partial(getattr, function, "__code__"))
        if function.__kwdefaults__:
            raise _Open
        self._meaning(self._bind(partial(getattr, function, "__defaults__")))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for part in _codes_in(code):
            self._code(part, function.__globals__, cells)

    def _code(self, code: CodeType, namespace: dict[str, Any], cells: dict[str, Any]) -> None:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        while steps:
            step = steps.pop(0)
            is_a_cell = step.opname.endswith("_DEREF") and step.argval in cells
            if step.opname in _STORES_OUTSIDE or (is_a_cell and step.opname != "LOAD_DEREF"):
                raise _Open
            if step.opname == "LOAD_GLOBAL" or is_a_cell:
                root = partial(getattr, cells[step.argval], "cell_contents") if is_a_cell else None
                find = root or partial(_global, namespace, step.argval)
                path: list[str] = []
                while steps[0].opname in _ATTRIBUTES and isinstance(_follow(find, path), (ModuleType, type)):
                    path.append(steps.pop(0).argval)
                self._meaning(self._bind(partial(_follow, find, path)))
            elif step.opname in _ATTRIBUTES:
                self._read.add(step.argval)
            elif step.opname == "STORE_ATTR":
                self._stored.add(step.argval)
                if not _follows_the_context(code, step):
                    raise _Open

    def _meaning(self, found: Any) -> None:
        if type(found) is tuple:
            for part in found:
                self._meaning(part)
        elif not (_is_fixed(found) or (callable(found) and _is_an_operator(found))):
            self._function(found)


def _is_fixed(found: Any) -> bool:
    return type(found) in _CONSTANTS or any(found is known for known in (*_FUNCTIONS, *_OTHERS))


def _is_an_operator(function: Any) -> bool:
    name = name_of(function)
    is_known = bool(_OPERATORS.match(name)) and effect_of(name) is not Effect.UNKNOWN
    return is_known and not _NOT_COMPUTING.search(name.rpartition(".")[2])


def _follows_the_context(code: CodeType, store: dis.Instruction) -> bool:
    """Whether an attribute is stored on ``ctx``."""
    before = [step for step in dis.get_instructions(code) if step.offset < store.offset][-1]
    names = before.argval if isinstance(before.argval, tuple) else (before.argval,)
    return "LOAD_FAST" in before.opname and names[-1] == "ctx" == code.co_varnames[0]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _global(namespace: dict[str, Any], name: str) -> Any:
    return namespace[name] if name in namespace else vars(builtins)[name]


def _follow(find: Callable[[], Any], path: list[str]) -> Any:
    return reduce(getattr, path, find())
