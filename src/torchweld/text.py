"""Showing text that came from the program: names, source lines and messages."""

import unicodedata

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def visible(text: str) -> str:
    """Spell out control and direction characters, so that quoted text can neither act nor hide."""
    return "".join(
        ascii(char)[1:-1] if char not in "\n\t" and unicodedata.category(char) in _INVISIBLE else char for char in text
    )


def one_line(text: str) -> str:
    return " ".join(visible(text).split())
