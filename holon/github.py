"""GitHub, as it is asked of a host, which holds the token."""

from typing import Literal

from holon.records import Record


class CloneRepository(Record):
    """Clone `owner/name`, or bring Holon's clone up to date. The outcome's `directory` is it."""

    op: Literal["clone_repository"] = "clone_repository"
    repository: str


class CallGitHub(Record):
    op: Literal["call_github"] = "call_github"


class ReadGitHub(Record):
    op: Literal["read_github"] = "read_github"


Actions = CloneRepository | CallGitHub
Queries = ReadGitHub
