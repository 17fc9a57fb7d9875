"""Finds the simple commands in a shell script, including those in substitutions and heredocs.

tree-sitter-bash misreads heredocs, backticks and some escapes, often without reporting an error. So
it parses a copy in which those are replaced by harmless bytes of the same length. Positions in the
tree are then positions in the script, from which all text is taken.
"""

import codecs
import functools
import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_MAX_PIPES = 200
_ALWAYS_MASKED = re.compile(
    rb"""(?P<gap>(?<![^\s;&|()<>])(?:\\\n)+) | (?P<heredoc>(?<!<)<<(?!<))
       | \\[^'] | [\\`] | [^\t\n -~] | (?<![^\s;&|(])\[(?=\s)""",
    re.VERBOSE,
)
_DEPENDS_ON_CONTEXT = re.compile(rb"""\\[\s\S]|<<<?|[`"#]|=[=~]|\$\(""")
_HEREDOC = re.compile(rb"""<<(-?)[ \t]*((?>(?:'[^'\n]*'|"[^"\n]*"|\\.|[^ \t\n;&|<>()'"`\\])+))""")
_REST_OF_LINE = re.compile(
    rb"""(?>(?:[ \t]\#.*|\$'(?>(?:[^'\\]|\\[\s\S])*)'|'[^']*'"""
    rb"""|"(?>(?:[^"\\]|\\[\s\S])*)"|\\[\s\S]|.)*)\n?"""
)
_BACKTICKS = re.compile(rb"`((?>(?:[^`\\]|\\[\s\S])*))`?")
_LITERAL = ("raw_string", "ansi_c_string", "comment")

MAX_DEPTH = 20
MAX_PIPED = 20
_READING_COST = 8
"""Reading the commands of an inner script takes as long as this many parses of it."""
SHELLS = {"sh", "bash", "zsh", "dash", "ksh"}

_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_WORDS = (*_SUBSTITUTIONS, "string", "expansion", "arithmetic_expansion", "array")
_SEPARATORS = {";", ";;", ";&", ";;&", "&", "&&", "||", "|", "|&", "(", ")", "$(", "<(", ">("}
_REDIRECTION = re.compile(r"&?[<>][<>&|-]*")
_PIECE = re.compile(r"([ \t]*+)([<>]&|&>|[<>]+|\|\||[;&|()`\n]|[^ \t\n;&|()`<>]+)")
_QUOTING = re.compile(
    r"""\\\n | \\(.) | '([^']*)' | \$'((?>(?:[^'\\]|\\.)*))' | \$?"((?>(?:[^"\\]|\\.)*))" """,
    re.VERBOSE | re.DOTALL,
)


class TooComplex(Exception):
    """Parsing the script would take longer than an agent's step may."""


@dataclass
class ParseBudget:
    """The number of bytes that may still be parsed for one tool call."""

    left: int

    def use(self, size: int) -> None:
        self.left -= size + 500
        if self.left < 0:
            raise TooComplex


@dataclass(frozen=True)
class Heredoc:
    line: bytes
    """The line that opens the heredoc."""
    body: bytes
    expands: bool


