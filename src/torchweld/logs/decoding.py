"""Bytes to text, a bounded piece at a time."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

CHUNK = 1 << 20
LARGEST_INPUT = 2 << 30

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_SAMPLE = 1 << 16


class LogError(ValueError):
    """The input cannot be read as a log: it is empty, binary or past a limit."""


def refuse_if_too_large(size: int) -> None:
    if size > LARGEST_INPUT:
        raise LogError(
            f"the log is larger than the limit of {LARGEST_INPUT >> 30} GiB; pass its end, with tail -c 100M"
        )


def decoded(stream: BinaryIO) -> Iterator[str]:
    data = stream.read(CHUNK)
    if data.startswith(_ARCHIVES):
        raise LogError("the input is a compressed archive; unpack it first")
    decoder = codecs.getincrementaldecoder(_encoding_of(data[:_SAMPLE]))(errors="replace")
    size = 0
    while data:
        size += len(data)
        refuse_if_too_large(size)
        yield decoder.decode(data)
        data = stream.read(CHUNK)
    yield decoder.decode(b"", final=True)


def checked(chunks: Iterator[str]) -> Iterator[str]:
    """Pass text through, and refuse it as soon as it is known to be binary or empty."""
    blank = True
    for chunk in chunks:
        if blank and chunk.strip("\ufeff \t\r\n"):
            blank = False
            sample = chunk[:_SAMPLE]
            if len(_NOT_TEXT.findall(sample)) * 20 > len(sample):
                raise LogError("the input is binary, not a text log")
        yield chunk
    if blank:
        raise LogError("the log is empty; torch writes to stderr, so capture it with 2>&1")


def _encoding_of(sample: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return encoding
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) * 3 > len(sample):
        return "utf-16-be" if even > odd else "utf-16-le"
    text = sample.decode("utf-8", errors="replace")
    if "\ufffd" in text[:-1] and text.replace("\ufffd", "").isascii():
        return "cp1252"
    return "utf-8-sig"
