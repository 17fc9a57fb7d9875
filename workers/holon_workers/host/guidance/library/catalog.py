"""Find and read the skills that are available to an agent, and the agent templates."""

import contextlib
import functools
import re
import tomllib
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from holon.config import policy_toml
from holon.config.toml_syntax import syntax_problem
from holon.display.policy_grants import beyond_default
from holon.domain.agents import valid_name
from holon.domain.records import HolonError
from holon.domain.text import headline
from holon.protocol.guidance import Scope, Skill, TemplateInfo
from holon_bus.local.home import Home
from holon_workers.host.guidance import text_files
from holon_workers.host.handler_api import JobContext
from holon_workers.host.safe_file_io import transaction
from holon_workers.host.safe_file_io.encoding import displayable

ROOTS = (".agents", ".claude", ".codex")
DISABLED = ".holon/disabled-skills"
FRONT_MATTER_BYTES = 8000
DESCRIPTION_CHARS = 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)

Choose = Callable[[Scope, Path], Path | None] | None
"""Given a skill's folder, returns the folder to load in its place, or None to leave it out."""

BUILTIN = Path(__file__).with_name("builtin")


def shared_skills() -> Path:
    """Return the folder where skills for all agents are installed."""
    return text_files.locate(Path.home() / ROOTS[0], "skills")


def discover_skills(
    context: JobContext | None, in_workspace: Sequence[Path], problems: list[str], choose: Choose
) -> list[Skill]:
    """Return the skills sorted by name. A skill shadows those of its name that are found later.

    `in_workspace` are the folders of the workspace and its repository that may hold a `skills/`.
    """
    parents: list[tuple[Scope, Path]] = []
    if Path.home() / ROOTS[0] not in in_workspace:
        parents += [("workspace", folder) for folder in in_workspace]
    off: set[str] = set()
    if context:
        parents.append(("agent", context.agent_home))
        with text_files.skip_errors(problems):
            off = disabled(context)
    parents += [("user", Path.home() / root) for root in ROOTS]
    skills: list[Skill] = []
    seen = set()
    for scope, parent in parents:
        for skill in skills_within(parent, scope, problems, context, choose):
            status = "disabled" if skill.name in off else "enabled"
            skills.append(skill.but(status="shadowed" if skill.name in seen else status))
            seen.add(skill.name)
    return sorted(skills, key=lambda skill: skill.name)


def skills_within(
    parent: Path, scope: Scope, problems: list[str], context: JobContext | None, choose: Choose
) -> list[Skill]:
    """Return the skills in the folder's `skills/` subfolder."""
    skills = []
    with text_files.skip_errors(problems):
        root = text_files.find(parent, "skills")
        for folder in text_files.visible(root, context) if root else []:
            # Skip plain files such as a README, but report a broken link.
            if not folder.is_file():
                with text_files.skip_errors(problems):
                    if chosen := choose(scope, folder) if choose else folder:
                        skills.append(load_skill(chosen, scope, context))
    return skills


def load_skill(folder: Path, scope: Scope, context: JobContext | None = None) -> Skill:
    if not (path := text_files.find(folder, "SKILL.md")):
        raise HolonError("invalid", f"{folder} has no SKILL.md.")
    if not (front := _FRONT_MATTER.match(text_files.read_start(path, FRONT_MATTER_BYTES, context))):
        problem = f"{path} does not begin with front matter between two lines of `---`."
        raise HolonError("invalid", problem)
    try:
        given, description = _field(front[1], "name"), _field(front[1], "description")
    except ValueError as error:
        raise HolonError("invalid", f"{path}: {error}.") from None
    name = skill_name(given.partition(" #")[0] or folder.name)
    if not re.fullmatch(r"\w[\w.:-]{0,63}", name):
        hint = "Use up to 64 letters, digits and '-'."
        raise HolonError("invalid", f"{path}: {name[:80]!r} is not a valid name.", hint)
    if not description:
        raise HolonError("invalid", f"{path} has no `description` in its front matter.")
    description = headline(description, DESCRIPTION_CHARS)
    return Skill(name=name, description=description, path=displayable(str(path)), scope=scope)


def skill_name(given: str) -> str:
    """Normalise a name's case, spaces and accents, which macOS may store decomposed."""
    return "-".join(unicodedata.normalize("NFC", given).lower().split())


def disabled(context: JobContext) -> set[str]:
    with contextlib.suppress(FileNotFoundError):
        return set(text_files.read_whole(context.agent_home / DISABLED, context).split())
    return set()


def set_enabled(context: JobContext, name: str, enabled: bool) -> None:
    off = disabled(context) - {name} if enabled else disabled(context) | {name}
    path = context.resolve(context.agent_home / DISABLED, follow=False, write=True)
    transaction.write(path, "\n".join(sorted(off)).encode())


