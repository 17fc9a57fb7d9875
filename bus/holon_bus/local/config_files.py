"""Reads and atomically edits a home's config.json and credentials.json."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, ValidationError

from holon.config import dotted_keys
from holon.config.dotted_keys import Document
from holon.config.settings import Settings
from holon.domain.records import HolonError, Record, require_revision, revision_of
from holon_bus.local.atomic_writes_and_locks import locked, write_private
from holon_bus.local.home import Home, decode, trim_secret

CONFIG = "config.json"
CREDENTIALS = "credentials.json"
LAST_GOOD_CONFIG = "config.json.last-good"
"""A copy of the last config.json that was in force, for repairing a lost or damaged one."""
Change = Callable[[Document], Document]
KeyKind = Literal["api_key", "bearer_token"]


class Profile(Record):
    kind: str = "api_key"
    material: str = Field(repr=False)


class _Credentials(Record):
    profiles: dict[str, Profile]


_SHAPES = {CONFIG: Settings, CREDENTIALS: _Credentials}


def load_settings(home: Home) -> Settings:
    """Return the settings in config.json, or the defaults. HOLON_MODEL is ignored."""
    return _settings(home, _read(home, CONFIG))


def load_valid_settings(home: Home) -> tuple[Settings, dict[str, str]]:
    """Return the settings with a default for each bad value, and the faults by their keys.

    This is for showing and mending them. Nothing may run on such settings.
    """
    return _valid_settings(_read(home, CONFIG))


def _valid_settings(document: Document) -> tuple[Settings, dict[str, str]]:
    document, faults = dotted_keys.without_faults(document)
    try:
        _check_families(document, "")
    except HolonError as error:
        faults["tools.families"] = str(error).rstrip(".")
        document = dotted_keys.without_value(document, "tools.families")
    return Settings.model_validate(document), faults


def _settings(home: Home, document: Document) -> Settings:
    if faults := dotted_keys.faults(document):
        hint = "Fix it with `holon config set` or `holon config unset`, or edit the file."
        raise HolonError("invalid", f"{home.path / CONFIG}: {'; '.join(faults)}.", hint)
    _check_families(document, f"{home.path / CONFIG}: ")
    return Settings.model_validate(document)


def _check_families(document: Document, prefix: str) -> None:
    """Raise if `tools.families` names a family of tools that is not installed."""
    if families := _families(document):
        from holon_bus.local.plugins import installed_tools  # Slow, and seldom needed.

        installed_tools().check_families(f"{prefix}tools.families", families)


def _families(document: Document) -> list[str]:
    section = document.get("tools")
    families = section.get("families") if isinstance(section, dict) else None
    return list(map(str, families)) if isinstance(families, list | tuple) else []


def unknown_keys(home: Home) -> list[str]:
    return dotted_keys.unknown_in(_read(home, CONFIG))


def settings_revision(settings: Settings) -> str:
    values = settings.model_dump(mode="json", exclude_defaults=True)
    return revision_of(json.dumps(values, sort_keys=True))


def set_setting(home: Home, key: str, value: Any, revision: str | None = None) -> None:
    edit_config(home, lambda document: dotted_keys.with_value(document, key, value), revision)


def unset_setting(home: Home, key: str, revision: str | None = None) -> None:
    edit_config(home, lambda document: dotted_keys.without_value(document, key), revision)


def edit_config(home: Home, change: Change, revision: str | None = None) -> None:
    """Apply a change to config.json. With `revision`, fail if the settings have changed since."""

    def checked(document: Document) -> Document:
        if revision is not None:
            require_revision("A setting", revision, settings_revision(_valid_settings(document)[0]))
        before, families = _addresses(document), _families(document)
        if _families(changed := change(document)) != families:
            _check_families(changed, "Cannot set ")
        if before.items() - _addresses(changed).items():
            _write(home.trash_path(CONFIG), _read(home, CONFIG))
        return changed

    _edit(home, CONFIG, checked)


def _addresses(document: Document) -> dict[str, str]:
    entries = document.get("providers")
    return {
        name: str(entry["base_url"])
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and entry.get("base_url")
    }


def preview_config(home: Home, change: Change) -> Settings:
    """Return the settings as `edit_config` would leave them, without writing."""
    return _settings(home, change(_read(home, CONFIG)))


def save_last_good(home: Home) -> None:
    """Copy config.json aside, unless it is missing or damaged or the home is read-only."""
    with contextlib.suppress(OSError, HolonError):
        document = _read(home, CONFIG)
        if (home.path / CONFIG).exists():
            _settings(home, document)
            _write(home.path / LAST_GOOD_CONFIG, document)


def load_profiles(home: Home) -> dict[str, Profile]:
    path = home.path / CREDENTIALS
    profiles = {}
    for name, entry in _entries(path, _read(home, CREDENTIALS)).items():
        try:
            profile = Profile.model_validate(entry)
        except ValidationError:
            text = f'{path}: profiles.{name}: expected {{"kind": "api_key", "material": "..."}}.'
            hint = f"Run `holon config credentials set {name} --stdin`."
            raise HolonError("invalid", text, hint) from None
        kind = profile.kind.strip().lower()
        profiles[name] = Profile(kind=kind, material=trim_secret(profile.material))
    return profiles


def set_profile(
    home: Home, name: str, material: str, kind: KeyKind = "api_key", *, replace: bool = True
) -> None:
    def change(document: Document) -> Document:
        entries = _entries(home.path / CREDENTIALS, document)
        if not replace and has_name(name, entries):
            raise name_taken(f"a key named {name}")
        old = entries[name] if isinstance(entries.get(name), dict) else {}
        if old.get("material") not in (None, material):  # A provider never shows a key again.
            _write(home.trash_path(CREDENTIALS), {"profiles": {name: old}})
        entry = {**old, "kind": kind, "material": material}
        return {**document, "profiles": {**entries, name: entry}}

    if not re.fullmatch(r"\w[\w.@:/-]*", name):
        raise HolonError("invalid", "A profile's name is made of letters, digits and . _ - @ : /")
    _edit(home, CREDENTIALS, change)


def has_name(name: str, names: Iterable[str]) -> bool:
    """Return whether the name is among these, ignoring letter case."""
    return name.lower() in (one.strip().lower() for one in names)


def name_taken(what: str) -> HolonError:
    hint = "Choose another name, or say to replace it."
    return HolonError("conflict", f"There is {what} already.", hint)


def remove_profile(home: Home, name: str) -> None:
    def change(document: Document) -> Document:
        entries = _entries(home.path / CREDENTIALS, document)
        if name not in entries:
            hint = "See `holon config credentials list`."
            raise HolonError("not_found", f"There is no profile {name}.", hint)
        return {**document, "profiles": {key: entries[key] for key in entries if key != name}}

    _edit(home, CREDENTIALS, change)


def read_key(data: bytes) -> str:
    """Return the API key in piped input. No error message quotes it."""
    try:
        key = trim_secret(decode(data))
    except UnicodeDecodeError:
        raise HolonError("invalid", "The key is not UTF-8 or UTF-16 text.") from None
    if not key:
        raise HolonError("invalid", "The key is empty.", "Is the variable that holds it set?")
    if not (key.isascii() and key.isprintable()) or key[0] in "\"'":
        hint = "Pipe in the key alone."
        raise HolonError("invalid", "A key is one line of ASCII, without quotes.", hint)
    return key


def read_document(path: Path, hint: str = "Fix the file.") -> Document:
    """Return the JSON object in a file, or an empty one if there is no file.

    A blank file is an error: it is what a failed save leaves, and would reset every setting.
    """
    try:
        # Given bytes, json reads UTF-8, -16 and -32, with or without a BOM.
        document = json.loads(path.read_bytes(), object_pairs_hook=_no_repeats)
    except FileNotFoundError:
        return {}
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line}: not UTF-8 or UTF-16 text"
    except json.JSONDecodeError as error:
        cause = _explain_syntax(error) if error.doc.strip() else "the file is empty"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    else:
        if isinstance(document, dict):
            return document
        cause = "line 1: expected a JSON object"
    raise HolonError("invalid", f"{path}: {cause}.", hint)


def _explain_syntax(error: json.JSONDecodeError) -> str:
    lines = re.split(r"\r\n?|\n", error.doc[: error.pos])  # json counts only LF as a line end.
    cause = f"line {len(lines)}, column {len(lines[-1]) + 1}: {error.msg.removesuffix(' at')}"
    if error.msg.startswith("Expecting"):
        cause += " (plain JSON has no comments and no comma before a closing bracket)"
    return cause


def _read(home: Home, name: str) -> Document:
    path, copy = home.path / name, home.path / LAST_GOOD_CONFIG
    hint = "Fix the file. To start afresh, write {} into it."
    if name == CONFIG and copy.exists():
        hint = f"The last good settings are in {copy}. To start afresh, write {{}} into {CONFIG}."
        if not path.exists():
            raise HolonError("invalid", f"{path}: the file is gone.", hint)
    document: Document = _normalise_keys(read_document(path, hint), _SHAPES[name])
    return document


def _normalise_keys(value: Any, kind: Any) -> Any:
    """Normalise keys such as "Model " to their field names, leaving user-chosen names alone."""
    if not isinstance(value, dict):
        return value
    if get_origin(kind) is dict:
        return {name: _normalise_keys(entry, get_args(kind)[1]) for name, entry in value.items()}
    # Logs and output are masked by a pattern that knows only the one spelling of `material`.
    fields = {k: f for k, f in getattr(kind, "model_fields", {}).items() if k != "material"}
    normalised = {}
    for name, inner in value.items():
        plain = name.strip().lower()
        key = plain if plain in fields and plain not in value and plain not in normalised else name
        normalised[key] = _normalise_keys(inner, fields[key].annotation) if key in fields else inner
    return normalised


def _no_repeats(pairs: list[tuple[str, Any]]) -> Document:
    # json would keep the last of two, and the next edit would then erase the first.
    document: Document = {}
    for name, value in pairs:
        if name in document:
            raise ValueError(f'"{name}" appears twice in one object')
        document[name] = value
    return document


def _entries(path: Path, document: Document) -> Document:
    entries = document.get("profiles", {})
    if not isinstance(entries, dict):
        raise HolonError("invalid", f"{path}: profiles: expected a JSON object.", "Fix the file.")
    return entries


def _write(path: Path, document: Document) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False)
    write_private(path, f"{text}\n".encode(errors="backslashreplace"))


def _edit(home: Home, name: str, change: Change) -> None:
    path = home.path / name
    try:
        # The lock is a file of its own, since each write replaces the one that it guards.
        with locked(home.folder() / ".config.lock"):
            _write(path, change(_read(home, name)))
    except OSError as error:
        raise HolonError("unavailable", f"Cannot write {path}: {error.strerror}.") from None
