"""A host's library of templates and skills, and what operators ask of it."""

from typing import Annotated, Literal

from pydantic import Field

from holon.guidance import PrepareHome
from holon.records import Code, Record

FETCH_SECONDS = 45
"""For all the fetching of one request, so that its answer comes before a client gives up."""


class Source(Record):
    """Where templates or skills come from."""

    location: str
    """A folder on the host, or a git URL."""
    ref: str | None = None
    path: str | None = None
    """A folder inside it."""


class Template(Record):
    id: str
    name: str
    summary: str
    builtin: bool
    path: str


class TemplateInfo(Template):
    role: str
    """Its AGENTS.md."""
    skills: tuple[str, ...] = ()
    policy: str | None = None
    """Its policy.toml."""


Scope = Literal["workspace", "agent", "user"]


class Skill(Record):
    name: str
    description: str
    path: str
    """Of its SKILL.md."""
    scope: Scope
    status: Literal["enabled", "disabled", "shadowed"] = "enabled"
    source: Source | None = None


class Change(Record):
    """What became of one template or skill."""

    name: str
    result: Literal["added", "updated", "unchanged", "removed", "failed"]
    path: str
    detail: str = ""


class Changes(Record):
    changes: tuple[Change, ...] = ()
    problems: tuple[str, ...] = ()
    """Each file that was skipped, with the cause."""


class Problem(Record):
    host: str
    text: str
    """Names the file and the cause."""


class ListTemplates(Record):
    op: Literal["list_templates"] = "list_templates"
    id: str | None = None


class ListSkills(Record):
    op: Literal["list_skills"] = "list_skills"


class Install(Record):
    op: Literal["install"] = "install"
    kind: Literal["template", "skill"]
    source: Source
    names: tuple[str, ...] = ()
    """Which of those that the source holds. None means all."""
    force: bool = False


class Remove(Record):
    op: Literal["remove"] = "remove"
    kind: Literal["template", "skill"]
    name: str


class UpdateSkills(Record):
    op: Literal["update_skills"] = "update_skills"
    name: str | None = None
    force: bool = False


class EnableSkill(Record):
    op: Literal["enable_skill"] = "enable_skill"
    name: str
    enabled: bool


Wish = ListTemplates | ListSkills | Install | Remove | UpdateSkills | EnableSkill


class Holder(Record):
    """The agent whose skills are meant."""

    agent_id: str
    home: PrepareHome
    root: str | None = None


class Request(Record):
    wish: Annotated[Wish, Field(discriminator="op")]
    holder: Holder | None = None
    """None means the skills that all agents of the host share."""


class Answer(Changes):
    templates: tuple[TemplateInfo, ...] = ()
    skills: tuple[Skill, ...] = ()
    refusal: tuple[Code, str, str] | None = None
    """The arguments of a HolonError."""
