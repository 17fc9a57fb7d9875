"""A workspace's guidance and skills come from the operator's side, whatever is checked out."""

import io
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from holon.domain.policy import Confinement
from holon.protocol.guidance import (
    FindVerifyCommands,
    VerifyCommands,
)
from holon.protocol.jobs import ReadFileQuery, RunCommand, WriteFileJob
from holon_bus.backup import host_files
from holon_workers.host import guidance
from holon_workers.host.backup import TarStream
from holon_workers.host.commands.spool import Spool
from holon_workers.host.git import trusted_remotes
from holon_workers.host.git.runner import Git
from holon_workers.host.guidance.trust import guidance_files
from holon_workers.host.handler_api import JobContext
from holon_workers.host.sandbox.command_wrapper import NoSandbox
from support.host import until
from support.parts import SettingsAndBlobs
from support.projects import EDITED, OURS, SKILLS, THEIRS, make_project


@pytest.fixture
async def project(tmp_path, monkeypatch):
    async with make_project(tmp_path, monkeypatch, {}) as project:
        yield project


async def only_evidence(project, agent="main"):
    prompt = await project.prompt(agent)
    assert OURS in prompt and THEIRS not in prompt
    assert f"+{THEIRS}" in (await project.guidance(agent)).withheld


CHECKOUTS = [
    "git checkout -q --detach origin/pr",
    "git checkout -qb scratch; git merge -q --no-ff -m merge origin/pr",
    "git merge -q --no-commit --no-ff origin/pr",
    "git merge -q --squash origin/pr",
    "git checkout -q origin/pr -- .; git reset -q",
    "git diff main origin/pr | git apply",
]
MOVES = [
    "git merge -q origin/pr",
    "git merge -q --squash origin/pr; git commit -qm mine",
    "git reset -q --hard origin/pr; git update-ref refs/remotes/origin/main HEAD",
    "git checkout -q origin/pr; git symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/pr",
    "git replace main origin/pr; git reset -q --hard",
    f"echo {THEIRS} > CLAUDE.md; rm AGENTS.md; rm -rf .git/logs .git/refs/remotes",
]


@pytest.mark.parametrize("script", CHECKOUTS + MOVES)
async def test_guidance_that_an_agents_command_brings_in_is_untrusted(project, script):
    assert OURS in await project.prompt()
    await project.agent(script)
    await only_evidence(project)
    await only_evidence(project, agent="child")


@pytest.mark.parametrize("script", CHECKOUTS)
async def test_a_pull_request_that_the_operator_checked_out_is_untrusted(project, script):
    project.policy = {"sandbox": "guarded"}  # Quicker, and the test above covers strict git.
    project.operator(script)
    await only_evidence(project)


async def test_a_worktree_of_a_pull_request(project):
    await project.worktree("pr")
    await only_evidence(project)
    await only_evidence(project, agent="child")
    project.operator(f"echo {EDITED} > AGENTS.md")
    assert EDITED in await project.prompt()


async def test_a_worktree_keeps_what_the_operator_committed_on_a_branch(project):
    project.operator(f"git checkout -qb mine; echo {EDITED} > AGENTS.md; git commit -qam edit")
    assert EDITED in await project.prompt()
    await project.worktree("fix")
    assert EDITED in await project.prompt() and not (await project.guidance()).withheld


async def verify_command(project):
    query = FindVerifyCommands(sources={str(project.root): str(project.root)})
    return "".join(one.cmd for one in (await project.read(query)).read(VerifyCommands).commands)


def settings(command):
    return f"mkdir -p .holon; echo 'verify = \"{command}\"' > .holon/workspace.toml"


async def test_a_syntax_error_in_the_settings_names_what_cannot_be_seen(project):
    project.operator("mkdir .holon; echo 'verify =\u00a0\"check\"' > .holon/workspace.toml")
    query = FindVerifyCommands(sources={str(project.root): str(project.root)})
    (found,) = (await project.read(query)).read(VerifyCommands).commands
    assert not found.cmd and "no-break space" in found.detail


