"""What can still be said of a log that ends inside a stack."""

import re

from torchweld.causes import Cause
from torchweld.logs.frames import LoggedFrame, beneath_the_program, is_compiler_code, runs_fake_tensors

_LONE_NAME = re.compile(r"(?:\w+ = |return )?(?:\w+|[\w.]+\.)")
_CONDITION = re.compile(r"(?:if|elif|while|assert)\b")
_STAGES = (
    (re.compile(r"torchinductor|inductor_cache|eval_with_key"), "in generated code"),
    (re.compile(r"torch/_inductor/"), "in Inductor"),
    (re.compile(r"torch/_functorch/"), "in AOTAutograd"),
    (re.compile(r"torch/_dynamo/(?!eval_frame|external_utils)"), "in Dynamo"),
)
_CUT = "The traceback is cut off before its exception"


def ends_in_mid_line(frame: LoggedFrame) -> bool:
    """Whether the source of a log's last frame stops where no line that fails could."""
    text = frame.below.strip()
    if "\n" in text or not re.search(r"[\w.]$", text):
        return False
    return _LONE_NAME.fullmatch(text) is not None or sum(map(text.count, "([")) > sum(map(text.count, ")]"))


def judge_unfinished(traceback: list[LoggedFrame]) -> tuple[Cause, LoggedFrame | None, str] | None:
    """The cause, place and message for a traceback without its exception, if it passes through the compiler."""
    beneath = beneath_the_program(traceback)
    if len(beneath) < len(traceback) and beneath and runs_fake_tensors(beneath[-1].file):
        line = traceback[-len(beneath) - 1]
        if _CONDITION.match(line.source or ""):
            return Cause.DATA_DEPENDENT_BRANCH, line, f"{_CUT}, in a condition that fails on fake tensors."
    if not any(is_compiler_code(frame.file) for frame in traceback):
        return None
    stages = (stage for frame in reversed(traceback) for pattern, stage in _STAGES if pattern.search(frame.path))
    stage = next(stages, None)
    return Cause.UNKNOWN, None, f"{_CUT}, {stage}." if stage else f"{_CUT}."