class MaskedScript:
    """A script's syntax tree, with its heredocs and backtick commands taken out."""

    def __init__(self, source: bytes, budget: ParseBudget, *, is_text: bool = False) -> None:
        """Parse the source. `is_text` marks a heredoc's body, where only substitutions run."""
        self.source = b'"' + source + b'"' if is_text else source
        self.heredocs: list[Heredoc] = []
        self.backticks: list[bytes] = []
        self._budget, self._is_text, self._missed = budget, is_text, False
        self._end = len(self.source) - is_text
        self._bodies: dict[int, int] = {}
        """Where each line's heredoc bodies start, and where they end."""
        masked = _ALWAYS_MASKED.sub(_mask, source)
        if masked.count(b"|") > _MAX_PIPES:  # The grammar takes quadratic time over a pipeline.
            masked = masked.replace(b"|&", b"& ").replace(b"|", b"&")
        self._masked = bytearray(b'"' + masked.replace(b'"', b"_") + b'"' if is_text else masked)
        self.root = self._parse()
        at = int(is_text)
        while found := _DEPENDS_ON_CONTEXT.search(self.source, at, self._end):
            at = self._correct(found)

    @property
    def is_understood(self) -> bool:
        return not (self.root.has_error or self._missed)

    def _parse(self) -> "Node":
        from tree_sitter import Parser

        self._budget.use(len(self._masked) - self._masked.count(b" "))
        return Parser(_bash()).parse(bytes(self._masked) + b"\n").root_node

    def _replace(self, at: int, mask: bytes) -> None:
        self._masked[at : at + len(mask)] = mask
        self.root = self._parse()

    def _correct(self, found: re.Match[bytes]) -> int:
        """Mask one construct as its context demands, and return where to search next."""
        text, at, end = found[0], found.start(), found.end()
        if body_end := next((e for start, e in self._bodies.items() if start <= at < e), None):
            return body_end
        node = self.root.descendant_for_byte_range(at, at + 1) or self.root
        if text == b"\\\n" and node.type == "comment":
            self._replace(at, b"_\n")
        elif text == b"\\'" and node.type not in ("raw_string", "comment", "string_content"):
            self._replace(at, b"__")
        elif text == b"#" and node.type == "comment" and node.start_byte == at:
            if self._masked[at - 1 : at] not in b" \t\n;&|()":
                self._replace(at, b"_")
        elif node.type in _LITERAL:
            return end
        elif text == b"`":
            return self._take_backticks(at, quoted=node.type == "string_content")
        elif text == b"<<" and node.type == "<" and _parent(node) != "binary_expression":
            return self._take_heredoc(at)
        elif text in (b"==", b"=~") and _parent(node) == "command" and not node.is_named:
            self._replace(at, b"__")
        elif text == b"$(":
            self._missed |= node.type not in ("$(", "$((")
        elif text == b'"' and self._is_text and _is_substituted(node):
            self._restore_quotes(at)
        return end

    def _take_backticks(self, at: int, *, quoted: bool) -> int:
        found = _BACKTICKS.match(self.source, at, self._end)
        assert found is not None
        escaped = rb'\\([\\`$"])' if quoted else rb"\\([\\`$])"
        self.backticks.append(re.sub(escaped, rb"\1", found[1]))
        self._replace(at, b"_" * len(found[0]))
        return found.end()

    def _take_heredoc(self, at: int) -> int:
        if not (opening := _HEREDOC.match(self.source, at, self._end)):
            self._missed = True
            return at + 2
        rest = _REST_OF_LINE.match(self.source, opening.end(), self._end)
        assert rest is not None
        start = self._bodies.get(rest.end(), rest.end())
        tag = re.sub(rb"""'([^']*)'|"([^"]*)"|\\(.)""", rb"\1\2\3", opening[2])
        closing = re.compile(b"^" + rb"\t*" * len(opening[1]) + re.escape(tag) + b"$", re.MULTILINE)
        last = closing.search(self.source, start, self._end)
        stop, end = (last.start(), min(last.end() + 1, self._end)) if last else (self._end,) * 2
        line = self.source[self.source.rfind(b"\n", 0, at) + 1 : rest.end()]
        self.heredocs.append(Heredoc(line, self.source[start:stop], expands=tag == opening[2]))
        self._bodies[rest.end()] = end
        self._budget.use(4 * len(line))
        self._masked[start:end] = b" " * (end - start)
        self._replace(at, b"<".ljust(len(opening[0]), b"_"))
        return opening.end()

    def _restore_quotes(self, at: int) -> None:
        """Unmask a pair of quotes, which in a heredoc count only within a substitution."""
        if self._masked[at] != ord('"'):
            closing = re.compile(rb'"(?>(?:[^"\\]|\\[\s\S])*)"').match(self.source, at, self._end)
            self._masked[closing.end() - 1 if closing else at] = ord('"')
            self._replace(at, b'"')


@functools.cache
def _bash() -> "Language":
    """Load the grammar on first use, since most processes never parse a command."""
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _mask(found: re.Match[bytes]) -> bytes:
    return b"< " if found["heredoc"] else (b" " if found["gap"] else b"_") * len(found[0])


def _parent(node: "Node") -> str:
    return node.parent.type if node.parent else ""


def _is_substituted(node: "Node | None") -> bool:
    while node and node.type != "command_substitution":
        node = node.parent
    return node is not None


@dataclass(frozen=True)
class ShellToken:
    kind: Literal["word", "redirection", "separator"]
    text: str
    """The token as written, with its quotes."""
    spaced: bool = True
    """Whether a space comes before it."""


@dataclass(frozen=True)
class SimpleCommand:
    tokens: tuple[ShellToken, ...]
    piped: tuple[tuple[ShellToken, ...], ...] = ()
    """The commands before it in its pipeline."""


def simple_commands(script: str, budget: ParseBudget, depth: int = 0) -> Iterator[SimpleCommand]:
    """Yield the script's commands. This may raise `TooComplex` after yielding some."""
    return _read(script.encode(errors="replace"), budget, depth, is_text=False)