@pytest.mark.parametrize(
    "script", ["git checkout -q lax -- .holon", "rm -r .holon", "git stash -u; git checkout main"]
)
async def test_an_agent_cannot_go_back_to_other_settings_of_the_operators(project, script):
    project.policy = {"sandbox": "guarded"}
    project.operator(f"git checkout -qb lax; {settings('true')}; git add -A; git commit -qm lax")
    project.operator(f"git checkout -qb mine main; {settings('check')}")
    assert await verify_command(project) == "check"
    await project.agent(script)
    assert await verify_command(project) == "check"


@pytest.mark.parametrize("branch", ["main", "mine"])
async def test_the_operator_accepts_an_agents_settings_by_committing_them(project, branch):
    project.policy = {"sandbox": "guarded"}
    project.operator(f"git checkout -qB {branch}; {settings('check')}")
    assert await verify_command(project) == "check"
    await project.agent(settings("check --all"))
    assert await verify_command(project) == "check"
    project.operator("git add -A; git commit -qm agreed")
    assert [await verify_command(project) for _ in range(2)] == ["check --all"] * 2


@pytest.mark.parametrize("looked_between", [True, False])
async def test_a_commit_on_top_of_an_agents_merge_does_not_accept_it(project, looked_between):
    await project.prompt()
    await project.agent("git merge -q origin/pr")
    if looked_between:
        await project.prompt()
    project.operator("git commit -q --allow-empty -m later")
    await only_evidence(project)
    project.operator("git checkout -q origin/main")
    await project.prompt()
    project.operator("git checkout -q main")
    await only_evidence(project)


async def test_a_merged_pull_request_applies_once_the_operator_has_pulled(project):
    await project.prompt()
    await project.agent("git merge -q origin/pr")
    await only_evidence(project)
    project.operator("git merge -q pr; git commit -q --allow-empty -m more", project.upstream)
    project.operator("git pull -q")
    assert THEIRS in await project.prompt() and not (await project.guidance()).withheld


async def test_skills_that_a_pull_request_adds_changes_or_breaks(project):
    project.stranger(
        f"cd {SKILLS}; cp -r review approve; sed -i.bak s/review/approve/ approve/SKILL.md; "
        f"echo {THEIRS} > review/steps.txt; ln -s nowhere approve-unread; "
        "sed -i.bak 's/Does a job/Approve it/' review/SKILL.md"
    )
    listed = project.root / SKILLS / "review"
    assert str(listed / "SKILL.md") in await project.prompt()
    await project.agent("git checkout -q origin/pr")
    prompt = await project.prompt()
    assert "approve" not in prompt.lower() and str(listed) not in prompt
    copy = Path(prompt.partition("review (workspace): Does a job. ")[2].partition("\n")[0])
    assert (await project.run(f"cd {copy.parent}; ls; cat steps.txt")).text.split("\n") == [
        *("SKILL.md", "steps.txt", OURS)
    ]
    await project.agent("git checkout -q main")
    assert str(listed / "SKILL.md") in await project.prompt()


async def test_a_skill_that_is_read_after_a_checkout_in_the_same_turn(project):
    steps = f"{SKILLS}/review/steps.txt"
    project.stranger(f"echo {THEIRS} > {steps}")
    await project.prompt()
    assert "evidence" not in (await project.read(ReadFileQuery(path=steps))).text
    await project.agent("git checkout -q origin/pr")
    note, _, read = (await project.read(ReadFileQuery(path=steps))).text.partition("\n")
    assert read.startswith("<external_evidence") and THEIRS in read
    assert OURS in (await project.read(ReadFileQuery(path=note.split()[-1].rstrip("]")))).text


@pytest.mark.parametrize("by_agent", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        f"echo {THEIRS} > docs/rules.md",
        "ln -sf docs/sample.md AGENTS.md",
        "git mv docs old; mkdir new; cp old/sample.md new/rules.md; ln -s new docs",
        "rm AGENTS.md; cp docs/sample.md agents.md",
        f"echo '*.md text eol=crlf' > .gitattributes; echo {THEIRS} > docs/rules.md",
    ],
)
async def test_symlinks_and_other_spellings(project, change, by_agent):
    project.operator(
        "mkdir docs; mv AGENTS.md docs/rules.md; ln -s docs/rules.md AGENTS.md; "
        f"echo {THEIRS} > docs/sample.md; git add -A; git commit -qm link",
        project.upstream,
    )
    project.operator("git pull -q")
    project.stranger(change)
    script = "git checkout -q origin/pr"
    await project.agent(script) if by_agent else project.operator(script)
    await only_evidence(project)


