"""Turns the names in a request into places on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from holon.policy import Confinement
from holon.records import HolonError
from holon_bus.home import Home


def folder_name(identifier: str) -> str:
    """The id itself, if it is safe as the name of a file."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}", identifier):
        raise HolonError("invalid", f"{identifier[:200]!r} is not a valid id.")
    return identifier


@dataclass(frozen=True)
class Place:
    """Where an agent works. Every path that it names goes through `resolve`."""

    home: Home
    agent_id: str
    root: str | None
    confinement: Confinement | None = None
    """None for an operator's own request."""
    job_id: str = ""

    def resolve(self, name: str, follow: bool = True) -> Path:
        """The real absolute path. Without `follow`, a final symlink stands for itself."""
        if not name or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
            raise HolonError("invalid", f"{name!r} is not a valid path.")
        path = Path(os.path.expanduser(name))
        # An absolute path needs no root, so an agent can leave a workspace that has vanished.
        if not path.is_absolute():
            path = self._base() / path
        if follow or path.name == "..":
            return Path(os.path.realpath(path))
        return Path(os.path.realpath(path.parent), path.name)

    def directory(self, name: str) -> Path:
        path = self.resolve(name)
        if not path.is_dir():
            problem = "is not a directory" if path.exists() else "does not exist"
            raise HolonError("not_found", f"{path} {problem}.", "Name an existing directory.")
        return path

    def _base(self) -> Path:
        if self.root is None:
            return self.home.agent_home(self.agent_id)
        base = Path(os.path.expanduser(self.root))
        if not base.is_absolute():
            raise HolonError("invalid", f"The workspace {self.root!r} is not an absolute path.")
        if not base.is_dir():
            hint = "Restore it, or switch to another workspace."
            raise HolonError("not_found", f"The workspace {base} no longer exists.", hint)
        return base
