"""HOLON_HOME: where its files are, and how they are written."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_env(cls) -> "Home":
        return cls(Path(os.environ.get("HOLON_HOME") or "~/.holon").expanduser().absolute())

    def folder(self, *parts: str) -> Path:
        """A folder in the home, made on first use."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.path.joinpath(*parts)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def agent_home(self, agent_id: str) -> Path:
        return self.folder("agents", agent_id)

    def secret(self, name: str, make: Callable[[], str] = lambda: secrets.token_urlsafe(32)) -> str:
        """The secret in the file `name`, made once even when several processes ask together."""
        path = self.folder() / name
        if not path.exists():
            draft = _draft(path, f"{make()}\n".encode())
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        return path.read_text(encoding="utf-8-sig").strip()


def write_private(path: Path, data: bytes) -> None:
    """Replace a file, mode 0600, so that a crash leaves either the old content or the new."""
    target = path.resolve()
    _draft(target, data).replace(target)


def _draft(beside: Path, data: bytes) -> Path:
    descriptor, name = tempfile.mkstemp(dir=beside.parent, prefix=f".{beside.name}.")
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(descriptor)
    return Path(name)


def stamp(path: Path | str) -> tuple[int, ...]:
    """It changes when the file does, and ends with the time of that. A missing file has none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