@functools.lru_cache(maxsize=1024)
def _field(front_matter: str, key: str) -> str:
    """Return one field's text. Unquoted text is literal: YAML would trip on `: ` and ` #`."""
    indent = re.search(r"^([ \t]*)[^\s#]|\Z", front_matter, re.MULTILINE)
    margin = indent and (indent[1] or "")
    entry = rf"""^{margin}["']?{key}["']?[ \t]*[:\uff1a](.*(?:\n(?:{margin}[ \t].*|$))*)"""
    if not (found := re.search(entry, front_matter, re.MULTILINE | re.IGNORECASE)):
        return ""
    value = found[1].strip()
    if value.startswith(("'", '"', "|", ">", "[", "{")):
        import yaml  # Imported here, since most hosts never need it.

        # Invalid YAML, such as `"Ship it" means: release`, is taken as plain text. PyYAML raises
        # Python's own errors for an escape beyond Unicode, as in `"C:\U00200000"`.
        with contextlib.suppress(yaml.YAMLError, RecursionError, OverflowError, ValueError):
            value = yaml.load(f"key: {value.expandtabs(2)}", yaml.BaseLoader)["key"]
        if not isinstance(value, str):
            raise ValueError(f"`{key}` is a list or a mapping, not text")
    return displayable(" ".join(value.split()))


def templates_root(home: Home) -> Path:
    return home.path / "templates"


def discover_templates(home: Home, problems: list[str]) -> list[TemplateInfo]:
    """Return the templates sorted by id. An installed one hides a built-in one of the same id."""
    found: dict[str, TemplateInfo] = {}
    for root in (templates_root(home), BUILTIN):
        with text_files.skip_errors(problems):
            for folder in text_files.visible(root):
                if not folder.is_file():
                    with text_files.skip_errors(problems):
                        template = load_template(folder, problems)
                        found.setdefault(template.id, template)
    return [found[id] for id in sorted(found)]


def find_template(home: Home, id: str) -> TemplateInfo:
    templates = {template.id: template for template in discover_templates(home, [])}
    if id.lower() in templates:
        return templates[id.lower()]
    for name in text_files.names(templates_root(home)):
        if name.lower() == id.lower():
            return load_template(templates_root(home) / name, [])  # It raises the real error.
    hint = f"There are: {', '.join(templates)}. Add another with `holon template install`."
    raise HolonError("not_found", f"There is no template {id[:80]!r}.", hint)


def load_template(folder: Path, problems: list[str]) -> TemplateInfo:
    """Read a template. A broken skill is added to `problems`; any other defect raises."""
    if not (role_file := text_files.find(folder, "AGENTS.md")):
        raise HolonError("invalid", f"{folder} has no AGENTS.md.")
    role = text_files.read_whole(role_file)
    fields = {}
    if manifest := text_files.find(folder, "template.toml"):
        fields = {key.lower(): value for key, value in _toml(manifest).items()}
    for key in ("id", "name", "summary"):
        if not isinstance(fields.setdefault(key, ""), str):
            raise HolonError("invalid", f"{manifest}: `{key}` must be text in quotes.")
    try:
        id = valid_name(fields["id"].strip() or _id_from(folder.name), "template id")
    except HolonError as error:
        raise HolonError("invalid", f"{manifest or folder}: {error.error}", error.hint) from None
    if policy := text_files.find(folder, "policy.toml"):
        _toml(policy)
    policy_text = text_files.read_whole(policy) if policy else None
    prose = (line for line in role.splitlines() if line.strip() and not line.startswith("#"))
    included = skills_within(folder, "agent", problems, context=None, choose=None)
    return TemplateInfo(
        id=id,
        name=headline(fields["name"]) or id,
        summary=headline(fields["summary"] or next(prose, ""), 300),
        builtin=folder.parent == BUILTIN,
        path=displayable(str(folder)),
        role=role,
        skills=tuple(skill.name for skill in included),
        policy=policy_text,
        grants=_grants(policy_text) if policy_text else (),
    )


def _grants(policy_text: str) -> tuple[str, ...]:
    try:
        return beyond_default(policy_toml.parse(policy_text))
    except HolonError as error:
        return (f"No agent can be made from it. {error.error}",)


def _id_from(name: str) -> str:
    """Derive a template's id from its folder's name: `Équipe QA` gives `Equipe-QA`."""
    decomposed = unicodedata.normalize("NFD", name.strip())
    return re.sub(r"[ .]+", "-", "".join(c for c in decomposed if not unicodedata.combining(c)))


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := text_files.read_whole(path))
    except tomllib.TOMLDecodeError as error:
        cause = syntax_problem(text, error).cause
        raise HolonError("invalid", f"{path} is not valid TOML: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise HolonError("invalid", f"{path} is not valid TOML: {error}.") from None