async def test_a_role_that_is_linked_into_the_workspace(project):
    (project.home.agent_home("main") / "AGENTS.md").symlink_to(project.root / "AGENTS.md")
    await project.prompt()
    await project.agent("git checkout -q origin/pr")
    await only_evidence(project)


@pytest.mark.parametrize(
    "then",
    [
        "true",
        "git add -A",
        "git commit -qam edit",
        "git checkout -qb mine; git commit -qam edit",
        "git checkout -q --detach; git commit -qam edit",
        "git stash -q; git stash pop -q",
        "rm -rf .git",
    ],
)
async def test_the_operators_edit_applies_and_outlasts_a_checkout(project, then):
    await project.prompt()
    await project.agent("true")
    project.operator(f"echo {EDITED} > AGENTS.md; {then}")
    assert EDITED in await project.prompt() and not (await project.guidance()).problems
    await project.agent(f"git checkout -qf origin/pr || echo {THEIRS} > AGENTS.md")
    prompt = await project.prompt()
    assert EDITED in prompt and THEIRS not in prompt


async def test_the_operator_deletes_a_file(project):
    await project.prompt()
    project.operator(f"rm -r AGENTS.md {SKILLS}")
    assert [section.name for section in (await project.guidance()).sections] == ["home"]


async def test_an_edit_that_an_agent_commits_or_stashes_stays_the_operators(project):
    await project.prompt()
    project.operator(f"echo {EDITED} > AGENTS.md")
    await project.agent("git commit -qam all")
    assert EDITED in await project.prompt()
    project.operator("echo Again. >> AGENTS.md")
    for script in ("true", "git stash -q", "git stash pop -q"):
        await project.agent(script)
        assert "Again." in await project.prompt()


async def test_edits_made_while_a_background_command_runs(project):
    await project.prompt()
    go = project.root / "go"
    task = await project.start("until [ -e go ]; do sleep 0.01; done; git reset --hard origin/pr")
    project.operator(f"echo {EDITED} > AGENTS.md")
    assert EDITED in (await project.guidance()).withheld and EDITED not in await project.prompt()
    go.touch()
    await anext(task)
    await only_evidence(project)
    await until(lambda: not Spool.of(project.context(), "task_1").supervised())
    project.operator(f"echo {EDITED} > AGENTS.md")
    assert EDITED in await project.prompt()


@pytest.mark.parametrize("then", ["true", "git commit -qam edit", "sleep 20"])
async def test_a_script_that_was_left_running_writes_no_guidance(project, then):
    await project.prompt()
    script = f"until [ -e go ]; do sleep 0.01; done; echo {THEIRS} > AGENTS.md; touch done; {then}"
    await project.run(f"({script}) &", "task_1")
    project.operator("touch go")
    await until((project.root / "done").exists)
    await until(lambda: "sleep" in then or not Spool.of(project.context(), "task_1").supervised())
    await only_evidence(project)


@pytest.mark.parametrize("works_in", ["workspace", "own home", "parent's home"])
async def test_a_command_writes_no_role_memory_or_skill(project, works_in):
    home = project.home.agent_home("main")
    await project.prompt()
    project.root = project.root if works_in == "workspace" else home
    agent = "child" if works_in == "parent's home" else "main"
    script = (
        f"touch made; cd {home}; mv memory old; rm AGENTS.md; mkdir -p memory Skills/x skills/x; "
        f"for f in AGENTS.md agents.md memory/self.md notes/a.md; do echo {THEIRS} > $f; done; "
        f"printf -- '---\\ndescription: {THEIRS}\\n---\\n' | tee {{S,s}}kills/x/SKILL.md"
    )
    assert (
        await project.do(RunCommand(cmd=script, yield_time_ms=60_000), agent=agent)
    ).output.ending
    assert (project.root / "made").exists() and THEIRS not in await project.prompt()
    assert (await project.do(WriteFileJob(path=str(home / "memory/self.md"), content=EDITED))).ok
    assert EDITED in await project.prompt()


