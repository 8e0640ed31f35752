"""Telling torchweld's own bugs from the program's errors and from torch's."""

import os
import sysconfig
import traceback

WHERE_TO_REPORT = "This is a bug in torchweld. Please open an issue in its repository, with this traceback."

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


class Signal(Exception):
    """Raised on purpose, from one part of torchweld to another."""


class InternalError(Exception):
    """Carries a bug of torchweld's, its ``__cause__``, out of code that expects other failures."""


def is_strict() -> bool:
    return os.environ.get("TORCHWELD_STRICT", "0") not in ("", "0")


def is_our_bug(error: BaseException) -> bool:
    """Whether ``error`` arose in torchweld's own code, or in the standard library on its behalf."""
    if isinstance(error, InternalError):
        return True
    # Dynamo models the traced program's exceptions with classes of its own.
    if isinstance(error, (Signal, MemoryError)) or type(error).__module__.startswith("torch"):
        return False
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((file for file in reversed(files) if not _is_standard(file)), "").startswith(_PACKAGE)


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


def traceback_of(error: BaseException) -> str:
    bug = error.__cause__ if isinstance(error, InternalError) and error.__cause__ else error
    return "".join(traceback.format_exception(bug, chain=False)).rstrip()
