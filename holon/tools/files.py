"""Tools that read and change files on the agent's host."""

import re

from pydantic import Field

from holon import jobs
from holon.step import Step
from holon.tools.tool import Answer, Sent, Tool, ask_host, path_spellings, turn_root

_PATCHED = re.compile(
    r"^[ \t]*(?:---|\+\+\+|\*\*\* (?:\w+ File|Move to):|(?:rename|copy) (?:from|to)"
    r"|diff --git .* (?=\"?b/))[ \t]*([^\t\r\n]+)",
    re.MULTILINE,
)


class FileTool(Tool):
    family = "files"


class ReadFile(FileTool):
    """Read a text file with line numbers, or list a directory."""

    only_reads = True
    path: str
    offset: int = Field(1, ge=0, lt=2**62, description="The first line, counted from 1.")
    limit: int | None = Field(None, ge=1, lt=2**62, description="How many lines.")

    def run(self, step: Step) -> Answer:
        return ask_host(step, jobs.ReadFile(**dict(self)).but(offset=max(self.offset, 1)))


class WriteFile(FileTool):
    """Create or replace a file, with any folders that it needs."""

    path: str
    content: str

    def run(self, step: Step) -> Answer:
        return Sent(step.send_job(jobs.WriteFile(**dict(self)), turn_root(step)))


class EditFile(FileTool):
    """Replace exact text in a file. `old` must occur once, unless `all` is set."""

    path: str
    old: str
    new: str
    all: bool = False

    def run(self, step: Step) -> Answer:
        return Sent(step.send_job(jobs.EditFile(**dict(self)), turn_root(step)))


class ApplyPatch(FileTool):
    """Change several files at once, all or nothing, by a unified diff or a `*** Begin Patch`."""

    patch: str

    def subjects(self, step: Step) -> list[tuple[str, ...]]:
        named = (name.strip().strip('"') for name in _PATCHED.findall(self.patch))
        paths = dict.fromkeys(re.sub("^[ab]/", "", name) for name in named)
        return [path_spellings(step, path) for path in paths if path != "/dev/null"] or [("",)]

    def run(self, step: Step) -> Answer:
        return Sent(step.send_job(jobs.ApplyPatch(patch=self.patch), turn_root(step)))


TOOLS: tuple[type[Tool], ...] = (ReadFile, WriteFile, EditFile, ApplyPatch)
