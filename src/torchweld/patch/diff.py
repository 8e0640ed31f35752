"""A unified diff of bytes, as ``git apply`` and ``patch -p1`` read it."""

import difflib
import io
import os
from pathlib import PurePath


def unified_diff(path: PurePath, old: bytes, new: bytes) -> bytes:
    # Both tools end a line at a line feed alone, and take a carriage return for a part of it.
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, _label("a", path), _label("b", path))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _label(side: str, path: PurePath) -> bytes:
    name = os.fsencode(f"{side}/{path.as_posix()}")
    escaped = b"".join(b"\\%03o" % byte if byte in b'"\\' or not 32 <= byte < 127 else bytes([byte]) for byte in name)
    if escaped != name:
        return b'"' + escaped + b'"'
    return name + b"\t" if b" " in name else name
