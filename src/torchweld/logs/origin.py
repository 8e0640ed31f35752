"""Whose failure an ordinary exception is, the program's or the compiler's, judged by where it was raised."""

import re

from torchweld.causes import Cause
from torchweld.logs.frames import LoggedFrame, beneath_the_program, is_compiler_code, runs_fake_tensors
from torchweld.logs.records import Record

_RELAYED = re.compile(
    r"ChildFailedError|ProcessExited|ProcessRaised|CalledProcessError|Engine\w* ?(?:core|process|Dead)|RayActor"
)
_ORDINARY_ERROR = re.compile(r"(?:Attribute|Name|Key|Index|Value|ZeroDivision|UnboundLocal)Error:")
# Compiled code can cause these and have left the stack by the time that they are raised.
_DELAYED = re.compile(r"CUDA error|CUBLAS_|CUDNN_|NCCL|[Pp]ickl|\b(?:nan|NaN)\b|in-?place operation|a second time")
_RUNS_THE_PROGRAM = ("eval_frame.py", "external_utils.py", "evalframe.py")
_RUNS_AN_OPERATOR = re.compile(r"(?:run_?node|get_?fake_?value|wrap_?fake_?exception)$")
_RUNS_A_GRAPH = re.compile(r"torchinductor|torch_?compile_?cache|/c[a-z2-7]{51}\.py$|eval_with_key")
_UNWRAPPED = re.compile(r"(?:Assertion|Attribute|Key|Index|Type|Value|NotImplemented|Recursion)Error\b")
_COMPILES = re.compile(r"convert_?frame|symbolic_?convert|/guards\.py|symbolic_?shapes|compile_?fx|output_?graph")


def cause_by_origin(record: Record, message: str, worded: Cause, compiling: bool) -> Cause:
    """For an exception whose wording is unknown, or is that of a mistake in the program."""
    if not compiling:
        return _outside_the_compiler(record, message, worded)
    if not record.traceback:
        return worded
    tail = beneath_the_program(record.traceback)
    if any(_is_dynamo_running_an_operator(frame) for frame in tail):
        return worded
    if record.traceback[-1].path.endswith("nn/modules/module.py") and message.startswith("AttributeError"):
        # Dynamo probes modules for attributes. The next link of the chain says what came of it.
        return worded if not ran_as_plain_python(record) else Cause.NOT_A_COMPILE_BUG
    if worded is Cause.NOT_A_COMPILE_BUG and any(_RUNS_A_GRAPH.search(frame.path) for frame in tail):
        # Either the program's inputs or the generated code may be wrong.
        return Cause.UNKNOWN
    if any(_is_the_compilers_own(frame) for frame in tail) or _in_rewritten_bytecode(record.traceback):
        return Cause.BACKEND_CRASH
    if any(_COMPILES.search(frame.path) and is_compiler_code(frame.file) for frame in record.traceback):
        return Cause.UNKNOWN
    ordinary = ran_as_plain_python(record) and _ORDINARY_ERROR.match(message)
    return Cause.NOT_A_COMPILE_BUG if ordinary else worded


def crashed_while_tracing(record: Record) -> bool:
    """Dynamo adds the traced line to some exceptions of its own code without wrapping them."""
    if not (record.user_stack and _UNWRAPPED.match(record.message)):
        return False
    return cause_by_origin(record, record.message, Cause.UNKNOWN, compiling=True) is Cause.BACKEND_CRASH


def _outside_the_compiler(record: Record, message: str, worded: Cause) -> Cause:
    if worded is Cause.NOT_A_COMPILE_BUG and message.startswith("RuntimeError"):
        return worded
    # Only a whole traceback shows that no frame of the compiler was cut off.
    if not (record.whole_traceback and record.traceback) or _RELAYED.search(message) or _DELAYED.search(message):
        return Cause.UNKNOWN
    in_backward = "torch/autograd/" in record.traceback[-1].path
    on_fake_tensors = any(runs_fake_tensors(frame.file) for frame in record.traceback)
    return Cause.UNKNOWN if in_backward or on_fake_tensors else Cause.NOT_A_COMPILE_BUG


def _is_dynamo_running_an_operator(frame: LoggedFrame) -> bool:
    return "dynamo" in frame.file and _RUNS_AN_OPERATOR.match(frame.function or "") is not None


def _is_the_compilers_own(frame: LoggedFrame) -> bool:
    return is_compiler_code(frame.file) and not frame.file.endswith(_RUNS_THE_PROGRAM)


def _in_rewritten_bytecode(traceback: list[LoggedFrame]) -> bool:
    """The instructions that Dynamo writes carry the number of their function's first line."""
    entered = len(traceback) > 1 and traceback[-2].file.endswith(_RUNS_THE_PROGRAM)
    return entered and (traceback[-1].source or "").startswith(("def ", "@"))


def ran_as_plain_python(record: Record) -> bool:
    return not any(_is_the_compilers_own(frame) or frame.function != frame.name for frame in record.traceback)
