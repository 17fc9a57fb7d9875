"""Taking a shell command apart, so that rules judge each command in it.

This guards against mistakes. A script, a variable or an alias can always hide a command from it.
"""

import bisect
import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator

UNCLEAR = "(a part that is nested too deeply to judge)"
"""Stands for what could not be taken apart. Any rule that might have stopped it asks."""

_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"""(?P<joint>\\\n) | (?P<hash>\#) | (?P<blank>[ \t]+) | (?P<herestring><<<)
      | (?P<heredoc><<-?[ \t]*(?P<tag>(?:'[^'\n]*'|"[^"\n]*"|\\[^\n]|[^ \t\n;&|<>()'"`\\])++))
      | (?P<open>[$<>]?\(|`) | (?P<close>\)) | (?P<escaped>\$'(?:[^'\\]|\\.)*')
      | (?P<text>\\.|'[^']*'|[<>]&|&>|>\||\$[${]|\w+)
      | (?P<string>") | (?P<end>&&|\|\||\|&?|[;&\n]) | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_STRING = re.compile(r'(?P<joint>\\\n)|\\.|(?P<open>\$\(|`)|(?P<string>")|.', re.DOTALL)
_IN_BACKTICKS = re.compile(r"((?:[^`\\]|\\.)*+)`?", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.)""")
_REDIRECTION = re.compile(r"(?:\d*|&)[<>][<>&|-]*")
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"}
_SHELLS = {"sh", "bash", "zsh", "dash", "ksh"}
_WRAPPERS = {
    *("sudo", "doas", "env", "time", "nohup", "nice", "timeout", "xargs"),
    *("command", "builtin", "exec", "setsid", "stdbuf", "coproc"),
}
_GIT_OPTIONS = re.compile(r"-[Cc]|--(git-dir|work-tree|namespace)")


def commands(script: str) -> list[tuple[str, ...]]:
    """Each simple command in its spellings: as written but for quotes, then without disguises."""
    found: list[tuple[str, ...]] = []
    seen: set[str] = set()
    # Each wrapper before an `eval` multiplies the scripts within, so their total is bounded.
    room = 3 * len(script) + 50_000

    def look_into(script: str, depth: int) -> None:
        nonlocal room
        if script in seen:
            return
        seen.add(script)
        if depth > _MAX_DEPTH or len(script) > room:
            found.append((UNCLEAR,))
            return
        room -= len(script)
        for text, piped in _Scanner(script).scan():
            if words := _without_keywords(_words(text)):
                bare = [*_unwrapped(words), *_unwrapped(_without_redirections(words))]
                feeding = [_words(part) for part in piped]
                pipeline = [" | ".join(map(" ".join, (*feeding, _words(text))))] if piped else []
                found.append(tuple(dict.fromkeys([*map(" ".join, (words, *bare)), *pipeline])))
                scripts = [*map(_inner_script, bare)]
                if any(one[0] in _SHELLS for one in bare):
                    scripts += _fed(words, feeding)
                for inner in filter(None, scripts):
                    look_into(inner, depth + 1)

    look_into(script, 0)
    return found or [(script.strip(),)]


