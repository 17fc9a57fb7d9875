"""Built-in and installed agent templates."""

import pytest

from holon.domain.records import HolonError
from holon.protocol.guidance import (
    FindTemplate,
    InstallFromSource,
    LibrarySource,
    ListTemplates,
    RemoveFromLibrary,
)
from support.library import commit, skill, write

ROLES = ["developer", "docs", "github-solve", "ops", "release", "reviewer", "tester"]


def install(location, force=False):
    return InstallFromSource(
        kind="template", source=LibrarySource(location=str(location)), force=force
    )


async def test_the_built_in_templates(site):
    answer = await site.ask(ListTemplates())
    assert [template.id for template in answer.templates] == [f"holon-{role}" for role in ROLES]
    assert not answer.problems
    assert [t.id for t in answer.templates if t.policy] == ["holon-github-solve", "holon-reviewer"]
    assert (await site.read(FindTemplate(template="Holon-Ops"))).text == "holon-ops"
    missing = await site.read(FindTemplate(template="../builtin/holon-ops"))
    assert not missing.ok
    assert "holon-developer, holon-docs" in missing.text


async def test_a_repository_of_templates(site):
    write(site.source / "AGENTS.md", "For those who work on this repository.")
    write(site.source / "roles/a/agents.md", "# A\r\nSorts bugs.\r\n")
    write(site.source / "roles/a/Template.toml", '\ufeffid = "triage"\r\n')
    write(site.source / "roles/a/policy.toml", "network = false\n")
    skill(site.source / "roles/a/skills", "sort")
    write(site.source / "roles/Plain One/AGENTS.md", "Plain.")
    answer = await site.ask(install(commit(site.source)))
    assert [change.name for change in answer.changes] == ["plain-one", "triage"]
    [info] = (await site.ask(ListTemplates(id="triage"))).templates
    assert (info.summary, info.skills, info.policy) == (
        "Sorts bugs.",
        ("sort",),
        "network = false\n",
    )
    assert "Sorts bugs." in (await site.sections(template="triage"))["role"]
    await site.ask(RemoveFromLibrary(kind="template", name="triage"))
    assert not (await site.read(FindTemplate(template="triage"))).ok
    assert "- sort (agent)" in (await site.sections(template="triage"))["skills"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("template.toml", "id = ", "not valid TOML"),
        ("template.toml", 'id = "../x"', "not a valid template id"),
        ("template.toml", "name = 3", "must be text"),
        ("policy.toml", "[[rules", "not valid TOML"),
        ("policy.toml", "network =\u00a0true", "no-break space"),
    ],
)
async def test_a_broken_template_is_refused_or_skipped_by_name(site, file, text, cause):
    folder = site.home.path / "templates" / "bad"
    write(folder / "AGENTS.md", "Role.")
    path = write(folder / file, text)
    answer = await site.ask(ListTemplates())
    assert len(answer.templates) == len(ROLES)
    with pytest.raises(HolonError) as refusal:
        await site.ask(install(folder))
    found = await site.read(FindTemplate(template="bad"))
    for message in (answer.problems[0], str(refusal.value), found.text):
        assert str(path) in message
        assert cause in message


async def test_a_built_in_template_is_hidden_only_on_request(site):
    folder = write(site.source / "holon-ops/AGENTS.md", "Ours.").parent
    with pytest.raises(HolonError, match="built in"):
        await site.ask(install(folder))
    await site.ask(install(folder, force=True))
    assert (await site.ask(ListTemplates(id="holon-ops"))).templates[0].role == "Ours."
    await site.ask(RemoveFromLibrary(kind="template", name="holon-ops"))
    with pytest.raises(HolonError, match="built in"):
        await site.ask(RemoveFromLibrary(kind="template", name="holon-ops"))
