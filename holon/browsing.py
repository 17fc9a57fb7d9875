"""What an operator looks at on a host: a workspace's files, an item's changes, raw output."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from holon.policy import Confinement
from holon.records import Code, Record

PART = "browse"


class OpenPath(Record):
    op: Literal["open_path"] = "open_path"
    path: str
    """From the root, which it may not leave."""


class ShowChanges(Record):
    """All that differs in the root from how it was when an item began."""

    op: Literal["show_changes"] = "show_changes"
    since: datetime
    branch: str | None = None
    """The item's own, in which case the root is its worktree or, once that is gone, the clone."""
    written: tuple[str, ...] = ()
    """The files that the item's tools wrote, which stand in where git knows nothing."""


class ShowOutput(Record):
    op: Literal["show_output"] = "show_output"
    task_id: str
    before: int | None = None
    """A byte position. None is the end."""


class ShowHost(Record):
    op: Literal["show_host"] = "show_host"


Wish = OpenPath | ShowChanges | ShowOutput | ShowHost


class Request(Record):
    agent_id: str
    root: str | None = None
    confinement: Confinement | None = None
    wish: Annotated[Wish, Field(discriminator="op")]


class Entry(Record):
    name: str
    kind: Literal["folder", "file", "link", "other"]
    size: int
    changed_at: datetime


class Opened(Record):
    """A folder, which has `entries`, or a file."""

    root: str
    path: str
    entries: tuple[Entry, ...] | None = None
    data: bytes = b""
    size: int = 0
    """Entries or bytes in all, of which fewer may be here."""


class Changes(Record):
    patch: str = ""
    against: str = ""
    """What the changes are measured from, in words."""
    cut: bool = False


class RawOutput(Record):
    """A stretch of what a command wrote, with its escape sequences."""

    text: str
    start: int
    end: int
    total: int


class HostFacts(Record):
    machine: str
    free_bytes: int
    sandbox_problem: str | None = None


class Answer(Record):
    opened: Opened | None = None
    changes: Changes | None = None
    output: RawOutput | None = None
    host: HostFacts | None = None
    refusal: tuple[Code, str, str] | None = None