class _Scanner:
    def __init__(self, script: str) -> None:
        self._script, self._at = script, 0
        self._found: list[tuple[str, list[str]]] = []
        self._lines: dict[str, list[re.Match[str]]] = {}
        """The lines that might close a heredoc."""
        for line in re.finditer(r"^\t*(.*)", script, re.M) if "<<" in script else ():
            self._lines.setdefault(line[1], []).append(line)

    def scan(self, depth: int = 0) -> list[tuple[str, list[str]]]:
        """Each command's text, and the commands that are piped into it."""
        self._commands(depth, in_brackets=False)
        return self._found

    def scan_as_text(self, depth: int) -> list[tuple[str, list[str]]]:
        """The same for a heredoc's body, in which only substitutions are commands."""
        while token := _IN_STRING.match(self._script, self._at):
            self._at = token.end()
            if token.lastgroup == "open":
                self._nested(token[0], depth + 1, quoted=False)
        return self._found

    def _commands(self, depth: int, *, in_brackets: bool) -> None:
        text, quoted, in_word, braces, cases = "", False, False, 0, 0
        piped: list[str] = []
        heredocs: list[re.Match[str]] = []
        while token := (_IN_STRING if quoted else _TOKEN).match(self._script, self._at):
            self._at, kind = token.end(), token.lastgroup
            # Within a `case`, a bracket ends a pattern.
            if kind == "close" and in_brackets and not cases:
                break
            if kind == "joint":
                continue
            if kind == "open":
                self._nested(token[0], depth + 1, quoted=quoted)
                if token[0] != "(":
                    text += self._script[token.start() : self._at]
                elif _without_keywords(text.split()):  # A function's name, or `case WORD in`.
                    self._found.append((text, piped))
                    text = ""
            elif kind in ("end", "close"):
                self._found.append((text, piped))
                piped = [*piped[-20:], text] if token[0] in ("|", "|&") else []
                text = ""
                if heredocs and token[0] == "\n":
                    self._skip(heredocs, depth)
                    heredocs = []
            elif kind == "hash" and not (in_word or braces):
                self._at = (self._script.find("\n", self._at) + 1 or len(self._script) + 1) - 1
            elif kind == "escaped":
                text += shlex.quote(re.sub(r"\\(['\\])", r"\1", token[0][2:-1]))
            elif kind == "herestring":
                text += " <<< "
            else:
                if token[0] in ("case", "esac") and not _without_keywords(text[-200:].split()):
                    cases = max(0, cases + (1 if token[0] == "case" else -1))
                braces = max(0, braces + (token[0] == "${") - (token[0] == "}" and not quoted))
                text += token[0]
                quoted ^= kind == "string"
                heredocs += [token] if kind == "heredoc" else []
            in_word = kind not in ("blank", "end", "close") and token[0] != "("
        self._found.append((text, piped))

    def _nested(self, opening: str, depth: int, *, quoted: bool) -> None:
        if depth > _MAX_DEPTH:
            self._found.append((UNCLEAR, []))
            self._at = len(self._script)
        elif opening != "`":
            self._commands(depth, in_brackets=True)
        elif inside := _IN_BACKTICKS.match(self._script, self._at):
            self._at = inside.end()
            escaped = r'\\([\\`$"])' if quoted else r"\\([\\`$])"
            self._found += _Scanner(re.sub(escaped, r"\1", inside[1])).scan(depth)

    def _skip(self, heredocs: list[re.Match[str]], depth: int) -> None:
        """Their bodies are data, unless a shell reads them or they hold a substitution."""
        line = self._script[self._script.rfind("\n", 0, heredocs[0].start()) + 1 : self._at]
        if _SHELLS & set(map(posixpath.basename, re.findall(r"[\w./-]+", line))):
            return
        for heredoc in heredocs:
            tag = _QUOTED.sub(r"\1\2\3", heredoc["tag"])
            ends = self._lines.get(tag, [])
            if (index := bisect.bisect(ends, self._at, key=re.Match.end)) == len(ends):
                return
            if tag == heredoc["tag"]:  # No part of it is quoted.
                body = self._script[self._at : ends[index].start()]
                self._found += _Scanner(body).scan_as_text(depth)
            self._at = ends[index].end()


def _without_keywords(words: list[str]) -> list[str]:
    start = 0
    while start < len(words) and (words[start] in _KEYWORDS or words[start] == "function"):
        start += 2 if words[start] == "function" else 1
    return words[start:]


def _without_redirections(words: list[str]) -> list[str]:
    """They may stand anywhere, even before the command's name."""
    kept = [
        word
        for before, word in itertools.pairwise(["", *words])
        if not (_REDIRECTION.match(word) or _REDIRECTION.fullmatch(before))
    ]
    return kept or words


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text) if len(text) < 20_000 else text.split()
    except ValueError:
        return text.split()


def _unwrapped(words: list[str]) -> Iterator[list[str]]:
    """The command without its variables, its folder, git's own options, or a wrapper like sudo."""
    start = next((n for n, word in enumerate(words) if not re.match(r"\w+\+?=", word)), 0)
    wrapped = posixpath.basename(words[start]) in _WRAPPERS
    # Which of a wrapper's options take values is unknown, so each later word may be the command.
    for first in range(start, min(start + 12, len(words)) if wrapped else start + 1):
        name, rest = posixpath.basename(words[first]), words[first + 1 :]
        while name == "git" and rest and rest[0].startswith("-"):
            rest = rest[2 if _GIT_OPTIONS.fullmatch(rest[0]) else 1 :]
        yield [name, *rest]


def _inner_script(words: list[str]) -> str | None:
    if words[0] == "eval":
        return " ".join(words[1:])
    words = [word for word in words if word != "--"] or words
    flags = (n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-\w*c\w*", word))
    return words[flag + 1] if words[0] in _SHELLS and (flag := next(flags, 0)) else None


def _fed(words: list[str], feeding: list[list[str]]) -> Iterator[str]:
    """What a shell may read as its script: a here-string, or text that is printed into its pipe."""
    for command in (words, *feeding):
        yield from (word for before, word in itertools.pairwise(command) if before == "<<<")
    for command in feeding:
        for name, *printed in _unwrapped(_without_keywords(command) or [""]):
            if name in ("echo", "printf"):
                lines = [word.replace("\\n", "\n") for word in printed if word[:1] != "-"]
                yield from (" ".join(lines), *lines)
