"""Explains a TOML syntax error, naming the usual causes that are hard to see in an editor."""

import re
import tomllib
import unicodedata
from typing import NamedTuple

_LOOKALIKES = re.compile(
    "[\u2018\u2019\u201c-\u201e\u00ab\u00bb\u00a0\u202f\u200b\u3000\u2013\u2014\ufeff]"
)


class SyntaxProblem(NamedTuple):
    line: int
    cause: str
    """The parser's message and any advice, ending in a full stop."""


def syntax_problem(text: str, error: tomllib.TOMLDecodeError) -> SyntaxProblem:
    lines = text.rstrip("\n").split("\n")
    found = re.search(r"\(at line (\d+)", str(error))
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line, cause = lines[number - 1], f"{error}."
    if odd := _LOOKALIKES.search(line):
        name = unicodedata.name(odd[0]).lower()
        cause += f" The line has a {name}, where TOML needs plain quotes, spaces and hyphens."
    elif line.startswith("```"):
        cause += " Delete the lines of backticks, which are Markdown."
    elif line.count("{") > line.count("}"):
        cause += " A table in braces must be on one line. Give a longer one a [header]."
    return SyntaxProblem(number, cause)
