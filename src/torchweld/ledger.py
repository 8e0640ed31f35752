"""A program's record: the repairs that stand, their findings, and the plan file that keeps them."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from torchweld import contain
from torchweld.causes import Cause, Finding
from torchweld.internal import traceback_of
from torchweld.log import log
from torchweld.plan.entry import Entry, Site
from torchweld.plan.file import PlanFile
from torchweld.rank import rank
from torchweld.repairs import LAST_RESORT
from torchweld.text import one_line

_REGION = "region"


class Ledger:
    def __init__(self, name: str, plan: PlanFile | None) -> None:
        self.name = name
        self._plan = plan
        planned = plan.entries(name) if plan else None
        self.is_replay = planned is not None
        self._entries: dict[Entry, bool] = dict.fromkeys(planned or (), True)
        self._unproven = {_without_region(entry) for entry in planned or ()}
        """The plan's entries that no variant has used yet."""
        self._carried: dict[Entry, None] = {}
        self._stale: set[Entry] = set()
        self.findings: dict[Hashable, Finding] = {}
        self.checked: dict[str, None] = {}
        self.unchecked: dict[str, None] = {}
        self.largest_error: float | None = None
        self.notes: dict[str, None] = {}
        self.internal_errors: list[str] = []
        self.traces = 0
        self.loaded = 0
        """How many variants came from the cache."""
        self.unused_entries: dict[str, str] = {}
        """The cache's entries that were passed over for a trace, and why."""
        self._keep: Callable[[list[Entry]], None] | None = None
        self.seconds = 0.0
        self.is_announced = False
        for entry in planned or ():
            if entry.repair == LAST_RESORT and entry.cause == Cause.RECOMPILE_SHAPE:
                self._searched_anew(_without_region(entry), "splits over sizes, which only multiplies the variants")

    def keep_in(self, known: Iterable[Entry], keep: Callable[[list[Entry]], None]) -> None:
        """A cache holds what a plan would, so that a restart splits where this run did."""
        if self._keep is None:
            self._entries.update(dict.fromkeys(known, True))
        self._keep = keep

    def note_unused_entries(self, unused: dict[str, str], used: str | None = None) -> None:
        self.unused_entries = {name: why for name, why in {**self.unused_entries, **unused}.items() if name != used}

    def entries_for(self, region: str) -> list[Entry]:
        """An entry with a site holds wherever its function is traced, and one without in a single region."""
        entries = [*self._entries, *self._carried]
        return list(dict.fromkeys(_without_region(e) for e in entries if e.get(_REGION) in (None, region)))

    def split_lines(self, site: Site, owner: str) -> set[int] | None:
        """The lines, counted from its first, at which a function is known to be split."""
        named = [
            e for e in self._entries if e.repair == LAST_RESORT and str(e.site) == str(site) and e.get("owner") == owner
        ]
        current = [e for e in named if e.site and e.site.source_hash == site.source_hash]
        if not site.function.endswith("<lambda>"):
            self.found_stale(entry for entry in named if entry not in current)
        return {entry.site.line for entry in current if entry.site} if current else None

    def carry(self, entries: Iterable[Entry]) -> None:
        """Entries that held up to an obstacle, and are likely to hold in the regions round it."""
        self._carried.update(dict.fromkeys(entries))

    def accept(self, region: str, entries: Iterable[Entry], saved: bool = True) -> None:
        """Without ``saved`` the entries stay out of the plan."""
        for entry in entries:
            self._unproven.discard(entry)
            if entry.site is None or entry.repair == contain.REPAIR_NAME:
                entry = Entry.of(entry.repair, entry.cause, entry.site, **{**dict(entry.parameters), _REGION: region})
            self._entries[entry] = saved or self._entries.get(entry, False)

    def withdraw(self, entry: Entry) -> None:
        for known in [known for known in self._entries if _without_region(known) == entry]:
            del self._entries[known]
        if entry.site is not None:
            self._carried.pop(entry, None)
        self.findings.pop(entry, None)

    def found_stale(self, entries: Iterable[Entry]) -> None:
        for entry in list(entries):
            if entry not in self._stale:
                self._stale.add(entry)
                self._searched_anew(entry, "is stale, as its source has changed")

    def found_unsound(self, entry: Entry, why: str) -> None:
        """A repair declines an entry. Only one that came from the plan is news."""
        if entry in self._unproven:
            self._unproven.remove(entry)
            self._searched_anew(entry, f"does not hold, as {why}")

    def note(self, text: str) -> None:
        self.notes[text] = None

    def _searched_anew(self, entry: Entry, why: str) -> None:
        self.withdraw(entry)
        news = f"the {'plan' if self._plan else 'cache'}'s {entry.repair} entry for {entry.site or self.name} {why}"
        self.note(f"{news}; it was searched anew")
        _say(f"{news}; searching anew")

    def note_finding(self, key: Hashable, finding: Finding) -> Finding:
        known = self.findings.setdefault(key, replace(finding))
        known.count = max(known.count, finding.count)
        return known

    def note_internal_error(self, region: str, error: BaseException) -> None:
        self.internal_errors.append(text := traceback_of(error))
        log.error("internal error in %s\n%s", region, text)
        if len(self.internal_errors) == 1:
            _say(f"internal error, so {region} runs eager; torchweld.report() has the traceback")

    def checkpoint(self) -> Callable[[], None]:
        """The result takes back the entries and findings that come after now."""
        before = dict(self._entries), dict(self._carried), dict(self.findings)

        def restore() -> None:
            self._entries, self._carried, self.findings = before
            self.commit()

        return restore

    def saved_entries(self) -> list[Entry]:
        return [entry for entry, saved in self._entries.items() if saved]

    def commit(self) -> None:
        if self._plan is not None:
            self._plan.save(self.name, self.saved_entries())
        if self._keep is not None:
            self._keep(self.saved_entries())
        repaired = [finding for finding in self.findings.values() if finding.repair]
        if repaired and not self.is_announced:
            self.is_announced = True
            repairs = ", ".join(dict.fromkeys(str(finding.repair) for finding in repaired))
            verb = "split" if repairs == LAST_RESORT else "repaired"
            _say(f"{verb} {self.name} ({repairs}); torchweld.report() has the details")


def _without_region(entry: Entry) -> Entry:
    return replace(entry, parameters=tuple(item for item in entry.parameters if item[0] != _REGION))


def _say(text: str) -> None:
    if rank() == 0 and sys.stderr is not None:
        # A closed stream or a broken pipe must not fail a call that prints nothing itself.
        with contextlib.suppress(OSError, ValueError):
            print(f"torchweld: {one_line(text)}", file=sys.stderr)
