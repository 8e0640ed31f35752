"""Changing a file that other processes share, so that a reader always finds it whole."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_SECONDS = 30.0


def write(path: Path, content: bytes) -> None:
    path = Path(os.path.realpath(path))
    with locked(path):
        replace(path, content)


def replace(path: Path, content: bytes) -> None:
    """Hold ``locked(path)``: the draft has a fixed name, so the next writer clears away what a kill left."""
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The lock lies beside the file, where the ranks of other machines see it too, and goes on release."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    descriptor = _system_lock(lock)
    if descriptor is None:
        from filelock import FileLock, SoftFileLock

        with (FileLock if sys.platform == "win32" else SoftFileLock)(lock, timeout=LOCK_SECONDS):
            yield
        return
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        os.close(descriptor)


def _system_lock(lock: Path) -> int | None:
    """A lock that dies with its process, or None where the system has none. filelock would leave its file behind."""
    if sys.platform == "win32":
        return None
    import fcntl

    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        descriptor, held = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between our open and our lock.
            held = os.path.samestat(os.fstat(descriptor), lock.stat())
            if held:
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            time.sleep(0.01)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            lock.unlink(missing_ok=True)
            return None
        finally:
            if not held:
                os.close(descriptor)
    raise TimeoutError(f"another process has held {lock.name} for {LOCK_SECONDS:.0f} s")
