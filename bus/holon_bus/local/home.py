"""The HOLON_HOME directory: its folders and secrets, and how text files are decoded."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from holon_bus.local.atomic_writes_and_locks import make_folder, replacing


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_env(cls) -> "Home":
        # A line of an environment file that was saved with CRLF ends in a carriage return.
        named = os.environ.get("HOLON_HOME", "").strip()
        return cls(Path(named or "~/.holon").expanduser().absolute())

    def folder(self, *parts: str) -> Path:
        """Return a private folder in the home, creating it if necessary."""
        make_folder(self.path, 0o700)
        # Only an empty home is made private: a used one may be shared on purpose, or not ours.
        with contextlib.suppress(PermissionError):
            if self.path.stat().st_mode & 0o077 and not any(self.path.iterdir()):
                self.path.chmod(0o700)
        folder = self.path.joinpath(*parts)
        make_folder(folder, 0o700)
        return folder

    def id(self) -> str:
        """Return the name that tells this home from others on the same bus."""
        return self.secret("id", lambda: secrets.token_hex(16))

    def agent_home(self, agent_id: str) -> Path:
        return self.folder("agents", agent_id)

    def trash_path(self, name: str) -> Path:
        """Return a free path in the trash. Retention reads the entry's age from its name."""
        stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(2)}"
        return self.folder("trash").resolve() / f"{name}-{stamp}"

    def secret(self, name: str, make: Callable[[], str] = lambda: secrets.token_hex(24)) -> str:
        """Return the secret in the file `name`, which is created once even if processes race."""
        path = self.folder() / name
        if not path.exists():
            with contextlib.suppress(FileExistsError), replacing(path, overwrite=False) as file:
                file.write(f"{make()}\n".encode())
        return read_secret(path)


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, -16 or -32, with or without a BOM, as the json module would."""
    return data.decode(json.detect_encoding(data), errors)


def trim_secret(text: str) -> str:
    """Strip the invisible characters that copying and piping put around a secret."""
    return re.sub(r"\A[\s\ufeff\u200b\x1a]+|[\s\ufeff\u200b\x1a]+\Z", "", text)


def read_secret(path: Path) -> str:
    return trim_secret(decode(path.read_bytes(), "replace"))


def file_version(path: Path | str | int) -> tuple[int, ...]:
    """Return a value that changes with the file and ends with its ctime, or () if it is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
