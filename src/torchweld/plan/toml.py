"""TOML, read in time that is linear in its length.

tomlkit takes quadratic time over dotted keys, and tomllib is missing from Python 3.10 and refuses TOML 1.1.
"""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

_DEEPEST = 100
_CONTROL = r"\x00-\x08\x0b-\x1f\x7f"
_SPACE = re.compile(r"[ \t]*")
_BLANK = re.compile(rf"(?:[ \t\n]|\r\n|#[^\n{_CONTROL}]*)*")
_LINE_END = re.compile(rf"[ \t]*(?:#[^\n{_CONTROL}]*)?(?:\r?\n|\Z)")
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_STRINGS = {
    '"""': re.compile(rf'"""\n?((?:[^"\\{_CONTROL}]|\\[\s\S]|"(?!""))*"{{0,2}})"""'),
    "'''": re.compile(rf"'''\n?((?:[^'{_CONTROL}]|'(?!''))*'{{0,2}})'''"),
    '"': re.compile(rf'"((?:[^"\\\n{_CONTROL}]|\\.)*)"'),
    "'": re.compile(rf"'([^'\n{_CONTROL}]*)'"),
}
_ESCAPE = re.compile(r"\\(?:(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})|[ \t]*\n[ \t\n]*|(.))")
_ESCAPED = dict(zip('btnfre"\\', '\b\t\n\f\r\x1b"\\', strict=True))
_WORD = re.compile(r"[\w.:+-]+(?: \d\d:[\w.:+-]+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d[\d_]*|0[xob]\w+")
_FLOAT_OR_DATE = re.compile(r"[+-]?(?:\d|inf$|nan$)")


class TomlError(ValueError):
    """The text is not TOML."""


@dataclass(frozen=True)
class FloatOrDate:
    """No plan holds one, so it is kept as text for the error message."""

    text: str

    def __repr__(self) -> str:
        return self.text


def parse(text: str) -> dict[str, Any]:
    return _Parser(text).document()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0
        self._inline: set[int] = set()
        """The ids of the tables and arrays that were written as values. Nothing may be added to them."""
        self._headed: set[int] = set()

    def document(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        table = root
        while self._match(_BLANK) and self._position < len(self._text):
            if self._take("[["):
                table = self._array_header(root)
            elif self._take("["):
                table = self._table_header(root)
            else:
                self._pair(table, 0)
            if not self._match(_LINE_END):
                self._fail("expected the end of the line")
        return root

    def _array_header(self, root: dict[str, Any]) -> dict[str, Any]:
        *path, name = self._key("]]")
        tables = self._descend(root, path).setdefault(name, [])
        if type(tables) is not list or id(tables) in self._inline:
            self._fail(f"{name!r:.60} is defined twice")
        tables.append({})
        return tables[-1]

    def _table_header(self, root: dict[str, Any]) -> dict[str, Any]:
        *path, name = self._key("]")
        table = self._descend(root, path).setdefault(name, {})
        if type(table) is not dict or id(table) in self._inline or id(table) in self._headed:
            self._fail(f"{name!r:.60} is defined twice")
        self._headed.add(id(table))
        return table

    def _descend(self, table: Any, path: list[str]) -> dict[str, Any]:
        for name in path:
            table = table.setdefault(name, {})
            if type(table) not in (dict, list) or id(table) in self._inline:
                self._fail(f"{name!r:.60} is defined twice")
            table = table[-1] if type(table) is list else table
        return table

    def _pair(self, table: dict[str, Any], depth: int) -> None:
        *path, name = self._key("=")
        table = self._descend(table, path)
        if name in table:
            self._fail(f"{name!r:.60} is defined twice")
        self._match(_SPACE)
        table[name] = self._value(depth + len(path))

    def _key(self, end: str) -> list[str]:
        parts: list[str] = []
        while not parts or self._take("."):
            self._match(_SPACE)
            part = bare[0] if (bare := self._match(_BARE_KEY)) else self._string()
            if part is None or len(parts) > _DEEPEST:
                self._fail("expected a key" if part is None else "keys are nested too deeply")
            parts.append(part)
            self._match(_SPACE)
        if not self._take(end):
            self._fail(f"expected {end}")
        return parts

    def _value(self, depth: int) -> Any:
        if depth > _DEEPEST:
            self._fail("values are nested too deeply")
        if word := self._match(_WORD):
            return self._scalar(word[0])
        if self._take("["):
            return self._items([], "]", depth + 1)
        if self._take("{"):
            return self._items({}, "}", depth + 1)
        if (string := self._string()) is None:
            self._fail("expected a value")
        return string

    def _items(self, items: Any, end: str, depth: int) -> Any:
        while self._match(_BLANK) and not self._take(end):
            if type(items) is list:
                items.append(self._value(depth))
            else:
                self._pair(items, depth)
            self._match(_BLANK)
            if not self._take(",") and not self._text.startswith(end, self._position):
                self._fail(f"expected a comma or {end}")
        self._inline.add(id(items))
        return items

    def _scalar(self, word: str) -> Any:
        if word in ("true", "false"):
            return word == "true"
        if _INTEGER.fullmatch(word):
            try:
                return int(word, 0)
            except ValueError:
                self._fail(f"{word:.60} is not a number")
        if not _FLOAT_OR_DATE.match(word):
            self._fail(f"{word:.60} is not a value; a string needs quotes")
        return FloatOrDate(word)

    def _string(self) -> str | None:
        quote = next((quote for quote in _STRINGS if self._text.startswith(quote, self._position)), None)
        if quote is None:
            return None
        if not (found := self._match(_STRINGS[quote])):
            self._fail("a string has no end, or holds a control character")
        return _ESCAPE.sub(self._unescape, found[1]) if '"' in quote else found[1]

    def _unescape(self, escape: re.Match[str]) -> str:
        number, letter = escape.groups()
        if number is None and letter is None:
            return ""
        if letter in _ESCAPED:
            return _ESCAPED[letter]
        if number is None or (code := int(number[1:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            self._fail(f"{escape[0]} is not an escape")
        return chr(code)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def _take(self, token: str) -> bool:
        is_next = self._text.startswith(token, self._position)
        self._position += len(token) * is_next
        return is_next

    def _fail(self, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        raise TomlError(f"{reason} at line {line}")
