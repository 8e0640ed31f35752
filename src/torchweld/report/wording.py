"""The words that every form of the report shares."""

import math
import os
import re
from collections import Counter
from pathlib import PurePath

from torchweld.causes import Finding
from torchweld.causes.advice import CRASH, GRAPH_BREAK, RECOMPILES, WRONG_RESULT
from torchweld.causes.finding import LEFT_TO_PYTHON
from torchweld.internal import WHERE_TO_REPORT
from torchweld.report.summary import Summary
from torchweld.text import one_line as one_line
from torchweld.text import visible as visible

REPAIRED, FENCED, OPEN = "repaired", "left to Python", "not repaired"
NO_PROGRAMS = "Nothing was compiled: the program called nothing that came from torch.compile or Module.compile."
INTERNAL_ERROR = f"Internal error. The program went on in eager. {WHERE_TO_REPORT}"

_INSTALLED = re.compile(r"^.*[\\/](?:site|dist)-packages[\\/]")
_REGION = re.compile(r"(?P<function>[\w.<>]+)\[(?P<first>\d+):(?P<last>\d+)\](#\d+)?")
_MEETINGS = {WRONG_RESULT: "a wrong result", CRASH: "a crash", RECOMPILES: "recompiles", GRAPH_BREAK: "a graph break"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Rounded down: 100% means all."""
    return f"{math.floor(share * 100 + 1e-9)}%"


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.match(file))


def short_path(file: str) -> str:
    """From the package for installed code, and from the working directory for the user's own."""
    if is_installed(file):
        return _INSTALLED.sub("", file)
    try:
        return str(PurePath(file).relative_to(os.getcwd()))
    except (ValueError, OSError):
        return file


def place(file: str | None, line: int | None, function: str | None = None) -> str:
    where = short_path(file) + (f":{line}" if line else "") if file else ""
    function = function and function.replace(".<locals>", "")
    return one_line(" in ".join(filter(None, (where, function)))) or "the whole program"


def outcome(finding: Finding) -> str:
    return {None: OPEN, LEFT_TO_PYTHON: FENCED}.get(finding.repair, REPAIRED)


def details(finding: Finding) -> list[tuple[str, str]]:
    """What was done about a finding and how that is known, as labelled lines."""
    repair = ": ".join(filter(None, (finding.repair, finding.action)))
    met = _MEETINGS.get(finding.under_torch_compile or "")
    rows = [("Before", f"{met} under torch.compile")] if met else []
    rows += [("Repair" if finding.repair else "Result", repair)] if repair else []
    rows += [("Evidence" if outcome(finding) == REPAIRED else "Why", text) for text in finding.evidence]
    rows += [("Not checked", text) for text in finding.unchecked]
    if finding.ranks:
        rows.append(("Ranks", ", ".join(map(str, finding.ranks))))
    if finding.advice:
        rows.append(("By hand", finding.advice))
    return rows


def remarks(summary: Summary) -> list[tuple[str, str]]:
    checked = ["; ".join(summary.checked)] if summary.checked else []
    error = [] if summary.largest_error is None else [_error(summary.largest_error)]
    notes = [region_names(note, summary) for note in summary.notes]
    groups = (("Checked", checked), ("Error", error), ("Not checked", summary.unchecked), ("Note", notes))
    return [(label, text) for label, texts in groups for text in texts]


def _error(largest: float) -> str:
    if not largest:
        return "none: each checked value equals eager's"
    return f"at most {largest:.0e} of a tensor's largest value, against eager on the checked calls"


def region_names(text: str, summary: Summary) -> str:
    """A region's own name counts lines from the top of its function, so that a plan outlasts edits above it."""
    first_lines = {region.name: region.line for region in summary.regions}

    def by_lines(found: re.Match[str]) -> str:
        if (first := first_lines.get(found[0])) is None:
            return found[0]
        last = first + int(found["last"]) - int(found["first"])
        return f"{found['function']}, {f'lines {first}-{last}' if last > first else f'line {first}'}"

    return _REGION.sub(by_lines, text)


def headline(summary: Summary) -> str:
    if not summary.calls:
        return "not called yet"
    if summary.is_mostly_eager and not summary.gave_way:
        return f"eager answered {summary.eager_calls:,} of {counted(summary.calls, 'call')}"
    if summary.speedup is None:
        return "speed not measured" if summary.compiled_calls else "no call has run compiled yet"
    speed = f"{summary.speedup:.2f} times as fast as eager"
    if summary.gave_way:
        return f"{speed} when compiled, so eager has taken over the calls that it wins"
    return speed if round(summary.speedup, 2) >= 1 else f"slower than eager, at {summary.speedup:.2f} of its speed"


def verdict(summary: Summary) -> list[tuple[str, str]]:
    """The lines under the headline."""
    share = percent(summary.compiled_calls / max(summary.calls, 1))
    missed = f", and {summary.misses:,} missed" if summary.misses else ""
    rows = [("Calls", f"compiled code answered {summary.compiled_calls:,} of {summary.calls:,} ({share}){missed}")]
    if summary.graphs_per_call:
        rows.append(("Compiled", shape(summary)))
    rows.append(("Cost", cost(summary)))
    if summary.next_step:
        rows.append(("Next step", summary.next_step))
    if met := under_torch_compile(summary):
        rows.append(("Before", f"torch.compile would meet {', '.join(met)}"))
    return [*rows, ("Findings", tally(summary.findings) or "nothing needed repair")]


def shape(summary: Summary) -> str:
    parts = [f"{counted(summary.graphs_per_call or 0, 'graph')} a call"]
    if summary.compiled_share is not None:
        parts.append(f"{percent(summary.compiled_share)} of operators compiled")
    return ", ".join([*parts, counted(summary.variants, "variant")])


def cost(summary: Summary) -> str:
    traces = counted(summary.traces, "trace")
    text = f"{summary.compile_seconds:.1f} s compiling with {one_line(summary.backend)} ({traces})"
    if summary.break_even_calls is not None:
        text += f", repaid after {counted(summary.break_even_calls, 'call')}"
    elif summary.speedup is not None:
        text += ", never repaid"
    return text + ("; frozen" if summary.frozen else "")


def under_torch_compile(summary: Summary) -> list[str]:
    """The worst comes first."""
    places = Counter(
        met for met, *_ in {(found.under_torch_compile, found.file, found.line) for found in summary.findings}
    )
    return [f"{words} at {counted(places[met], 'line')}" for met, words in _MEETINGS.items() if places[met]]


def variant_rows(summary: Summary, with_lone_ones: bool = False) -> list[tuple[str, str, str]]:
    """For each variant: the call that it was made for, what it has answered, and why it exists."""
    rows = []
    in_region = Counter(variant.region for variant in summary.variant_history)
    for variant in summary.variant_history:
        if in_region[variant.region] == 1 and not with_lone_ones:
            continue
        state = "" if variant.state == "in use" else f", {variant.state}"
        region = "" if len(summary.regions) < 2 else f"{region_names(variant.region, summary)}: "
        rows.append((f"call {variant.first_call:,}", counted(variant.calls, "call") + state, region + variant.why))
    return rows


def tally(findings: list[Finding]) -> str:
    outcomes = [outcome(finding) for finding in findings]
    return ", ".join(f"{outcomes.count(name)} {name}" for name in (REPAIRED, FENCED, OPEN) if name in outcomes)
