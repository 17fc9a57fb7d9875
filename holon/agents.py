"""An agent's identity and settings."""

import re
from datetime import datetime
from typing import Literal

from holon.mcp import McpServer
from holon.records import HolonError, Record
from holon.settings import Effort
from holon.worktrees import Managed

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
    worktree: Managed | None = None


class Parent(Record):
    """A private child is one of its parent's tasks."""

    agent_id: str
    task_id: str
    work_item_id: str
    """The child's own item, whose report is that task's result."""


class Agent(Record):
    id: str
    status: Literal["active", "stopped", "deleted"] = "active"
    host: str = DEFAULT_HOST
    model: str | None = None
    effort: Effort | None = None
    template: str | None = None
    mcp: tuple[McpServer, ...] = ()
    makers: tuple[str, ...] = ()
    """The agents that it descends from, the first of which an operator made."""
    parent: Parent | None = None
    temporary: bool = False
    """It goes away once its work is done, leaving its records."""
    workspaces: tuple[Workspace, ...] = ()
    active_workspace: str | None = None
    created_at: datetime
