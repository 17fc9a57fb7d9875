"""Parses a set-up file into its entries, and collects all of its problems with their lines."""

import contextlib
import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from holon.config.policy_toml import keys_beside
from holon.config.toml_syntax import syntax_problem
from holon.domain.agents import valid_name
from holon.domain.records import HolonError, StrictRecord
from holon.domain.text import headline
from holon.setup.tables import TABLES, AgentTable
from holon.setup.toml_lines import KeyLines, Place

MAX_SHOWN_PROBLEMS = 100
_EXPECTED = {
    "missing": "this key is required",
    "tuple_type": "expected a list",
    "dict_type": "expected a table",
    "model_type": "expected a table",
    "string_type": "expected text in quotes",
    "bool_type": "expected true or false, with no quotes",
}


@dataclass(frozen=True)
class Entry:
    """One named table of the file, such as `[agents.reviewer]`."""

    place: tuple[str, str]
    name: str
    values: Any
    """An instance of its class in `TABLES`."""

    @property
    def table(self) -> str:
        return self.place[0]


class ParsedSetup:
    """A file's sound entries, and the problems that have been found in it so far."""

    def __init__(self, text: str, label: str) -> None:
        self.label = label
        self.name: str | None = None
        self.entries: list[Entry] = []
        self._problems: list[tuple[int, str]] = []
        text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        if not text.strip():  # As a failed export leaves it. Pruning by it would remove everything.
            raise HolonError(
                "invalid", f"{label} is empty.", "If that is meant, put a comment in it."
            )
        try:
            self.data, self._lines = tomllib.loads(text), KeyLines(text)
        except tomllib.TOMLDecodeError as error:
            line, cause = syntax_problem(text, error)
            raise self._refusal([(line, f"this is not TOML: {cause}")]) from None
        except RecursionError:
            raise HolonError("invalid", f"{label} is nested too deeply.") from None
        for key, value in self.data.items():
            if key == "name":
                with self.at(key):
                    self.name = valid_name(str(value), "name for a set-up")
            elif key not in TABLES:
                self.refuse((key,), no_such("table", key, [*TABLES, "name"]))
        for table in TABLES:
            self._read_table(table, self.data.get(table, {}))

    def names(self, table: str) -> set[str]:
        """Return the names under a table, including those of entries that have a problem."""
        named = self.data.get(table)
        return {name.lower() for name in named} if isinstance(named, dict) else set()

    def refuse(self, place: Place, text: str) -> None:
        steps = (f"[{step + 1}]" if isinstance(step, int) else f".{step[:60]}" for step in place)
        self._problems.append((self._lines.line_of(place), f"{''.join(steps)[1:]}: {text}"))

    @contextlib.contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """Note a refusal in the block as a problem of this place, and go on after the block."""
        try:
            yield
        except HolonError as error:
            self.refuse(place, str(error))

    def require_no_problems(self) -> None:
        if self._problems:
            raise self._refusal(sorted(set(self._problems)))

    def _refusal(self, problems: list[tuple[int, str]]) -> HolonError:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        shown = problems[:MAX_SHOWN_PROBLEMS]
        lines = "".join(f"\n  line {line}: {headline(text, 600)}" for line, text in shown)
        return HolonError("invalid", f"{self.label} has {count}, so nothing was changed.", lines)

    def _read_table(self, table: str, named: Any) -> None:
        if not isinstance(named, dict):
            return self.refuse((table,), f"give each entry a name, as in [{table}.NAME].")
        seen = set()
        for written, given in named.items():
            with self.at(table, written):
                if not isinstance(given, dict):
                    raise HolonError("invalid", f"expected a table, as in [{table}.NAME].")
                if (name := valid_name(written, "name")) in seen:
                    raise HolonError("invalid", "another entry has this name, but for its case.")
                seen.add(name)
                if values := self._validated(TABLES[table], (table, written), given):
                    self.entries.append(Entry((table, written), name, values))
        return None

    def _validated(
        self, kind: type[StrictRecord], place: Place, given: dict[str, Any]
    ) -> StrictRecord | None:
        try:
            return kind.model_validate(given)
        except ValidationError as error:
            for fault in error.errors():
                inner = tuple(step for step in fault["loc"] if step != "[key]")
                self.refuse((*place, *inner), _cause(kind, fault))
            faulty = {fault["loc"][0] for fault in error.errors()}
        # An agent's keys stand alone, so the sound ones can still be checked against the Holon.
        sound = {key: value for key, value in given.items() if key not in faulty}
        return kind.model_validate(sound) if kind is AgentTable else None


def no_such(what: str, given: str, known: Collection[str]) -> str:
    """Say that a name is unknown, and suggest the nearest known one."""
    if near := difflib.get_close_matches(given.lower(), known, n=1):
        return f"no such {what}. Did you mean {near[0]}?"
    return f"no such {what}. There are: {', '.join(sorted(known)[:30])}."


def _cause(kind: type[StrictRecord], fault: Mapping[str, Any]) -> str:
    """Explain a fault without its value, which may be a secret."""
    if fault["type"] == "extra_forbidden":
        first, *inner = fault["loc"]
        return no_such("key", inner[-1] if inner else first, _keys(kind, inner))
    return f"{_EXPECTED.get(fault['type']) or fault['msg'].removeprefix('Value error, ')}."


def _keys(kind: type[StrictRecord], within_policy: list[Any]) -> Collection[str]:
    return keys_beside(within_policy) if within_policy else kind.model_fields