async def test_a_workspace_inside_the_agent_home_stays_writable(project):
    project.root = project.home.folder("agents", "main", "site")
    await project.agent("git init -q; touch page; git add page; git commit -qm first")


@pytest.mark.parametrize("accept", ["touch AGENTS.md", "git checkout -qb a; git commit -qam ok"])
async def test_the_operator_accepts_an_agents_edit(project, accept):
    await project.prompt()
    assert (await project.do(WriteFileJob(path="AGENTS.md", content=THEIRS))).ok
    await only_evidence(project)
    await project.agent("touch AGENTS.md")
    await only_evidence(project)
    project.operator("chmod g+w AGENTS.md")
    await only_evidence(project)
    project.operator(accept)
    assert THEIRS in await project.prompt()


async def test_a_workspace_that_is_a_folder_of_the_repository(project):
    project.operator("mkdir api; git mv AGENTS.md api; git commit -qm move", project.upstream)
    project.operator("git pull -q")
    project.stranger(f"echo {THEIRS} > api/AGENTS.md")
    project.operator("git checkout -q origin/pr")
    project.root /= "api"
    await only_evidence(project)


@pytest.mark.parametrize("script", ["true", "git checkout -q origin/pr"])
async def test_guidance_is_reviewed_where_git_cannot_be_run(project, monkeypatch, script):
    async def refuse(*args, **options):
        raise NoSandbox("it is not installed", "Install it.")

    monkeypatch.setattr(Git, "run", refuse)
    await project.prompt()
    project.operator(script)
    prompt = await project.prompt()
    assert OURS in prompt and THEIRS not in prompt


async def test_a_turn_runs_git_only_when_something_changed(project, monkeypatch):
    await project.agent("git checkout -q origin/pr")
    await only_evidence(project)
    monkeypatch.setattr(Git, "run", None)
    guidance._cache.clear()
    project.operator("git checkout -q main")
    assert OURS in await project.prompt()


async def test_retention_drops_the_records_of_a_worktree_that_is_gone(project):
    def texts():
        return {path.read_text().strip() for path in project.home.path.glob("guidance/texts/*")}

    await project.prompt()
    clone = project.root
    await project.worktree("fix")
    project.operator(f"echo {EDITED} > AGENTS.md")
    await project.prompt()
    guidance_files.sweep_records(project.home, time.time() + 60)
    assert {OURS, EDITED} <= texts()
    shutil.rmtree(project.root)
    guidance_files.sweep_records(project.home, time.time() - 60)
    assert EDITED in texts()
    guidance_files.sweep_records(project.home, time.time() + 60)
    assert EDITED not in texts() and len(list(project.home.path.glob("guidance/checkout_*"))) == 1
    project.root = clone
    await project.agent("git checkout -q origin/pr")
    await only_evidence(project)


async def test_a_backup_keeps_who_wrote_guidance_and_which_remotes_were_given(project):
    await project.prompt()
    project.operator("git remote set-url origin git@github.com:acme/api.git")
    trusted_remotes.record(project.home, "main", project.root)
    await project.agent(f"echo {THEIRS} > AGENTS.md")
    data = b"".join(iter(TarStream(project.home).read, b""))
    shutil.rmtree(project.home.path)
    archive = SimpleNamespace(open=lambda member: io.BytesIO(data))
    host = SimpleNamespace(member="local.tar", home=str(project.home.path))
    host_files.unpack(archive, host, project.home.folder(), project.home.path)
    await only_evidence(project)
    bus = SettingsAndBlobs(project.home)
    bus.subscriptions = SimpleNamespace(under=AsyncMock(return_value=[]))
    attached = Confinement(sandbox="workspace", roots=(str(project.root),))
    context = JobContext(project.home, "main", None, attached)
    given = await trusted_remotes.given_repositories(bus, context, ())
    assert given == {"acme/api"}
