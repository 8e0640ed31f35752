"""Running a piece of the program an extra time, stopping it before it does what cannot be undone."""

import contextvars
import gc
import io
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import torch

from torchweld.host.cursor import Declined, Hopeless
from torchweld.host.tensors import plain_tensors, storage_key
from torchweld.observe.journal import WriteJournal
from torchweld.observe.snapshot import Change, Snapshot, redo, undo
from torchweld.observe.streams import RandomState

_COMPUTING = {
    *("builtins", "math", "cmath", "itertools", "operator", "functools", "collections", "re", "sre", "abc", "types"),
    *("sys", "imp", "marshal", "thread", "weakref", "struct", "json", "bisect", "heapq", "codecs", "string", "stat"),
    *("random", "contextvars", "typing", "hashlib", "numpy", "torch", "warnings", "unicodedata", "zlib", "decimal"),
    *("pickle", "binascii", "fractions", "statistics", "copy", "enum"),
}
_REACHING_OUT = {"socket", "posixsubprocess", "select", "signal", "queue", "multiprocessing", "sqlite3", "ssl"}
_READING_THE_SYSTEM = {"stat", "lstat", "fstat", "getcwd", "listdir", "scandir", "fspath", "getpid", "cpu_count"}
_READING_THE_SYSTEM |= {"readlink", "access", "uname", "_path_normpath", "_path_splitroot_ex", "sched_getaffinity"}
_EFFECTS = {"print", "input", "write", "writelines", "truncate", "tofile", "exit", "start_new_thread", "warn"}
_SEEDING = {"manual_seed", "seed", "set_state", "setstate"}
_TRUSTED = {*sys.stdlib_module_names, "torch", "numpy", "torchweld"}
"""Packages whose own globals are caches, and no state of the program's."""
_CALLING_OUT = ("torch.distributed", "multiprocessing", "subprocess", "socket")


@dataclass(frozen=True)
class Rehearsal:
    result: Any
    streams: tuple[str, ...]
    """The global random streams that it drew from."""
    reached: Snapshot
    namespaces: set[int]
    """The ids of the modules whose globals it may read."""
    operators: int
    branched_on_a_tensor: bool
    drawn: list[Change]
    """What it drew from the generators that it was allowed."""


class _Stopped(BaseException):
    """Not an Exception, so that the piece's own handlers let it pass."""


class _Tensors:
    """Watches the tensors that a piece can reach, as they come to light."""

    def __init__(self, reached: Snapshot, scratch: Sequence[torch.Tensor]) -> None:
        self.journal = WriteJournal()
        self._reached, self._count, self._scratch = reached, 0, set(map(id, scratch))
        self._memory: list[tuple[torch.Tensor, torch.Tensor]] = []

    def catch_up(self) -> None:
        for tensor, _ in self._reached.tensors[self._count :]:
            if id(tensor) not in self._scratch:
                self.journal.watch(tensor)
                with plain_tensors():
                    self._memory.append((tensor, tensor.data))
        self._count = len(self._reached.tensors)

    def put_back(self) -> bool:
        """True if any had changed. Assigning to ``.data`` runs no operator, so the journal cannot see it."""
        changed = bool(self.journal.written)
        self.journal.restore()
        for tensor, memory in self._memory:
            with plain_tensors():
                if storage_key(tensor) != storage_key(memory):
                    tensor.data, changed = memory, True
        return changed


