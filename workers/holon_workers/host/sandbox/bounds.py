"""What an agent may do at each path, and where a path leads as its commands see the disk."""

import os
import stat
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from holon.records import HolonError

Access = Literal["write", "read", "temp", "apart", "hidden"]
"""`temp` stands for the agent's own temporary folder. What is `apart` is out of sight like what is
`hidden`, but is no secret, and may be attached."""

ROOT, TMP = Path("/"), Path("/tmp")
MAX_LINKS = 40
# The host worker would see its own processes there, and on macOS every file under a second name.
_FOR_COMMANDS = ("/proc/", "/dev/shm/", "/.vol/", "/.nofollow/", "/.resolve/", "/system/volumes/")
_HINT = "The operator can change that with `holon agent policy set`."


@dataclass(frozen=True)
class Bounds:
    rules: dict[Path, Access] = field(default_factory=lambda: {ROOT: "write"})
    """By real path. The nearest above a path decides for it."""
    strict: bool = False
    """Whether it must hold against a command that tries to get out."""
    network: bool = True
    own: tuple[Path, ...] = ()
    """Folders that nobody else uses, so that a socket in one is the agent's."""
    temp: Path | None = None
    blanks: dict[Path, bytes] = field(default_factory=dict)
    """Read-only files that may be missing, each with a content that changes nothing."""
    stubs: tuple[Path, ...] = ()
    """Hidden paths that must seem to exist."""

    def access(self, path: Path) -> Access:
        while (access := self.rules.get(path)) is None:
            path = path.parent if path.is_absolute() else ROOT
        return access

    def opened(self, folders: tuple[Path, ...]) -> "Bounds":
        """With all that is in these folders writable."""
        if len(self.rules) == 1:
            return self
        rules = {p: a for p, a in self.rules.items() if not any(map(p.is_relative_to, folders))}
        for folder in folders:
            if replace(self, rules=rules).access(folder) != "write":
                rules[folder] = "write"
        return replace(self, rules=rules)

    def on_disk(self, path: Path) -> Path:
        if self.temp and self.access(path) == "temp":
            return self.temp / path.relative_to(TMP)
        return path

    def follow(self, path: Path) -> Path:
        """As `realpath` would answer inside the sandbox."""
        if self.temp is None:
            return Path(os.path.realpath(path))
        done, left, links = ROOT, list(reversed(path.parts[1:])), 0
        while left:
            done = done.parent if (name := left.pop()) == ".." else done / name
            if links < MAX_LINKS and os.path.islink(real := self.on_disk(done)):
                target, links = Path(os.readlink(real)), links + 1
                done = ROOT if target.is_absolute() else done.parent
                left += reversed(target.parts[target.is_absolute() :])
        return done

    def require(self, path: Path, write: bool = False) -> None:
        """For a real path on the disk, which the host worker is about to use for the agent."""
        if len(self.rules) == 1:
            return
        folded = _fold(path)
        # On some disks, another spelling is the same file.
        loosely = next(access for top, access in self._folded if folded.startswith(top))
        found = {self.access(path), loosely}
        if folded.startswith(_FOR_COMMANDS):
            raise HolonError("forbidden", f"The sandbox lets only commands use {path}.")
        if "hidden" in found or (self.strict and os.geteuid() == 0 and _is_private(path)):
            raise HolonError("forbidden", f"The sandbox hides {path}.", _HINT)
        if found & {"apart", "temp"}:
            hint = "Attach its folder with AttachWorkspace."
            raise HolonError("forbidden", f"{path} is outside the sandbox.", hint)
        if write and (found != {"write"} or any(folded == top for top, _ in self._folded)):
            raise HolonError("forbidden", f"The sandbox keeps {path} read-only.", _HINT)

    @cached_property
    def _folded(self) -> list[tuple[str, Access]]:
        return sorted(((_fold(path), access) for path, access in self.rules.items()), reverse=True)


def _fold(path: Path) -> str:
    return unicodedata.normalize("NFD", str(path)).casefold().rstrip("/") + "/"


def _is_private(path: Path) -> bool:
    """Root's sandboxed commands cannot read what other users keep to themselves."""
    for part, needed in [(path, stat.S_IROTH), *((above, stat.S_IXOTH) for above in path.parents)]:
        try:
            status = part.lstat()
        except OSError:
            continue
        if status.st_uid and not status.st_mode & needed:
            return True
    return False
