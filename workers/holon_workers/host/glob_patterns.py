"""Turn globs and the lines of `.gitignore` files into regular expressions."""

import re
from collections.abc import Sequence

from holon.domain.records import HolonError

_TOKEN = re.compile(
    r"(?<![^/{,])\*\*+(?:/|(?![^},]))|\*+|\\.|\[[!^]?+\]?+(?>(?:\[:\w+:\]|\\.|[^]])*)\]|.",
    re.DOTALL,
)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_CLASSES = {
    "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9",
    "digit": "0-9",
    "xdigit": "0-9a-fA-F",
    "lower": "a-z",
    "upper": "A-Z",
    "space": r"\s",
    "blank": r" \t",
}
_BRACES = {"{": "(?:", ",": "|", "}": ")"}


def _translate(glob: str, braces: bool = False) -> str:
    parts, depth = [], 0
    for token in _TOKEN.findall(glob):
        if braces and (token == "{" or (depth and token in _BRACES)):
            depth += (token == "{") - (token == "}")
            parts.append(_BRACES[token])
        elif token[0] == "*":
            parts.append("(?:.*/)?" if token[-1] == "/" else "[^/]*")
        elif token[0] == "[" and len(token) > 2:
            negated = token[1] in "!^"
            members = "".join(map(_member, _MEMBER.finditer(token[1 + negated : -1])))
            parts.append(f"(?!/)[{'^' * negated}{members}]")
        else:
            parts.append("[^/]" if token == "?" else re.escape(token[-1]))
    if depth:
        raise HolonError("invalid", "The glob has a { that is not closed.")
    if glob.endswith("/**"):
        parts[-1] = ".+"
    return "".join(parts)


def _member(found: re.Match[str]) -> str:
    name, first, last = found.groups()
    if name:
        return _CLASSES.get(name, r"\0")
    return re.escape(first) + (f"-{re.escape(last)}" if last and last > first else "")


def compile_glob(glob: str) -> re.Pattern[str]:
    """Compile a glob for relative paths. One with no slash matches a name at any depth.

    A leading `!` inverts it. It also matches its own text, since `[id].tsx` is a common name.
    """
    plain = glob.removeprefix("!")
    start = "" if "/" in plain.rstrip("/") else "(?:.*/)?"
    plain = plain.removeprefix("./") + "**" * plain.endswith("/")
    literal = _translate(re.sub(r"(?<!\\)\[", r"\\[", plain), braces=True)
    either = "|".join(dict.fromkeys([_translate(plain, braces=True), literal]))
    whole = rf"{start}(?:{either})\Z"
    return re.compile(f"(?!{whole})" if glob.startswith("!") else whole, re.DOTALL)


class IgnoreFile:
    """The rules of one `.gitignore`, which apply to the paths below `folder`."""

    def __init__(self, folder: str, text: str) -> None:
        self._start = len(folder.rstrip("/")) + 1
        # Neighbouring rules of one sign are joined: those for names, and those for paths.
        runs: list[tuple[bool, list[str], list[str]]] = []
        for line in re.split(r"\r?\n", text.removeprefix("\ufeff")):
            line = re.sub(r"(?<!\\) +$", "", line)
            if line.startswith("#") or not (glob := line.removeprefix("!")).strip("/"):
                continue
            if not runs or runs[-1][0] != (glob == line):
                runs.append((glob == line, [], []))
            end, glob = "/" if glob.endswith("/") else "/?", glob.removesuffix("/")
            patterns = runs[-1][2] if "/" in glob else runs[-1][1]
            patterns.append(_translate(glob.removeprefix("/")) + "(?<!/)" + end)
        self._runs = [(sign, _any_of(names), _any_of(paths)) for sign, names, paths in runs[::-1]]

    def verdict(self, path: str, name: str) -> bool | None:
        """Return whether it ignores the path, or None if no rule matches. Folders end in `/`."""
        for ignores, names, paths in self._runs:
            if names.fullmatch(name) or paths.fullmatch(path[self._start :]):
                return ignores
        return None


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)", re.DOTALL)


def is_ignored(files: Sequence[IgnoreFile], path: str, name: str) -> bool:
    """`files` are in order of precedence, the nearest first."""
    for file in files:
        if (verdict := file.verdict(path, name)) is not None:
            return verdict
    return False
