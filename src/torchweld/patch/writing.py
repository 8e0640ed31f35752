"""Changing the files themselves: all of them, or none."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from torchweld.plan import disk


class CannotWrite(Exception):
    pass


@dataclass(frozen=True)
class Revision:
    path: Path
    old: bytes
    new: bytes


def write(revisions: Sequence[Revision]) -> None:
    done: list[Revision] = []
    with ExitStack() as locks:
        try:
            for revision in revisions:
                locks.enter_context(disk.locked(revision.path))
                if revision.path.read_bytes() != revision.old:
                    raise CannotWrite(f"{revision.path} has changed since it was run")
            for revision in revisions:
                disk.replace(revision.path, revision.new)
                done.append(revision)
        except BaseException as error:
            for written in done:
                with suppress(OSError):
                    disk.replace(written.path, written.old)
            if isinstance(error, OSError):
                raise CannotWrite(f"cannot write {revision.path}: {error.strerror or error}") from None
            raise
