"""Loading Inductor's generated code without importing the compiler.

Each generated module imports Inductor's lowerings and templates, which takes longer than all the rest of a load. Most
want only ``extern_kernels`` of them, a table with entries such as ``torch.mm``.
"""

import builtins
import io
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from torchweld.host.patching import patched
from torchweld.host.requirements import can

_TABLE = "from torch._inductor.select_algorithm import extern_kernels\n"
_ALIGN = "from torch._inductor.codegen.memory_planning import _align as align\n"
_DECOMPOSITIONS = "torch._inductor.decomposition:select_decomp_table"
_ALIAS = re.compile(r"^(\w+) = torch\.ops\.(\w+)[\w.]*\n", re.MULTILINE)
_NEEDS_MORE = re.compile(r"\balign\b|(?<!from )torch\._inductor\b|async_compile\.(?!cpp_pybinding|wait)")
_DEFINED_ELSEWHERE = {"aten", "torchweld", "weld_status"}
"""The namespaces to which Inductor's imports add no operator."""


def plain_externs() -> frozenset[str]:
    """The entries of the table that are torch's functions of the same name."""
    if not can("loading code without the compiler"):
        return frozenset()
    from torch._inductor.select_algorithm import extern_kernels

    return frozenset(name for name, kernel in vars(extern_kernels).items() if kernel is vars(torch).get(name))


def lightened(source: str, plain: Collection[str]) -> str:
    """The same lines, with the two imports replaced if the code needs nothing else that they bring."""
    rest = source.replace(_TABLE, "").replace(_ALIGN, "")
    body = _ALIAS.sub("", rest)
    namespaces = {*re.findall(r"\btorch\.ops\b\.?(\w*)", body)}
    namespaces |= {space for alias, space in _ALIAS.findall(rest) if re.search(rf"\b{alias}\b", body)}
    externs = {*re.findall(r"\bextern_kernels\b\.?(\w*)", body)}
    if not (namespaces <= _DEFINED_ELSEWHERE and externs <= {*plain}) or _NEEDS_MORE.search(body):
        return source
    table = ", ".join(f"{name}=torch.{name}" for name in sorted(externs))
    return source.replace(_ALIGN, "\n").replace(
        _TABLE, f"import types; extern_kernels = types.SimpleNamespace({table})\n"
    )


def entry_from(data: bytes) -> Any:
    """An entry of torch's cache. It names the function that makes the decompositions, which only a compile calls."""
    return _EntryUnpickler(io.BytesIO(data)).load()


class _EntryUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _decompositions if f"{module}:{name}" == _DECOMPOSITIONS else super().find_class(module, name)


def _decompositions() -> Any:
    return pkgutil.resolve_name(_DECOMPOSITIONS)()


@contextmanager
def light_imports(plain: Collection[str]) -> Iterator[None]:
    """``plain``: what ``plain_externs`` gave in the process that compiled the code."""
    if not plain:
        yield
        return
    # Each call of a compiled graph reads a flag of ``debug``, and counts on another module to have imported it.
    from torch._inductor import codecache, debug  # noqa: F401

    def load(execute: Callable[..., Any], key: str, path: str, *rest: Any, **options: Any) -> Any:
        source = Path(path).read_text()
        # It gets a file of its own, since other processes read torch's.
        if (light := lightened(source, plain)) != source:
            path = codecache.PyCodeCache.write(light)[1]
        return execute(key, path, *rest, **options)

    with patched(codecache, "_reload_python_module", load):  # noqa: SIM117
        with patched(codecache.FxGraphCache, "cache_hit_post_compile", _without_the_lowering):
            yield


def _without_the_lowering(finish: Any, *args: Any, **kwargs: Any) -> Any:
    """torch imports the lowering to look for a hook of its tests on it. What was never imported has no hook."""

    def import_(name: str, home: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        if (name, names, level) == ("graph", ("GraphLowering",), 1) and "torch._inductor.graph" not in sys.modules:
            return SimpleNamespace(GraphLowering=SimpleNamespace(save_output_code=None))
        return builtins.__import__(name, home, local, names, level)

    if type(finish) is FunctionType and "save_output_code" in finish.__code__.co_names:
        namespace = {**finish.__globals__, "__builtins__": {**vars(builtins), "__import__": import_}}
        finish = FunctionType(finish.__code__, namespace, None, finish.__defaults__, finish.__closure__)
    return finish(*args, **kwargs)