def unquoted(word: str) -> str:
    def value(found: re.Match[str]) -> str:
        if found[3]:
            known = re.sub(r"""(\\[\\'"abfnrtvxuU0-7])|\\""", lambda m: m[1] or "\\\\", found[3])
            return codecs.decode(known.encode("raw_unicode_escape"), "unicode_escape", "replace")
        return found[1] or found[2] or re.sub(r'\\\n|\\([\\`$"])', r"\1", found[4] or "")

    return _QUOTING.sub(value, word)


def _read(
    source: bytes, budget: ParseBudget, depth: int, *, is_text: bool
) -> Iterator[SimpleCommand]:
    if depth > MAX_DEPTH:
        raise TooComplex
    budget.use(_READING_COST * (len(source) - source.count(b" ") if depth else 0))
    script = MaskedScript(source, budget, is_text=is_text)
    scopes = [(script.root.children, depth)]
    for nodes, level in scopes:
        if level > MAX_DEPTH:
            raise TooComplex
        substitutions: list[Node] = []
        tokens = _tokens(script.source, nodes, substitutions)
        yield from () if is_text and level == depth else _grouped(tokens)
        scopes += [(node.children[1:-1], level + 1) for node in substitutions]
    for inner in script.backticks:
        yield from _read(inner, budget, depth + 1, is_text=False)
    for heredoc in script.heredocs:
        # Its body is data, unless a shell reads it or it holds a substitution.
        if SHELLS & set(map(posixpath.basename, re.findall(r"[\w./-]+", _text(heredoc.line)))):
            yield from _read(heredoc.body, budget, depth + 1, is_text=False)
        if heredoc.expands and re.search(rb"`|\$\(", heredoc.body):
            yield from _read(heredoc.body, budget, depth + 1, is_text=True)
    if not script.is_understood:
        yield from _possible_commands(_text(source))


def _tokens(source: bytes, nodes: list["Node"], substitutions: list["Node"]) -> list[ShellToken]:
    """Turn the tree's leaves into tokens. Its grouping is ignored, as it joins separate lines."""
    tokens: list[ShellToken] = []
    end = nodes[0].start_byte if nodes else 0
    for node in _leaves(nodes):
        substitutions += _substitutions_in(node)
        gap = source[end : node.start_byte].replace(b"\\\n", b"")
        text, end = _text(source[node.start_byte : node.end_byte]), node.end_byte
        if b"\n" in gap or node.type == "comment":
            tokens.append(ShellToken("separator", "\n"))
        if node.type == "comment" or not text:
            continue
        if not node.is_named and node.type in _SEPARATORS:
            tokens.append(ShellToken("separator", text))
        elif not node.is_named and _REDIRECTION.fullmatch(text):
            tokens.append(ShellToken("redirection", text, bool(gap)))
        elif tokens and tokens[-1].kind == "word" and not gap:
            tokens[-1] = ShellToken("word", tokens[-1].text + text, tokens[-1].spaced)
        else:
            tokens.append(ShellToken("word", text, bool(gap)))
    return tokens


def _leaves(nodes: list["Node"]) -> Iterator["Node"]:
    stack = nodes[::-1]
    while stack:
        children = (node := stack.pop()).children
        is_test = bool(children) and children[0].type in ("[[", "((") and not node.has_error
        if not children or is_test or node.type in _WORDS:
            yield node
        else:
            stack += children[::-1]


def _substitutions_in(word: "Node") -> Iterator["Node"]:
    stack = [word]
    while stack:
        if (node := stack.pop()).type in _SUBSTITUTIONS:
            yield node
        else:
            stack += node.children[::-1]


def _grouped(tokens: list[ShellToken]) -> Iterator[SimpleCommand]:
    piped: tuple[tuple[ShellToken, ...], ...] = ()
    last: tuple[ShellToken, ...] = ()
    for separates, group in itertools.groupby(tokens, lambda token: token.kind == "separator"):
        if not separates:
            yield SimpleCommand(last := tuple(group), piped)
        elif any(token.text in ("|", "|&") for token in group):
            piped = (*piped[-MAX_PIPED:], last)
        else:
            piped = ()


def _possible_commands(script: str) -> Iterator[SimpleCommand]:
    """Yield all that might be a command in a script with a syntax error, ignoring quotes."""
    for text in dict.fromkeys(re.sub(r"\$?['\"]", quote, script) for quote in ("", ";")):
        pieces = _PIECE.findall(unquoted(text) + "\n")
        yield from _grouped([ShellToken(_kind(piece), piece, bool(gap)) for gap, piece in pieces])


def _kind(piece: str) -> Literal["word", "redirection", "separator"]:
    if piece in _SEPARATORS or piece in "`\n":
        return "separator"
    return "redirection" if _REDIRECTION.fullmatch(piece) else "word"


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
