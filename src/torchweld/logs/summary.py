"""The part of a long message that is worth showing."""

import re
from functools import lru_cache

_LONGEST_HEADLINE = 320
_LONGEST_PARAGRAPH = 1500
_PARAGRAPH_END = re.compile(r"(?<=[^:\s])[ \t]{0,40}\n[ \t]{0,40}\n(?! {0,8}\t)")
_PREAMBLE = re.compile(
    r"^(?:\s*(?:Graph Break Reason:|Reason:|Encountered graph break when attempting to [^\n]{0,200}?:(?=\s+[A-Z`])"
    r"|(?:\w+\.)+(?=[A-Z])|Unsupported:))+"
)
_AFTERWORD = re.compile(
    r"Hint:|Developer debug context|This function is either|For more (?:details|information)|, consider setting"
    r"|Please use functorch|Command:|Potential framework code|The branch condition involves"
)
# Terminal escapes, and the marks that reverse the direction of text, could disguise what is printed.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def first_paragraph(message: str) -> str:
    return _PARAGRAPH_END.split(message[:_LONGEST_PARAGRAPH], maxsplit=1)[0]


@lru_cache(maxsize=512)
def headline(message: str) -> str:
    words = " ".join(first_paragraph(_PREAMBLE.sub("", message[:_LONGEST_PARAGRAPH]).strip()).split())
    words = _AFTERWORD.split(words, maxsplit=1)[0].replace(" Explanation:", ":").removeprefix("Explanation:").strip()
    if len(words) <= _LONGEST_HEADLINE:
        return words
    # A failed call lists its arguments first and says what was wrong last.
    half = _LONGEST_HEADLINE // 2
    return f"{words[:half]} ... {words[-half:]}"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)
