"""An agent's identity and settings."""

import re
from datetime import datetime
from typing import Literal

from holon.records import HolonError, Record

MAIN = "main"
DEFAULT_HOST = "local"


def valid_name(name: str, what: str = "agent id") -> str:
    """The name in lower case. Names become subjects and folders, so little is allowed."""
    if not (name.isascii() and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name.lower())):
        raise HolonError(
            "invalid",
            f"{name[:80]!r} is not a valid {what}.",
            "Use up to 64 letters, digits, '-' and '_', starting with a letter or digit.",
        )
    return name.lower()


class Workspace(Record):
    id: str
    path: str


class Agent(Record):
    id: str
    status: Literal["active", "stopped", "deleted"] = "active"
    host: str = DEFAULT_HOST
    model: str | None = None
    temporary: bool = False
    """It goes away once its work is done, leaving its records."""
    workspaces: tuple[Workspace, ...] = ()
    active_workspace: str | None = None
    created_at: datetime
