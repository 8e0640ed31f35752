"""What every repair is given, and what it leaves behind."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause, Finding
from torchweld.host.dynamo.cursor import Cursor, Declined, Extent
from torchweld.host.dynamo.hooks import Listener
from torchweld.host.dynamo.places import Frame, users_frame
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.isolation import active_autocast
from torchweld.observe.footprint import Footprint
from torchweld.plan.entry import Entry, Site
from torchweld.repairs.shared.like_sites import LikeSites
from torchweld.repairs.shared.speculation import Speculation
from torchweld.runtime.autograd.inner_backward import InnerBackward
from torchweld.runtime.stages import Stage
from torchweld.source.building import written_name
from torchweld.source.definition import site_of

_DELIBERATE = r"(compiler|_dynamo)\.(disable|graph_break)|skip function graph_break"


@dataclass(frozen=True)
class Obstacle:
    """Why a trace stopped, and where."""

    cause: Cause
    message: str
    frames: tuple[Frame, ...]
    detail: str = ""
    """Dynamo's whole text."""
    subclasses: tuple[str, ...] = ()
    """The tensor subclasses that the trace had met."""
    is_a_block: bool = False
    """Nothing is wrong: the call of a repeated block, which is to be compiled by itself."""
    needs_eager: bool = False
    """No fence would make the rest of the region right."""
    under_torch_compile: str | None = None
    """None where a repair has stopped the trace, and Dynamo would have gone on."""

    @property
    def is_deliberate(self) -> bool:
        """The code asked not to be compiled."""
        return bool(re.search(_DELIBERATE, self.detail.partition("Hint:")[0]))

    @property
    def frame(self) -> Frame | None:
        return users_frame(self.frames)

    @property
    def identity(self) -> tuple[Any, ...]:
        return tuple((frame.code, frame.line, frame.span) for frame in self.frames), self.message


@dataclass(frozen=True)
class PatchNote:
    """One act of a repair, with what ``torchweld patch`` needs to say it again in plain torch."""

    kind: str
    entry: Entry | None
    frames: tuple[Frame, ...]
    facts: dict[str, Any]


class Refusal(NamedTuple):
    entry: Entry
    why: str
    extent: Extent


@dataclass
class Memory:
    """What a region's repairs have learnt from its earlier traces and calls."""

    refused: set[tuple[str, Site | None]] = field(default_factory=set)
    """Repairs that may no longer act at a site. With no site: nowhere."""
    learnt: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """Each repair's own notes, by its name."""
    keep_alive: list[Any] = field(default_factory=list)
    """What a pending backward may need after its variant has gone."""
    like_sites: LikeSites = field(default_factory=LikeSites)


@dataclass(frozen=True)
class TraceRequest:
    """What a trace is given."""

    entries: tuple[Entry, ...]
    memory: Memory
    obstacles: Mapping[Entry, Obstacle]
    """What each proposed entry answers."""
    dynamic: bool | None
    is_whole_program: bool
    """False for a region of a split program."""
    may_be_saved: bool
    is_among_python: bool
    """The region's variables go on to plain Python, which is told that it is not being compiled."""
    layer_numbers: frozenset[str]
    """The names of the integer attributes in which otherwise equal layers differ."""
    blocks: frozenset[int]
    """The ids of the modules that are to be compiled by themselves."""
    modes: tuple[Any, ...] = field(default_factory=lambda: (torch.is_grad_enabled(), active_autocast()))
    """Grad mode and autocast at the start of the call."""


