"""From Dynamo's exception to an obstacle with a cause and plain words."""

import re
from itertools import takewhile

from torchweld.causes import Cause, classify
from torchweld.causes.advice import CRASH, GRAPH_BREAK
from torchweld.host.dynamo.cursor import Declined
from torchweld.host.dynamo.hooks import is_a_graph_break, raised_by_program
from torchweld.host.dynamo.places import Frame, is_infrastructure, is_parallel_machinery
from torchweld.host.inductor import attempts
from torchweld.internal import InternalError, Signal, is_our_bug
from torchweld.repairs.contract import Obstacle
from torchweld.search.plain_run import GraphRaises

_LONGEST = 240
# torch.compile ends its graph where a value is read, and so never gets as far as the error of this trace.
_ON_DATA = (Cause.DATA_DEPENDENT_BRANCH, Cause.DATA_DEPENDENT_SHAPE, Cause.SCALAR_EXTRACTION)


def diagnose(error: BaseException, frames: tuple[Frame, ...], subclasses: tuple[str, ...]) -> Obstacle:
    """Raises ``InternalError`` where it was torchweld that failed."""
    chain = attempts.chain(error)
    if (ours := next((e for e in chain if isinstance(e, (Declined, GraphRaises))), None)) is not None:
        reason = str(ours.args[0]).partition("\n")[0]
        frames = frames if ours.frames is None else ours.frames
        if isinstance(ours, GraphRaises):
            return Obstacle(Cause.NOT_A_COMPILE_BUG, reason, frames, reason)
        return Obstacle(ours.cause, reason, frames, reason, is_a_block=ours.is_a_block, needs_eager=ours.needs_eager)
    # Some releases wrap a signal in an error of their own, and give that the signal's traceback.
    is_signal = any(isinstance(link, Signal) for link in chain)
    if not is_signal and (bug := next(filter(is_our_bug, chain), None)):
        raise InternalError(f"{type(bug).__name__}: {bug}") from bug
    detail = f"{type(error).__name__}: {error}".partition("\nfrom user code:")[0]
    cause = Cause.NOT_A_COMPILE_BUG if raised_by_program(error) else classify(detail)
    if cause is not Cause.NOT_A_COMPILE_BUG and _in_parallel_wrapper(frames):
        return Obstacle(Cause.DISTRIBUTED, "a parallel wrapper communicates with other ranks here", frames)
    if cause is Cause.UNKNOWN and frames:
        cause = Cause.UNTRACEABLE_PYTHON
    met = GRAPH_BREAK if is_a_graph_break(error) or cause in _ON_DATA else CRASH
    message = _plain(str(error)) or type(error).__name__
    return Obstacle(cause, message, frames, detail, subclasses, under_torch_compile=met)


def _in_parallel_wrapper(frames: tuple[Frame, ...]) -> bool:
    below_the_user = takewhile(lambda frame: is_infrastructure(frame.file), reversed(frames))
    return any(is_parallel_machinery(frame.file) for frame in below_the_user)


def _plain(text: str) -> str:
    """The one sentence of Dynamo's text that says what it met."""
    explained = re.search(r"Explanation: (.+)", text)
    line = explained[1] if explained and explained[1].strip() else next(iter(text.strip().splitlines()), "")
    line = re.sub(r" at 0x[0-9a-f]+", "", re.split(r"(?<=[\w`)]\.) (?=[A-Z])", line.strip())[0]).rstrip(".")
    return line if len(line) <= _LONGEST else line[: _LONGEST - 1] + "…"
