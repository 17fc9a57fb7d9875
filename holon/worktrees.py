"""Git worktrees that Holon manages, as they are asked of a host."""

from typing import Literal

from holon.records import Record


class Managed(Record):
    """What an agent's record keeps of a workspace that is such a worktree."""

    repository: str
    branch: str


class AddWorktree(Record):
    """Of the repository at the job's root. Its path is the outcome's `directory`."""

    op: Literal["add_worktree"] = "add_worktree"
    branch: str
    base_ref: str | None = None


class DropWorktree(Record):
    op: Literal["drop_worktree"] = "drop_worktree"
    path: str


Actions = AddWorktree | DropWorktree
