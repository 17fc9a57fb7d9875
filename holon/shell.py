"""Taking a shell command apart, so that rules judge each command in it.

This guards against mistakes. A script, a variable or an alias can always hide a command from it.
"""

import bisect
import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator

_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"""(?P<joint>\\\n) | (?P<hash>\#) | (?P<blank>[ \t]+)
      | (?P<heredoc>(?<!<)<<-?[ \t]*(?P<quote>['"\\]?)
          (?P<tag>(?<=['"])[^'"\n]+(?=['"])|[\w.-]+)['"]?)
      | (?P<open>[$<>]?\(|`) | (?P<close>\)) | (?P<escaped>\$'(?:[^'\\]|\\.)*')
      | (?P<text>\\.|'[^']*'|[<>]&|&>|>\||\$[${]|\w+)
      | (?P<string>") | (?P<end>&&|\|\||\|&?|[;&\n]) | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_STRING = re.compile(r'(?P<joint>\\\n)|\\.|(?P<open>\$\(|`)|(?P<string>")|.', re.DOTALL)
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
        if script in seen or depth > _MAX_DEPTH or len(script) > room:
            return
        seen.add(script)
        room -= len(script)
        for text, pipeline in _Scanner(script).scan():
            if words := _without_keywords(_words(text)):
                bare = [*_unwrapped(words), *_unwrapped(_without_redirections(words))]
                found.append(tuple(dict.fromkeys([*map(" ".join, (words, *bare)), *pipeline])))
                for inner in filter(None, map(_inner_script, bare)):
                    look_into(inner, depth + 1)

    look_into(script, 0)
    return found or [(script.strip(),)]


class _Scanner:
    def __init__(self, script: str) -> None:
        self._script, self._at = script, 0
        self._found: list[tuple[str, tuple[str, ...]]] = []
        self._lines: dict[str, list[int]] = {}
        """Where each line ends that might close a heredoc."""
        for line in re.finditer(r"^\t*(.*)", script, re.M) if "<<" in script else ():
            self._lines.setdefault(line[1], []).append(line.end())

    def scan(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each command's text, and the pipeline up to it if it reads from one."""
        self._commands(until=None, depth=0)
        return self._found

    def _commands(self, until: str | None, depth: int) -> None:
        text, quoted, in_word, braces, cases = "", False, False, 0, 0
        piped: list[str] = []
        heredocs: list[re.Match[str]] = []
        while token := (_IN_STRING if quoted else _TOKEN).match(self._script, self._at):
            self._at, kind = token.end(), token.lastgroup
            # Within a `case`, a bracket ends a pattern.
            if token[0] == until and not quoted and not (cases and kind == "close"):
                break
            if kind == "joint":
                continue
            if kind == "open" and depth < _MAX_DEPTH:
                self._commands("`" if token[0] == "`" else ")", depth + 1)
                if token[0] != "(":
                    text += self._script[token.start() : self._at]
                elif _without_keywords(text.split()):  # A function's name, or `case WORD in`.
                    self._add(text, piped)
                    text = ""
            elif kind in ("end", "close"):
                self._add(text, piped)
                piped = [*piped[-20:], text] if token[0] in ("|", "|&") else []
                text = ""
                if heredocs and token[0] == "\n":
                    self._skip(heredocs, depth)
                    heredocs = []
            elif kind == "hash" and not (in_word or braces):
                self._at = (self._script.find("\n", self._at) + 1 or len(self._script) + 1) - 1
            elif kind == "escaped":
                text += shlex.quote(re.sub(r"\\(['\\])", r"\1", token[0][2:-1]))
            else:
                if token[0] in ("case", "esac") and not _without_keywords(text[-200:].split()):
                    cases = max(0, cases + (1 if token[0] == "case" else -1))
                braces = max(0, braces + (token[0] == "${") - (token[0] == "}" and not quoted))
                text += token[0]
                quoted ^= kind == "string"
                heredocs += [token] if kind == "heredoc" else []
            in_word = kind not in ("blank", "end", "close") and token[0] != "("
        self._add(text, piped)

    def _add(self, text: str, piped: list[str]) -> None:
        pipeline = " | ".join(" ".join(_words(part)) for part in (*piped, text))
        self._found.append((text, (pipeline,) if piped else ()))

    def _skip(self, heredocs: list[re.Match[str]], depth: int) -> None:
        """Their bodies are data, unless a shell reads them or they hold a substitution."""
        line = self._script[self._script.rfind("\n", 0, heredocs[0].start()) + 1 : self._at]
        if _SHELLS & {posixpath.basename(word) for word in line.split()}:
            return
        for heredoc in heredocs:
            ends = self._lines.get(heredoc["tag"], [])
            if (index := bisect.bisect(ends, self._at)) == len(ends):
                return
            while not heredoc["quote"] and self._at < ends[index] and depth < _MAX_DEPTH:
                token = _IN_STRING.match(self._script, self._at)
                assert token is not None
                self._at = token.end()
                if token.lastgroup == "open":
                    self._commands("`" if token[0] == "`" else ")", depth + 1)
            self._at = max(self._at, ends[index])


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
