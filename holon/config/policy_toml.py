"""Parses a policy from TOML, and writes it back with the operator's comments kept."""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from pydantic import ValidationError

from holon.config.toml_syntax import syntax_problem
from holon.domain.agents import Agent
from holon.domain.policy import Budget, Limits, Policy, Rule
from holon.domain.records import HolonError, Record

_ALWAYS_SHOWN = ("sandbox", "network", "budget")
"""The keys that are written even when they have their default values."""
_STAMP = r"# Revision (\w+) of the policy of (.+?)\. Keep this line\."
_ANCESTORS = r"# The policies of .+ bind it too\."
HEADER = re.compile(rf"(?m)^[ \t\ufeff]*(?:{_STAMP}|{_ANCESTORS})[ \t\r]*(?:\n|\Z)")
"""Matches the lines that `holon agent policy get` adds, which are not the operator's comments."""
_TABLE_HEADER = r"[ \t]*\[\[?[\w .\"'-]+\]\]?[ \t]*(?:#.*)?\n"
_MOVED = "#<above>"


def parse(given: str | dict[str, Any]) -> Policy:
    """Return the policy for a TOML text or its parsed data, or raise naming what is wrong."""
    try:
        return Policy.model_validate(_load(given) if isinstance(given, str) else given)
    except RecursionError:
        raise HolonError("invalid", "The policy is nested too deeply.") from None
    except ValidationError as error:
        faults = "; ".join(map(_fault, error.errors()[:5]))
        raise HolonError("invalid", f"The policy is refused. {faults}.") from None


def _load(text: str) -> dict[str, Any]:
    text = text.lstrip("\ufeff")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause = syntax_problem(text, error).cause
        raise HolonError("invalid", f"The policy is not TOML: {cause}") from None


def as_toml(policy: Policy, *, brief: bool = False) -> str:
    """Return the policy as TOML without comments. `brief` leaves out the budget."""
    values = _values(policy)
    budget = values.pop("budget")
    return _dumps(values if brief else values | {"budget": budget})


def with_comments(policy: Policy, source: str) -> str:
    """Return the policy as TOML, with the comments and layout of the operator's `source`."""
    if "#" not in (source := without_header(source)):
        return as_toml(policy)
    source = source.lstrip("\ufeff").replace("\r\n", "\n").rstrip() + "\n"
    # tomlkit cannot edit every layout, so its result counts only if it reads back right.
    with contextlib.suppress(Exception):
        earlier, written = parse(source), tomllib.loads(source)
        values = _values(policy, also=written)
        if earlier == policy and _has_keys(written, values):
            return source
        text = _edit_text(source, _values(earlier, also=written), values)
        if parse(text) == policy:
            return text
    comments = re.findall(r"""(?m)^(?:[^#"'\n]|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')*(#.*\n)""", source)
    return f"{''.join(comments)}\n{as_toml(policy)}".lstrip("\n")


def editable_toml(agent: Agent) -> str:
    """Return the policy that an operator edits, with the comments that they last wrote."""
    return with_comments(agent.editable_policy, agent.policy_source)


def without_header(text: str) -> str:
    return HEADER.sub("", text)


def _values(policy: Policy, also: Collection[str] = ()) -> dict[str, Any]:
    fields = set(Policy.model_fields)
    full = policy.model_dump(mode="json", include=fields, exclude_none=True)
    changed = policy.model_dump(mode="json", include=fields, exclude_defaults=True)
    shown = {k: v for k, v in full.items() if k in (*_ALWAYS_SHOWN, *changed, *also)}
    return shown | ({"rules": changed["rules"]} if policy.rules else {})


def _has_keys(written: dict[str, Any], values: dict[str, Any]) -> bool:
    return all(
        name in written and (not isinstance(value, dict) or _has_keys(written[name], value))
        for name, value in values.items()
    )


def keys_beside(place: Sequence[str | int]) -> Collection[str]:
    """Return the keys of the policy's table that holds this place."""
    tables: dict[object, type[Record]] = {"rules": Rule, "budget": Budget, "limits": Limits}
    return tables.get(place[0], Policy).model_fields


def _fault(error: Any) -> str:
    steps = (f"[{step + 1}]" if isinstance(step, int) else f".{step[:60]}" for step in error["loc"])
    place = re.sub(r"^\.|\.\[key\]", "", "".join(steps))
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg'].removeprefix('Value error, ')}"
    keys = keys_beside(error["loc"])
    if near := difflib.get_close_matches(error["loc"][-1].lower(), keys, n=1):
        return f"{place}: no such key (did you mean {near[0]})"
    return f"{place}: no such key (the keys here are {', '.join(keys)})"


Values = Mapping[str, Any]


def _dumps(values: Values) -> str:
    """Return the values as TOML, leaving out empty tables."""
    import tomlkit  # Every process imports this module, and few write TOML.

    return tomlkit.dumps({name: value for name, value in values.items() if value != {}})


def _edit_text(source: str, old: Values, new: Values) -> str:
    """Edit `source`, which parses to `old`, so that it parses to `new`. The rest is kept."""
    import tomlkit

    document = tomlkit.parse(_move_comments_below_headers(source))
    missing = {k: v for k, v in new.items() if k not in document and _has_header(v)}
    _update_table(document, old, {k: v for k, v in new.items() if k not in missing})
    text = _move_comments_above_headers(tomlkit.dumps(document))
    return f"{text.rstrip()}\n\n{_dumps(missing)}".strip("\n") + "\n"


def _update_table(table: MutableMapping[str, Any], old: Values, new: Values) -> None:
    for name in [name for name in table if name not in new]:
        del table[name]
    for name, value in new.items():
        present = table.get(name)
        if isinstance(value, dict) and isinstance(present, MutableMapping):
            _update_table(present, old.get(name, {}), value)
        elif isinstance(value, list) and isinstance(present, list):
            _update_list(present, old.get(name, []), value)
        elif present is None or old.get(name) != value:
            table[name] = value


def _update_list(entries: MutableSequence[Any], old: list[Any], new: list[Any]) -> None:
    matcher = difflib.SequenceMatcher(None, [*map(repr, old)], [*map(repr, new)], False)
    for change, start, end, new_start, new_end in reversed(matcher.get_opcodes()):
        if change == "equal":
            continue
        for index in reversed(range(start, end)):
            del entries[index]
        for entry in reversed(new[new_start:new_end]):
            entries.insert(start, entry)


def _move_comments_below_headers(source: str) -> str:
    """Move the comments above each table header to below it, and mark them.

    tomlkit takes such a comment as the end of the previous table, so an insertion would separate it
    from the table that it describes.
    """

    def swap(found: re.Match[str]) -> str:
        comments = (f"{_MOVED}{line}\n" for line in found[1].split("\n")[:-1])
        return found[2] + "".join(comments) if found[2] else found[0]

    return re.sub(rf"(?m)^((?:[ \t]*#.*\n)+)({_TABLE_HEADER})?", swap, source)


def _move_comments_above_headers(text: str) -> str:
    """Move the marked comments back, and put one blank line before each header's comments."""
    swapped = re.sub(rf"(?m)^\n*({_TABLE_HEADER})((?:{_MOVED}.*\n)*)", r"\n\2\1", text)
    return swapped.replace(_MOVED, "")


def _has_header(value: Any) -> bool:
    """Return whether the value is written as a `[table]` or as a list of `[[tables]]`."""
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)