def rehearse(
    piece: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    foreign: bool,
    scratch: Sequence[torch.Tensor] = (),
    generators: Sequence[Any] = (),
    keep_draws: bool = False,
) -> Rehearsal:
    """Run a piece that must change nothing but random streams, the ``generators`` and the ``scratch`` tensors.

    ``foreign`` lets it call unknown native code.
    """
    spare = {storage_key(tensor) for tensor in scratch}

    def could_be_written(array: Any) -> bool:
        is_scratch = isinstance(array.base, torch.Tensor) and storage_key(array.base) in spare
        return array.flags.writeable and not array.dtype.hasobject and not is_scratch

    reached, streams = Snapshot(inputs, could_be_written), RandomState()
    stopped: list[str] = []
    tensors = _Tensors(reached, scratch)

    def watch(frame: FrameType, event: str, native: Any) -> None:
        if event == "call":
            reason = _entering(frame, reached, foreign)
            tensors.catch_up()
        else:
            reason = _calling(native, frame, reached, foreign) if event == "c_call" else None
        if reason:
            stopped.append(reason)
            raise _Stopped

    def watched() -> Any:
        # The collector runs other code's callbacks and finalizers, whose doings would be taken for the piece's.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(watch)
        try:
            return piece(*inputs)
        finally:
            sys.setprofile(outer)
            if was_collecting:
                gc.enable()

    outer, raised, context = sys.getprofile(), None, contextvars.copy_context()
    try:
        with tensors.journal:
            result = context.run(watched)
    except _Stopped:
        pass
    except Exception as error:
        raised = f"it raises {type(error).__name__}: {error}"
    finally:
        changes, drawn = reached.changes(), streams.differs_from(RandomState())
        undo(changes)
        own_draws = [change for change in changes if any(change.target is own for own in generators)]
        changes = [change for change in changes if not any(change is draw for draw in own_draws)]
        if not _same_variables(context, contextvars.copy_context()):
            stopped.append("it sets a context variable, which changes what later code sees")
        stopped += ["it writes to a tensor that it was not given"] * tensors.put_back()
        if stopped or raised or changes or not keep_draws:
            streams.restore()
    if stopped:
        raise Hopeless(stopped[0])
    if raised:
        raise Declined(raised)
    if changes:
        raise Hopeless(f"it changes {changes[0].label}")
    modules = {id(module) for module in list(sys.modules.values()) if getattr(module, "__dict__", None) in reached}
    if keep_draws:
        redo(own_draws)
    journal = tensors.journal
    return Rehearsal(result, drawn, reached, modules, journal.operators, journal.read_a_truth_value, own_draws)


def _same_variables(one: contextvars.Context, other: contextvars.Context) -> bool:
    return len(one) == len(other) and all(variable in other and other[variable] is one[variable] for variable in one)


def _entering(frame: FrameType, reached: Snapshot, foreign: bool) -> str | None:
    namespace, code = frame.f_globals, frame.f_code
    module = str(namespace.get("__name__", ""))
    if code is logging.Logger.handle.__code__:
        return "it logs"
    if module.startswith(_CALLING_OUT) and not code.co_name.lstrip("_").startswith(("is_", "get_", "rank_", "check_")):
        return None if "group" in code.co_name or not code.co_name[0].isalpha() else "it communicates"
    if module.partition(".")[0] in _TRUSTED:
        return None
    reached.add_namespace(namespace)
    named = [namespace.get(name) for name in code.co_names]
    named += [vars(m).get(name) for m in named if isinstance(m, ModuleType) and m is not sys for name in code.co_names]
    reached.add(named)
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    for owner in (first if isinstance(first, type) else type(first), *named):
        for cls in owner.__mro__ if isinstance(owner, type) else ():
            if str(cls.__module__).partition(".")[0] not in _TRUSTED:
                reached.add_class(cls)
    if reached.channels:
        return f"it can reach a {type(reached.channels[0]).__name__}, whose use cannot be undone"
    return "it calls native code" if reached.reaches_foreign_code and not foreign else None


def _calling(native: Any, frame: FrameType, reached: Snapshot, foreign: bool) -> str | None:
    name, receiver = getattr(native, "__name__", ""), getattr(native, "__self__", None)
    if native is sys.setprofile:
        return None
    module = getattr(native, "__module__", None) or (
        "torch" if receiver is None and hasattr(torch.Tensor, name) else None
    )
    if not module and receiver is not None:
        owners = (receiver if isinstance(receiver, type) else type(receiver)).__mro__
        module = next((cls for cls in owners if name in vars(cls)), type(receiver)).__module__
    package = str(module).lstrip("_").partition(".")[0]
    is_scratch = isinstance(receiver, (io.StringIO, io.BytesIO)) and receiver not in reached
    if (name in _EFFECTS and not is_scratch and (package in _COMPUTING or package == "io")) or package in _REACHING_OUT:
        return f"it calls {name}, whose effect cannot be undone"
    if package in ("posix", "nt"):
        return None if name in _READING_THE_SYSTEM else f"it calls os.{name}"
    if package == "io":
        mode = frame.f_locals.get("mode", "r" if frame.f_globals["__name__"] in sys.stdlib_module_names else "w")
        return "it opens a file" if name == "open" and not set(str(mode)) <= set("rbt") else None
    if name in _SEEDING:
        return f"it calls {name}, which changes what later code sees"
    return None if foreign or package in _COMPUTING else f"it calls {package}.{name}, which may have effects"
