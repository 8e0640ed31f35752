"""Phrase matching that survives pasting.

Terminals break words across lines, and markdown eats underscores, backticks and asterisks. Both the
text and the phrase are therefore compared without those characters, without spaces and in lower case.
"""

_DROPPED = str.maketrans("", "", "_`*\\'\"\u2018\u2019\u201c\u201d")
_GAP = " ... "
_GAP_LENGTH = 240


def squeeze(text: str) -> str:
    return "".join(text.lower().split()).translate(_DROPPED)


class Phrases:
    """Alternatives to look for. Within one, `` ... `` stands for a short stretch of any text."""

    def __init__(self, *phrases: str) -> None:
        self._alternatives = [[squeeze(part) for part in phrase.split(_GAP)] for phrase in phrases]

    def found_in(self, squeezed: str) -> bool:
        return any(parts[0] in squeezed and _in_order(parts, squeezed) for parts in self._alternatives)


def _in_order(parts: list[str], squeezed: str) -> bool:
    first, *others = parts
    start = squeezed.find(first)
    while start >= 0:
        end = start + len(first)
        for part in others:
            position = squeezed.find(part, end, end + _GAP_LENGTH + len(part))
            if position < 0:
                break
            end = position + len(part)
        else:
            return True
        start = squeezed.find(first, start + 1)
    return False
