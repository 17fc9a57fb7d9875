"""config.json and credentials.json: read as editors save them, changed whole or not at all."""

import fcntl
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, ValidationError

from holon import setting_keys
from holon.records import HolonError, Record
from holon.setting_keys import Document
from holon.settings import Settings
from holon_bus.home import Home, decode, trim_secret, write_private

CONFIG = "config.json"
CREDENTIALS = "credentials.json"


class Profile(Record):
    kind: str = "api_key"
    material: str = Field(repr=False)


class _Credentials(Record):
    profiles: dict[str, Profile]


_SHAPES = {CONFIG: Settings, CREDENTIALS: _Credentials}


def load_settings(home: Home) -> Settings:
    """The settings in the file, or the defaults without one. HOLON_MODEL plays no part."""
    document = _read(home, CONFIG)
    if faults := setting_keys.faults(document):
        raise HolonError(
            "invalid",
            f"{home.path / CONFIG}: {'; '.join(faults)}.",
            "Mend it with `holon config set` or `holon config unset`, or edit the file.",
        )
    return Settings.model_validate(document)


def unknown_keys(home: Home) -> list[str]:
    return setting_keys.unknown_in(_read(home, CONFIG))


def set_setting(home: Home, key: str, value: Any) -> None:
    edit_config(home, lambda document: setting_keys.with_value(document, key, value))


def unset_setting(home: Home, key: str) -> None:
    edit_config(home, lambda document: setting_keys.without_value(document, key))


def edit_config(home: Home, change: Callable[[Document], Document]) -> None:
    """Make several changes as one."""
    _edit(home, CONFIG, change)


def load_profiles(home: Home) -> dict[str, Profile]:
    path = home.path / CREDENTIALS
    profiles = {}
    for name, entry in _entries(path, _read(home, CREDENTIALS)).items():
        try:
            profile = Profile.model_validate(entry)
        except ValidationError:
            raise HolonError(
                "invalid",
                f'{path}: profiles.{name}: expected {{"kind": "api_key", "material": "..."}}.',
                f"Run `holon config credentials set {name} --stdin`.",
            ) from None
        profiles[name] = Profile(
            kind=profile.kind.strip().lower(), material=trim_secret(profile.material)
        )
    return profiles


def set_profile(
    home: Home, name: str, material: str, kind: Literal["api_key", "bearer_token"] = "api_key"
) -> None:
    def change(document: Document) -> Document:
        entries = _entries(home.path / CREDENTIALS, document)
        old = entries[name] if isinstance(entries.get(name), dict) else {}
        entry = {**old, "kind": kind, "material": material}
        return {**document, "profiles": {**entries, name: entry}}

    if not re.fullmatch(r"\w[\w.@:/-]*", name):
        raise HolonError("invalid", "A profile's name is made of letters, digits and . _ - @ : /")
    _edit(home, CREDENTIALS, change)


def remove_profile(home: Home, name: str) -> None:
    def change(document: Document) -> Document:
        entries = _entries(home.path / CREDENTIALS, document)
        if name not in entries:
            raise HolonError(
                "not_found", f"There is no profile {name}.", "See `holon config credentials list`."
            )
        return {**document, "profiles": {key: entries[key] for key in entries if key != name}}

    _edit(home, CREDENTIALS, change)


def read_key(data: bytes) -> str:
    """The key in what was piped in. No error quotes it."""
    try:
        key = trim_secret(decode(data))
    except UnicodeDecodeError:
        raise HolonError("invalid", "The key is not UTF-8 or UTF-16 text.") from None
    if not key:
        raise HolonError("invalid", "The key is empty.", "Is the variable that holds it set?")
    if not (key.isascii() and key.isprintable()) or key[0] in "\"'":
        raise HolonError(
            "invalid", "A key is one line of ASCII, without quotes.", "Pipe in the key alone."
        )
    return key


def read_document(path: Path) -> Document:
    """The JSON object in a file. A missing or blank file is an empty one."""
    try:
        text = re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
        document = json.loads(text, object_pairs_hook=_no_repeats) if text.strip() else {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line}: not UTF-8 or UTF-16 text"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}"
        if error.msg.startswith("Expecting"):
            cause += " (plain JSON has no comments and no comma before a closing bracket)"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    else:
        if isinstance(document, dict):
            return document
        cause = "line 1: expected a JSON object"
    raise HolonError("invalid", f"{path}: {cause}.", "Mend the file, or move it away.")


def _read(home: Home, name: str) -> Document:
    document: Document = _spelt(read_document(home.path / name), _SHAPES[name])
    return document


def _spelt(value: Any, kind: Any) -> Any:
    """With keys such as "Model " spelt as the fields that they mean. Entries keep their names."""
    if not isinstance(value, dict):
        return value
    if get_origin(kind) is dict:
        return {name: _spelt(entry, get_args(kind)[1]) for name, entry in value.items()}
    # Logs and output are masked by a pattern that knows only the one spelling of `material`.
    fields = {k: f for k, f in getattr(kind, "model_fields", {}).items() if k != "material"}
    spelt = {}
    for name, inner in value.items():
        plain = name.strip().lower()
        key = plain if plain in fields and plain not in value and plain not in spelt else name
        spelt[key] = _spelt(inner, fields[key].annotation) if key in fields else inner
    return spelt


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
        raise HolonError("invalid", f"{path}: profiles: expected a JSON object.", "Mend the file.")
    return entries


def _edit(home: Home, name: str, change: Callable[[Document], Document]) -> None:
    path = home.path / name
    try:
        # The lock is a file of its own, since each write replaces the one that it guards.
        with (home.folder() / ".config.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            text = json.dumps(change(_read(home, name)), indent=2, ensure_ascii=False)
            write_private(path, f"{text}\n".encode(errors="backslashreplace"))
    except OSError as error:
        raise HolonError("unavailable", f"Cannot write {path}: {error.strerror}.") from None
