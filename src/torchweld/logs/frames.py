"""Stack frames, and whose code they are in."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

_MARKED_LINE = re.compile(r"(?:-+>|\u2771) *(\d{1,7}) ?([^\n]*)")
_UNDERLINE = re.compile(r"\s[~^]{2,}|\^\^|\s\^\s|```")
_INSTALLED = re.compile(r"(?:site|dist)-packages/(?:[^/]*\.egg/)?([^/]*)")
_TOOLS = re.compile(
    r"_?(?:torch|torch_?(?:dynamo|inductor|functorch|\w+\.py)|functorch|triton|pytest|pluggy|tqdm|IPython|sympy)$"
)
_TORCH_CHECKOUT = re.compile(
    r"(?:^|/)torch(?:/?_\w+|/(?:dynamo|inductor|functorch|subclasses|nn|autograd|distributed|fx|optim|cuda|amp|compiler|jit"
    r"|testing|utils/(?:_\w+|contextlib|checkpoint|data)|functional|library|overrides|serialization|init))(?:/|\.py)"
)
_STANDARD_LIBRARY = re.compile(r"(?:^|/lib(?:64)?/python3[.\d]*t?/|/[Ll]ib/)(\w+)(?:\.py$|/)")
_GENERATED = re.compile(r"^<(?!ipython|stdin|python-input)|torchinductor|torch_?compile_?cache|/c[a-z2-7]{51}\.py$|^$")
_COMPILER = re.compile(
    r"torch/?_?(?:dynamo|inductor|functorch)(?!/(?:apis|eager_transforms|vmap|functional_call)\.py)"
    r"|torch/?_?(?:guards\.py|fx/experimental/(?:sym|proxy|recording))"
    r"|torchinductor|/c[a-z2-7]{51}\.py$|eval_with_key"
)
_RESUMED = re.compile(r"(?:torch_?dynamo_?)?resume_?in_?(\w+?)_?at_?\d+|<(?:resume|graph break) in (\w+)>")


class LoggedFrame(NamedTuple):
    file: str
    line: int | None
    function: str | None = None
    below: str = ""
    """The text that follows the frame's heading, which starts with its source."""

    @property
    def path(self) -> str:
        return _with_slashes(self.file)

    @property
    def name(self) -> str | None:
        """The function as its author named it. Dynamo renames the part that follows a graph break."""
        resumed = _RESUMED.fullmatch(self.function or "")
        return (resumed[1] or resumed[2]) if resumed else self.function

    @property
    def number(self) -> int | None:
        """The line, which some notebooks give only as an arrow in the listing."""
        if self.line is None and (marked := _MARKED_LINE.search(self.below)):
            return int(marked[1])
        return self.line

    @property
    def source(self) -> str | None:
        marked = _MARKED_LINE.search(self.below)
        if marked and int(marked[1]) == self.number:
            return marked[2].strip(" \u2502") or None
        first, *_ = self.below.strip().partition("\n")
        return _UNDERLINE.split(first, maxsplit=1)[0].strip().removeprefix(",") or None


@lru_cache(maxsize=4096)
def is_program_code(file: str) -> bool:
    """True for the user's and libraries' files, false for Python's, torch's and generated ones."""
    path = _with_slashes(file)
    if _GENERATED.search(path):
        return False
    if installed := _INSTALLED.search(path):
        return not _TOOLS.match(installed[1])
    standard = _STANDARD_LIBRARY.search(path)
    if standard and standard[1] in sys.stdlib_module_names and standard[1] not in ("test", "code"):
        return False
    return not _TORCH_CHECKOUT.search(path)


def beneath_the_program(stack: Sequence[LoggedFrame]) -> list[LoggedFrame]:
    """The frames below the program's last line, the innermost first."""
    return list(takewhile(lambda frame: not is_program_code(frame.file), reversed(stack)))


@lru_cache(maxsize=4096)
def is_compiler_code(file: str) -> bool:
    return _COMPILER.search(_with_slashes(file)) is not None


def is_torch_code(file: str) -> bool:
    return not is_program_code(file) and re.search(r"(?:^|/)torch/", _with_slashes(file)) is not None


def runs_fake_tensors(file: str) -> bool:
    return re.search(r"torch/?_?subclasses/", _with_slashes(file)) is not None


def _with_slashes(file: str) -> str:
    return file.replace("\\\\", "/").replace("\\", "/")
