"""One program's entries in a cache: a file for each variant, and a record of how its regions came about."""

import hashlib
import pickle
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from torchweld.background.job import loaded
from torchweld.cache.folder import Folder, Stored, Unusable
from torchweld.cache.origin import origin, place_in_the_job
from torchweld.cache.packing import Surroundings, unpacked
from torchweld.cache.passed_checks import PassedChecks
from torchweld.contain import CompiledGraph
from torchweld.host.dynamo.fingerprints import digest, file_digest
from torchweld.host.dynamo.saved_trace import Differs
from torchweld.host.inductor.toolchain import loading_with_a_private_cache
from torchweld.ledger import Ledger
from torchweld.plan.entry import Entry
from torchweld.policy import POLICY
from torchweld.runtime.calls import Call
from torchweld.search.results import Traced
from torchweld.settings import Settings
from torchweld.verify.graph_check import describe


@dataclass(frozen=True)
class SavedVariant:
    identity: str
    """Equal for the same variant from several processes, which so write one file."""
    arguments: list[str]
    """A sketch of the call that it was traced on."""
    trace: bytes


@dataclass(frozen=True)
class LoadedVariant:
    traced: Traced
    name: str
    passed: PassedChecks | None


@dataclass
class _Record:
    entries: list[Entry] = field(default_factory=list)
    too_small: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """The regions that hold nothing worth compiling, each with the digests of the modules that its trace read."""


def arguments_of(call: Call) -> list[str]:
    given = (*call.args, *call.kwargs.values())
    tensors = (value for value in given if type(value) is torch.Tensor and not value.is_nested)
    return [
        f"grad {torch.is_grad_enabled()}",
        *call.kwargs,
        *(f"{size}" for t in tensors for size in enumerate(t.shape)),
    ]


class ProgramCache:
    def __init__(self, path: str, settings: Settings, ledger: Ledger) -> None:
        self._folder = Folder(path)
        self._settings = settings
        self._ledger = ledger
        self._taken: set[str] = set()
        """The entries that this program has loaded or written, or has found unusable."""
        self._code: dict[bytes, CompiledGraph] = {}
        """Loaded ahead of the calls, by the digest of its entry's content."""
        self._contents: dict[str, bytes] = {}
        """That digest, for each entry in use. Another process may put other code under the same name."""

    @cached_property
    def _origin(self) -> dict[str, str]:
        """As of the first call, by when the program has chosen its devices and settings."""
        return origin(self._settings)

    @cached_property
    def _prefix(self) -> str:
        return digest((self._ledger.name, place_in_the_job()))

    def _read(self, name: str) -> Stored | None:
        stored = self._folder.read(name)
        for what, ours in self._origin.items() if stored else ():
            if stored and stored.about["origin"].get(what) != ours:
                raise Unusable(f"is foreign, as it was made with another {what}")
        return stored

    def _write(self, name: str, about: dict[str, object], content: bytes) -> bool:
        try:
            self._folder.write(name, Stored({"origin": self._origin, **about}, content))
        except OSError as error:
            self._ledger.note(f"the cache could not be written ({error.strerror or error})")
            return False
        return True

    # Variants

    def load(self, region: str, call: Call, surroundings: Surroundings) -> LoadedVariant | None:
        """A variant that fits the call. If there is none, the report says why each is not."""
        unused: dict[str, str] = {}
        candidates = {}
        for name in self._folder.names(f"{self._prefix}-{digest(region)}-"):
            try:
                if name not in self._taken and (stored := self._read(name)):
                    candidates[name] = stored
            except Unusable as why:
                unused[name] = str(why)
        arguments = set(arguments_of(call))
        nearest = sorted(candidates, key=lambda name: len(arguments ^ set(candidates[name].about["arguments"])))
        for name in nearest[: POLICY.most_entries_tried]:
            trace, code = pickle.loads(candidates[name].content)
            content = _digest_of(candidates[name].content)
            try:
                traced = unpacked(trace, call, surroundings, partial(self._loaded, content, code))
            except Differs as difference:
                unused[name] = f"is stale or for other calls, as it differs in {difference}"
            except Unusable as why:
                unused[name] = str(why)
                self._taken.add(name)
            else:
                self._taken.add(name)
                self._folder.note_use(name)
                self._ledger.note_unused_entries({}, used=name)
                self._contents[name] = content
                return LoadedVariant(traced, name, PassedChecks.from_json(candidates[name].about.get("passed")))
        self._ledger.note_unused_entries(dict(list(unused.items())[: POLICY.most_entries_named]))
        return None

    def _loaded(self, content: bytes, code: bytes) -> CompiledGraph:
        try:
            return self._code.pop(content, None) or loading_with_a_private_cache(lambda: loaded(code))
        except Exception as error:
            raise Unusable(f"has code that does not load ({describe(error)})") from None

    def load_code(self) -> None:
        """All that needs no call. The guards are bound when one comes."""
        for name in self._folder.names(f"{self._prefix}-*-"):
            with suppress(Unusable):
                if name not in self._taken and (stored := self._read(name)):
                    content = _digest_of(stored.content)
                    self._code[content] = self._loaded(content, pickle.loads(stored.content)[1])

    def save(self, region: str, variant: SavedVariant, code: bytes, passed: PassedChecks | None) -> str | None:
        """The new entry's name."""
        name = f"{self._prefix}-{digest(region)}-{digest((variant.identity, self._origin))}"
        self._taken.add(name)
        about: dict[str, object] = {"program": self._ledger.name, "region": region, "arguments": variant.arguments}
        content = pickle.dumps((variant.trace, code))
        self._contents[name] = _digest_of(content)
        return name if self._write(name, {**about, "passed": passed and passed.to_json()}, content) else None

    def note_checks(self, name: str, passed: PassedChecks) -> None:
        """A folder that is only there to be read is no news for the report."""
        with suppress(Unusable, OSError):
            if (stored := self._read(name)) and _digest_of(stored.content) == self._contents.get(name):
                self._folder.write(name, Stored({**stored.about, "passed": passed.to_json()}, stored.content))

    def remove(self, name: str) -> None:
        self._folder.remove(name)

    # The record

    @cached_property
    def _record_name(self) -> str:
        return f"{self._prefix}-{digest(self._origin)}"

    @cached_property
    def _record(self) -> _Record:
        try:
            stored = self._read(self._record_name)
        except Unusable as why:
            self._ledger.note_unused_entries({self._record_name: str(why)})
            return _Record()
        self._folder.note_use(self._record_name)
        return pickle.loads(stored.content) if stored else _Record()

    def entries(self) -> list[Entry]:
        """What a plan would hold."""
        return self._record.entries

    def keep_entries(self, entries: Iterable[Entry]) -> None:
        if set(kept := list(entries)) != set(self._record.entries):
            self._record.entries = kept
            self._write_record()

    def is_too_small(self, region: str) -> bool:
        files = self._record.too_small.get(region)
        return files is not None and files == _digests(files)

    def note_too_small(self, region: str, modules: Collection[str]) -> None:
        if None not in (files := _digests(modules)).values():
            self._record.too_small[region] = files
            self._write_record()

    def _write_record(self) -> None:
        self._write(self._record_name, {"program": self._ledger.name}, pickle.dumps(self._record))


def _digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _digests(modules: Collection[str]) -> dict[str, str | None]:
    return {name: file_digest(sys.modules.get(name)) for name in modules}
