"""Where in the user's program a trace stands."""

import functools
import inspect
import linecache
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from torchweld.source.definition import Span

FRAMES = "torchweld_frames"
_LIBRARY = sysconfig.get_paths()["stdlib"]
_OURS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[2]) + "/", "<frozen", "<torchweld")


@dataclass(frozen=True)
class Frame:
    code: CodeType
    namespace: dict[str, Any] = field(compare=False, repr=False)
    line: int
    span: Span | None = None
    tensors: frozenset[str] = field(default=frozenset(), compare=False)
    """The variables that hold tensors."""
    owner: type | None = field(default=None, compare=False)
    """The class of the first argument, where that is a module."""
    fleeting: frozenset[str] = field(default=frozenset(), compare=False)
    """The variables that hold objects which exist only in the trace."""

    def __deepcopy__(self, memo: Any) -> "Frame":
        return self

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line, self.namespace).strip()


@functools.cache
def is_infrastructure(file: str) -> bool:
    """torch, torchweld and the standard library: no place for a repair, and no line to show to a user."""
    file = file.replace("\\", "/")
    if file.startswith(tuple(prefix.replace("\\", "/") for prefix in _OURS)):
        return True
    return file.startswith(_LIBRARY.replace("\\", "/")) and "-packages" not in file


def is_installed(file: str) -> bool:
    return bool(re.search(r"[\\/](site|dist)-packages[\\/]", file))


@functools.cache
def is_a_librarys_file(file: str) -> bool:
    return is_infrastructure(file) or is_installed(file)


def is_parallel_machinery(file: str) -> bool:
    """The part of torch that shards, replicates and communicates."""
    return is_infrastructure(file) and bool(re.search(r"torch[\\/](distributed[\\/]fsdp|nn[\\/]parallel)[\\/]", file))


def is_optimizer_machinery(file: str) -> bool:
    """The wrappers that torch puts round an optimizer's step."""
    return is_infrastructure(file) and bool(re.search(r"torch[\\/]optim[\\/](optimizer|lr_scheduler)\.py$", file))


def users_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame that belongs to the user or to a library built on torch."""
    theirs = [frame for frame in frames if not is_infrastructure(frame.file)]
    return next((frame for frame in reversed(theirs) if knows_torch(frame.namespace)), theirs[-1] if theirs else None)


def steering_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The frame whose branch or loop is at issue: the user's, or that of one of torch's rejection samplers."""
    if (
        frames
        and frames[-1].namespace.get("__package__") == "torch.distributions"
        and "sample" in frames[-1].code.co_name
    ):
        return frames[-1]
    return users_frame(frames)


def calling_frame() -> Frame | None:
    """The innermost running line that is not infrastructure."""
    frame = inspect.currentframe()
    while frame is not None and is_infrastructure(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return None
    at: Any = getattr(inspect.getframeinfo(frame, context=0), "positions", None)
    span = (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset) if at and None not in at else None
    # Reading the line now keeps the file's text as it ran.
    linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return Frame(frame.f_code, frame.f_globals, frame.f_lineno, span)


def knows_torch(namespace: dict[str, Any]) -> bool:
    if namespace.get("torch") is torch:
        return True
    for value in list(namespace.values()):
        name = getattr(value, "__name__" if isinstance(value, type(torch)) else "__module__", None)
        if isinstance(name, str) and name.partition(".")[0] == "torch":
            return True
    return False


def frame_of(node: torch.fx.Node) -> Frame | None:
    """The user's line that made a node, while its trace lasts."""
    return users_frame(frames_of(node))


def frames_of(node: torch.fx.Node) -> tuple[Frame, ...]:
    return node.meta.get(FRAMES, ())


def readable_path(path: str) -> str:
    """One of Dynamo's paths to an input, as a user would write it."""
    path = re.sub(r"\._modules\['(\d+)'\]", r"[\1]", path)
    path = re.sub(r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", path)
    path = re.sub(r".*\.__closure__\[\d+\]\.cell_contents", "(a closure's variable)", path)
    path = re.sub(r"L\['kwargs'\]\['(\w+)'\]", r"\1", path).replace("L['args']", "args")
    path = re.sub(r"G\['__import_(\w+)'\]", lambda match: match[1].replace("_dot_", "."), path)
    return re.sub(r"L\['fn'\]\.?", "", path.replace("L['fn']._", "_")).replace("L['prepared']", "prepared")