@dataclass
class Attempt:
    """One trace in progress: what its repairs tell the search, its variant, and one another."""

    request: TraceRequest
    runs_only_once: bool
    """The graph may not be run for a trial: it communicates, or would not fit in memory uncompiled."""
    may_split: bool = True
    """False under ``fullgraph``, where a trace that stops is an error."""

    # For the search
    findings: dict[Entry, Finding] = field(default_factory=dict)
    refusal: Refusal | None = None
    unfinished: Entry | None = None
    """The entry whose stand-in was being traced when the trace stopped."""
    stale: list[Entry] = field(default_factory=list)
    guesses: dict[Entry, Entry] = field(default_factory=dict)
    """The entries that were made for like sites, each with the one that it is like."""
    settings: dict[str, Any] = field(default_factory=dict)
    answered_like_python: bool = False
    """A repair has used ``is_among_python``, so a trace that stops is worth making again without it."""
    subclasses: dict[str, Frame | None] = field(default_factory=dict)
    """Each tensor subclass that was met, and where it was first."""
    take_backs: list[Callable[[], None]] = field(default_factory=list)
    """Each undoes draws that were made while tracing."""

    # For the variant
    stages: list[Stage] = field(default_factory=list)
    speculation: Speculation = field(default_factory=Speculation)
    footprint: Footprint = field(default_factory=Footprint)
    inner_backward: InnerBackward | None = None
    opaque_operators: int = 0
    """How many operators run inside ones that the compiler cannot see into."""
    if_wrong: Entry | None = None
    """What to trace with next, should the variant differ from eager."""
    patch_notes: list[PatchNote] = field(default_factory=list)
    kernels: list[object] = field(default_factory=list)
    """What its opaque operators need in order to run. Unpickling one makes it ready in another process."""
    hints: list[Entry] = field(default_factory=list)
    """Entries that spare the next start a trace, and are no findings."""

    # For other repairs
    opaque_streams: set[str] = field(default_factory=set)
    """The random streams that opaque operators draw from."""
    loops: int = 0
    """How many loop operators the trace is inside. What holds on one turn says little about the next."""
    read_outside: set[int] = field(default_factory=set)
    """The ids of the objects that code can reach which runs before the graph, or inside an opaque operator."""
    written_later: set[int] = field(default_factory=set)
    """The ids of the objects that are changed after the graph."""
    variables_set: dict[Any, list[Value]] = field(default_factory=dict)
    """The values that the trace has given to each context variable, and not yet taken back."""

    @property
    def may_miss(self) -> bool:
        return bool(self.speculation.assumptions) or any(stage.can_miss for stage in self.stages)

    def take_back_draws(self) -> None:
        while self.take_backs:
            self.take_backs.pop()()

    def may(self, repair: str, site: Site | None = None) -> bool:
        return self.request.memory.refused.isdisjoint({(repair, None), (repair, site)})

    def decline(self, entry: Entry, why: str, extent: Extent = Extent.ENTRY) -> Declined:
        """A ``Declined`` that has the search trace again without ``entry``. Raise the result."""
        if extent in (Extent.SITE, Extent.REGION):
            self.request.memory.refused.add((entry.repair, entry.site if extent is Extent.SITE else None))
        self.refusal = Refusal(entry, why, extent)
        return Declined(why, extent=extent)

    def note_for_patch(self, kind: str, entry: Entry | None, cursor: Cursor, **facts: Any) -> None:
        self.patch_notes.append(PatchNote(kind, entry, cursor.frames(with_variables=False), facts))

    def record(self, entry: Entry, frame: Frame | None, message: str, action: str, *unchecked: str) -> None:
        if entry in self.findings:
            self.findings[entry].count += 1
        else:
            self.findings[entry] = finding_at(frame, Cause(entry.cause), message, entry.repair, action, unchecked)
            if obstacle := self.request.obstacles.get(entry):
                self.findings[entry].under_torch_compile = obstacle.under_torch_compile


def finding_at(
    frame: Frame | None, cause: Cause, message: str, repair: str | None, action: str, unchecked: tuple[str, ...] = ()
) -> Finding:
    finding = Finding(cause, None, None, message, repair=repair, action=action, unchecked=unchecked)
    if frame is not None:
        finding.file = frame.file
        finding.line = frame.line
        finding.source = frame.text or None
        finding.function = written_name(frame.code)
    return finding


def about_block(block: Any) -> str:
    return f"{type(block).__name__} is compiled once for all its copies"


def where(cursor: Cursor) -> tuple[Frame | None, Site | None]:
    frame = users_frame(cursor.frames(with_variables=False))
    return frame, site_of(frame.code, frame.namespace, frame.line) if frame else None


def in_backward(cursor: Cursor) -> bool:
    """Whether this code will run during the user's backward, where nothing can be taken back."""
    is_named_so = cursor.in_subgraph and any(
        frame.code.co_name in ("backward", "vjp") for frame in cursor.frames(False)
    )
    return is_named_so or cursor.in_backward


class Repair(Listener):
    """A repair acts by itself at Dynamo's hooks, or proposes entries for an obstacle, or both."""

    name: ClassVar[str]
    failure: ClassVar[str] = "it cannot be repaired"
    """How a report begins to say why it declined."""
    may_cost_time: ClassVar[bool] = True
    """A program that uses it gives way to eager where that is faster, however short its calls are."""
    can_miss: ClassVar[bool] = False
    """Its part of a graph may raise ``Miss``, so it is barred from a graph whose work cannot be taken back."""
    makes_operators: ClassVar[bool] = False
    """Its pieces become operators, which are withdrawn if torch cannot differentiate the graph."""
    holds_callees: ClassVar[bool] = False
    """Its variants keep what the program calls alive, which may be a model's method."""
    answers_like_sites: ClassVar[bool] = False
    """Its entries for calls are also tried on other calls of the same callee."""
    answers_set_up: ClassVar[bool] = False
    """It is also tried on lazy set-up that the next eager call would finish."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.entries = [entry for entry in attempt.request.entries if entry.repair == self.name]
        self.learnt = attempt.request.memory.learnt.setdefault(self.name, {})
        """The repair's own notes, which last from one trace of the region to the next."""

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        """Entries that may remove an obstacle, the best first."""
        yield from ()

    @classmethod
    def while_tracing(cls, request: TraceRequest) -> AbstractContextManager[None]:
        """A change to Dynamo that no hook offers."""
        return nullcontext()

    def replace_piece(self, cursor: Cursor, entry: Entry, piece: Callable[..., Any], inputs: list[Value]) -> Value:
        """Trace what stands in for the piece that ``entry`` cut out. May raise ``Declined``."""
        raise NotImplementedError

    def prepare(self, graph: GraphModule) -> None:
        """Change the finished graph before it is compiled."""

    def backend_failed(self, error: BaseException) -> Iterator[Entry]:
        """Entries with which the backend may succeed."""
        yield from ()

    def explain(self, cursor: Cursor, entry: Entry, fallback: str) -> tuple[Frame | None, str]:
        """The place and the words for the finding of a proposed entry."""
        obstacle = self.attempt.request.obstacles.get(self.attempt.guesses.get(entry, entry))
        return users_frame(cursor.frames()), obstacle.message if obstacle else fallback
