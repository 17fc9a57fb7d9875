"""Taking a shell command apart, so that rules judge each command in it.

This guards against mistakes. A script, a variable or an alias can always hide a command from it.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator

_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"""(?P<comment>(?<![^\s;&|(])\#[^\n]*)
      | (?P<heredoc>(?<!<)<<-?[ \t]*(?P<quote>['"\\]?)(?P<tag>[\w.-]+)['"]?)
      | (?P<open>[$<>]?\(|`) | (?P<close>\))
      | (?P<text>\\.|'[^']*'|[<>]&|&>|>\|)
      | (?P<string>") | (?P<end>&&|\|\||\|&?|[;&\n]) | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_STRING = re.compile(r'\\.|(?P<open>\$\(|`)|(?P<string>")|.', re.DOTALL)
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"}
_SHELLS = {"sh", "bash", "zsh", "dash", "ksh"}
_WRAPPERS = {
    *("sudo", "doas", "env", "time", "nohup", "nice", "timeout", "xargs"),
    *("command", "builtin", "exec", "setsid", "stdbuf"),
}
_GIT_OPTIONS = re.compile(r"-[Cc]|--(git-dir|work-tree|namespace)")


def commands(script: str, depth: int = 0) -> list[tuple[str, ...]]:
    """Each simple command in its spellings: as written but for quotes, then without disguises."""
    found: list[tuple[str, ...]] = []
    for text, pipeline in _Scanner(script.replace("\\\n", "")).scan():
        words = _words(text)
        while words and words[0] in _KEYWORDS:
            del words[0]
        if not words:
            continue
        bare = list(_unwrapped(words))
        found.append(tuple(dict.fromkeys([*map(" ".join, (words, *bare)), *pipeline])))
        for inner in (one for one in map(_inner_script, bare) if one and depth < _MAX_DEPTH):
            found += commands(inner, depth + 1)
    return found or [(script.strip(),)]


class _Scanner:
    def __init__(self, script: str) -> None:
        self._script, self._at = script, 0
        self._found: list[tuple[str, tuple[str, ...]]] = []

    def scan(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each command's text, and the pipeline up to it if it reads from one."""
        self._commands(until=None, depth=0)
        return self._found

    def _commands(self, until: str | None, depth: int) -> None:
        text, quoted = "", False
        piped: list[str] = []
        heredocs: list[re.Match[str]] = []
        while token := (_IN_STRING if quoted else _TOKEN).match(self._script, self._at):
            self._at, kind = token.end(), token.lastgroup
            if token[0] == until and not quoted:
                break
            if kind == "open" and depth < _MAX_DEPTH:
                self._commands("`" if token[0] == "`" else ")", depth + 1)
                text += self._script[token.start() : self._at] if token[0] != "(" else ""
            elif kind == "end":
                self._add(text, piped)
                piped = [*piped[-20:], text] if token[0] in ("|", "|&") else []
                text = ""
                while heredocs and token[0] == "\n":
                    self._skip(heredocs.pop(0), depth)
            elif kind != "comment":
                text += token[0]
                quoted ^= kind == "string"
                heredocs += [token] if kind == "heredoc" else []
        self._add(text, piped)

    def _add(self, text: str, piped: list[str]) -> None:
        pipeline = " | ".join(" ".join(_words(part)) for part in (*piped, text))
        self._found.append((text, (pipeline,) if piped else ()))

    def _skip(self, heredoc: re.Match[str], depth: int) -> None:
        """Its body is data, unless a shell reads it or it holds a substitution."""
        end = re.compile(rf"^\t*{re.escape(heredoc['tag'])}$", re.M).search(self._script, self._at)
        line = self._script[self._script.rfind("\n", 0, heredoc.start()) + 1 : self._at]
        if end is None or _SHELLS & {posixpath.basename(word) for word in line.split()}:
            return
        while not heredoc["quote"] and self._at < end.start() and depth < _MAX_DEPTH:
            token = _IN_STRING.match(self._script, self._at)
            assert token is not None
            self._at = token.end()
            if token.lastgroup == "open":
                self._commands("`" if token[0] == "`" else ")", depth + 1)
        self._at = max(self._at, end.end())


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text) if len(text) < 20_000 else text.split()
    except ValueError:
        return text.split()


def _unwrapped(words: list[str]) -> Iterator[list[str]]:
    """The command without its variables, its folder, git's own options, or a wrapper like sudo."""
    start = next((n for n, word in enumerate(words) if not re.match(r"\w+=", word)), 0)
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
    flags = (n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-\w*c\w*", word))
    return words[flag + 1] if words[0] in _SHELLS and (flag := next(flags, 0)) else None
