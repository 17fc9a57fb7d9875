"""Finds the line on which each key of a TOML text is written, which tomllib does not tell."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

_TOKEN = re.compile(
    r'"""(?>(?:[^"\\]|\\.|"(?!""))*)"{3,5}'
    r"|'''.*?'{3,5}"
    r'|"(?>(?:[^"\\]|\\.)*)"'
    r"|'[^']*'|#[^\n]*|[^\s\[\]{},=#\"']+|[^ \t\r]",
    re.DOTALL,
)


class KeyLines:
    """The lines of the keys and list items in a text that tomllib has accepted."""

    def __init__(self, text: str) -> None:
        self._lines: dict[Place, int] = {}
        self._tokens = _tokens(text)
        self._line = 1
        self._list_lengths: Counter[Place] = Counter()
        table: Place = ()
        while token := self._next():
            if token == "[":
                table = self._header()
            else:
                self._pair(table, token)

    def line_of(self, place: Sequence[str | int]) -> int:
        """Return the line of a place, or else of the nearest table around it."""
        around = (tuple(place[:length]) for length in range(len(place), 0, -1))
        return next((self._lines[one] for one in around if one in self._lines), 1)

    def _next(self, *, in_line: bool = False) -> str:
        for token, line in self._tokens:
            self._line = line
            if in_line or token != "\n":
                return token
        return ""

    def _note(self, place: Place) -> Place:
        for length in range(1, len(place) + 1):
            self._lines.setdefault(place[:length], self._line)
        return place

    def _keys(self, token: str, end: str) -> list[str]:
        written, keys = "", []
        while token != end:
            written, token = f"{written} {token}", self._next()
        nested = tomllib.loads(f"{written} = 0")
        while nested:
            key, nested = nested.popitem()
            keys.append(key)
        return keys

    def _header(self) -> Place:
        is_list = (token := self._next()) == "["
        *outer, last = self._keys(self._next() if is_list else token, "]")
        place: Place = ()
        for key in outer:
            place = (*place, key)
            if length := self._list_lengths[place]:
                place = (*place, length - 1)
        place = (*place, last)
        if is_list:
            self._next()
            self._list_lengths[place] += 1
            place = (*place, self._list_lengths[place] - 1)
        return self._note(place)

    def _pair(self, table: Place, token: str) -> str:
        place = self._note((*table, *self._keys(token, "=")))
        return self._value(place, self._next())

    def _value(self, place: Place, token: str) -> str:
        """Pass over a value, and return the token that ends it."""
        if token == "{":
            while token != "}" and (token := self._next()) != "}":
                token = self._pair(place, token)
        elif token == "[":
            position = 0
            while token != "]" and (token := self._next()) != "]":
                if token != ",":
                    token = self._value(self._note((*place, position)), token)
                    position += 1
        while (token := self._next(in_line=True)) not in ("", "\n", ",", "]", "}"):
            pass  # The time of a date may follow a space.
        return token


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for token in _TOKEN.findall(text):
        if not token.startswith("#"):
            yield token, line
        line += token.count("\n")
