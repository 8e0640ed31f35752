"""What a chain of records says beside its cause: the context to print, and the clues that choose a remedy."""

import re

from torchweld.causes import Cause
from torchweld.causes.remedies import DECLINED, IN_A_PACKAGE, NO_EXCEPTION, NO_WORDS, WHOLE_LOG
from torchweld.logs.diagnosis import RECOMPILES, LogDiagnosis
from torchweld.logs.frames import LoggedFrame, beneath_the_program, is_program_code
from torchweld.logs.records import Record, RecordKind

_SURROUNDINGS = (
    (re.compile(r"checkpoint_?wrapper|torch/utils/checkpoint"), "inside activation checkpointing"),
    (re.compile(r"torch/distributed/(?:_composable/)?fsdp"), "reached through FSDP"),
    (re.compile(r"torch/nn/parallel/distributed"), "reached through DDP"),
)


def clues(chain: list[Record], diagnosis: LogDiagnosis) -> str:
    """The text by which a remedy is chosen: the whole messages, and where they were raised."""
    if diagnosis.cause in RECOMPILES:
        # Later guards, and the hints that follow them, are about something else than the finding.
        hint = "allow_unspec_int_on_nn_module"
        installed = diagnosis.frame is not None and "-packages/" in diagnosis.frame.path
        return diagnosis.message + (hint if hint in chain[-1].message else "") + (IN_A_PACKAGE if installed else "")
    frames = [frame for record in chain for frame in record.traceback[-4:] + record.user_stack[-1:]]
    # The program's own lines name much that is not at fault, but only they show that a tensor is nested.
    all_lines = diagnosis.cause is Cause.TENSOR_SUBCLASS
    places = (f"{at.path} {at.source if all_lines or not is_program_code(at.file) else ''}" for at in frames)
    messages = (record.message.partition("Hint:")[0] for record in chain)
    return "\n".join([*messages, *places, _extent(chain, diagnosis)])


def surroundings(chain: list[Record]) -> tuple[str, ...]:
    paths = "\n".join(frame.path for record in chain for frame in record.traceback + record.user_stack)
    around = tuple(words for pattern, words in _SURROUNDINGS if pattern.search(paths))
    if chain[-1].ends_in_user_stack:
        return (*around, "the log is cut off in this stack, so the line at fault may lie deeper")
    traced = next((record.user_stack for record in chain if record.user_stack), [])
    beneath = beneath_the_program(traced)
    if not beneath or len(beneath) == len(traced) or not (beneath[0].function and beneath[-1].function):
        return around
    stop, entry = beneath[0], beneath[-1]
    return (*around, f"tracing stops in {_brief(stop)}" + ("" if stop is entry else f", beneath {entry.function}"))


def inside_torch(frame: LoggedFrame) -> str:
    return f"the log shows no line of the program, only torch's own {_brief(frame)}"


def _brief(frame: LoggedFrame) -> str:
    *folders, file = frame.path.split("/")
    place = "/".join([*folders[-1:], file] if file == "__init__.py" else [file]) + f":{frame.number}"
    return f"{frame.function} ({place})" if frame.function else place


def _extent(chain: list[Record], diagnosis: LogDiagnosis) -> str:
    """How much of the failure the log holds, so that advice asks only for what is missing."""
    last = chain[-1]
    if last.kind is RecordKind.UNFINISHED or (last.site and not (last.message or last.user_stack)):
        return NO_EXCEPTION
    if len(chain) == 1 and last.user_stack and diagnosis.message in ("", "TorchRuntimeError:"):
        return NO_WORDS
    if not (diagnosis.message and diagnosis.from_compiler):
        return ""
    if last.kind is RecordKind.GRAPH_BREAK or "Unsupported:" in last.message[:40]:
        return DECLINED
    return WHOLE_LOG if last.user_stack or last.whole_traceback else ""
