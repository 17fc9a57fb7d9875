"""What a strict sandbox shows of the user's files and environment, and how it is widened."""

import os
import subprocess
import sys

import pytest

from holon.protocol.jobs import FindDirectory, FindPath, ReadFileQuery, RunCommand, WriteFileJob
from holon_bus.local.home import Home, file_version
from holon_workers.host.sandbox import bubblewrap
from holon_workers.host.sandbox.layout import sensitive_paths
from support.library import write

pytestmark = pytest.mark.usefixtures("sandbox")


def program(path, script):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def git(folder, *args):
    return subprocess.check_output(["git", "-C", folder, *args], text=True).strip()


async def seen(host, *paths):
    """Return the files that a command can read. The file tools must agree."""
    output = await host.run("".join(f"grep -qs . '{p}' && echo '{p}';" for p in paths) + ":")
    by_tool = [str(p) for p in paths if (await host.read(ReadFileQuery(path=str(p)))).ok]
    assert output.text.splitlines() == by_tool
    return [path for path in paths if str(path) in by_tool]


async def test_toolchains_run_and_what_lies_beside_them_stays_hidden(host, monkeypatch):
    user = host.user
    program(user / ".pyenv/libexec/pyenv", "echo pyenv")
    program(user / ".pyenv/shims/a", 'exec "$PYENV_ROOT/libexec/pyenv"')
    program(user / ".cargo/bin/b", 'cat "$RUSTUP_HOME/settings.toml"')
    write(user / ".rustup/settings.toml", "rustup\n")
    write(user / ".local/share/uv/tools/c/pyvenv.cfg", "uv\n")
    tool = program(
        user / ".local/share/uv/tools/c/bin/c", f"cat {user}/.local/share/uv/tools/c/py*"
    )
    (user / ".local/bin").mkdir()
    (user / ".local/bin/c").symlink_to(tool)
    write(user / "conda/conda-meta/history", "conda\n")
    program(user / "conda/condabin/d", f"cat {user}/conda/conda-meta/history")
    write(user / "brew/Cellar/e/data", "brew\n")
    program(user / "brew/bin/e", f"cat {user}/brew/Cellar/e/data")
    program(user / ".nvm/versions/node/v1/bin/f", "echo nvm")
    (user / "current").symlink_to(".nvm/versions/node/v1")
    program(user / "other/bin/g", "echo script")
    folders = ".pyenv/shims .cargo/bin .local/bin conda/condabin brew/bin current/bin other/bin ."
    bwrap = bubblewrap.program()  # It may be one that only the old PATH leads to.
    monkeypatch.setattr(bubblewrap, "program", lambda: bwrap)
    monkeypatch.setenv("PATH", "".join(f"{user / f}:" for f in folders.split()) + "/usr/bin:/bin")
    for name in ("PYENV_ROOT", "RUSTUP_HOME"):
        monkeypatch.delenv(name, raising=False)
    output = await host.run(
        "a; b; c; d; e; f; g; touch ~/.pyenv/x ~/.local/bin/x 2>&1 | grep -c Read"
    )
    assert " ".join(output.text.split()) == "pyenv rustup uv conda brew nvm script 2"
    beside = ".cargo/credentials.toml .local/share/app/login other/.env brew/var/db letter"
    assert await seen(host, *(write(user / name, "private") for name in beside.split())) == []


async def test_a_link_that_an_agent_made_among_programs_shows_nothing(host, monkeypatch):
    secret, tools = write(host.user / "documents/letter", "private"), host.user / "old/tools"
    (tools / "bin").mkdir(parents=True)
    (tools / "lib").symlink_to(secret.parent)
    (tools / "cli.js").symlink_to(secret)
    (tools / "bin/cli").symlink_to("../cli.js")
    monkeypatch.setenv("PATH", f"{tools}/bin:{os.environ['PATH']}")
    host.policy["readable"] = (str(tools / "lib"),)
    assert await seen(host, secret) == []


@pytest.mark.parametrize("mode", ["off", "guarded", "workspace"])
async def test_holons_own_environment_is_not_the_agents(host, monkeypatch, mode):
    host.policy["sandbox"] = mode
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{os.environ['PATH']}")
    assert sys.prefix not in (await host.run("echo $PATH $VIRTUAL_ENV")).text


async def test_only_listed_variables_pass(host, monkeypatch):
    given = {"DB": "private-1", "DATABASE_URL": "granted", "TZ": "UTC", "HOLON_TOKEN": "private-2"}
    given |= {"PIP_INDEX_URL": "https://me:private-3@index.test/", "HTTPS_PROXY": "private-4"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    host.policy["pass_env"] = ("DATABASE_URL", "HOLON_TOKEN")
    lines = (await host.run("env")).text.splitlines()
    assert not [line for line in lines if "private-" in line or "[secret]" in line]
    assert {"DATABASE_URL=granted", "TZ=UTC", "PIP_INDEX_URL=https://index.test/"} <= set(lines)


async def test_a_commit_has_the_identity_for_its_folder_and_git_shows_no_login(host):
    write(host.user / "work.inc", '[user]\nemail = "work@example.com"\n')
    write(host.user / ".config/git/ignore", ".env\n")
    with (host.user / ".gitconfig").open("a") as config:
        config.write(f'[includeIf "gitdir:{host.root}/"]\npath = work.inc\n')
        config.write('[url "https://private-token@git.test/"]\ninsteadOf = https://git.test/\n')
    git(host.root, "init", "-q")
    output = await host.run("touch a .env; git add -A; git commit -qm a; git config -l")
    assert "private-" not in output.text
    assert git(host.root, "show", "--format=%an %ae", "--name-only").split() == [
        *("Test", "work@example.com", "a")
    ]


async def test_a_part_of_a_repository_can_commit_and_sees_no_untracked_file(host):
    top = host.root
    tracked = write(top / "README", "text")
    host.root = write(top / "services/pay/a", "text").parent
    git(top, "init", "-q")
    git(top, "add", "-A")
    git(top, "commit", "-qm", "first")
    untracked = [write(top / name, "private") for name in (".env", "services/mail/key")]
    assert await seen(host, tracked, *untracked) == [tracked]
    await host.run("echo more >> a; echo more >> ../../README; git commit -qam second")
    assert git(top, "show", "--format=%s", "--name-only").split() == ["second", "services/pay/a"]


async def test_a_dotfiles_repository_that_contains_the_workspace_stays_hidden(host):
    letter = write(host.user / "letter", "private")
    write(host.root / "a", "text")
    git(host.user, "init", "-q")
    git(host.user, "add", "letter", "project")
    assert await seen(host, letter, host.user / ".git/HEAD") == []


async def test_the_agent_home_is_reached_through_a_link_to_holons_home(host):
    (link := host.user / ".holon").symlink_to(host.home.path)
    host.home = Home(link)
    host.restart()
    note = write(host.home.agent_home("main") / "notes/a.md", "text")
    assert await seen(host, note, link / "config.json", link / "agents/other/notes/own.md") == [
        note
    ]


async def test_a_temporary_grant_does_not_make_a_folder_the_agents_own(host):
    data, inside = write(host.user / "data/sets/a", "text").parent, host.root / "inside"
    inside.mkdir()

    async def is_own(path):
        return (await host.read(FindDirectory(path=str(path)))).data["is_own"]

    host.policy["writable"] = (str(data.parent),)
    assert await is_own(data)
    host.policy["temporary"] = host.policy["writable"]
    assert not await is_own(data) and await is_own(inside)


async def test_the_policy_adds_paths_but_no_login_inside_them_and_nothing_of_holons(host):
    data, notes = write(host.user / "data/set", "text"), write(host.user / "notes.txt", "text")
    login, config = host.user / ".ssh/id", host.home.path / "config.json"
    host.policy |= {"readable": ("~", str(config)), "writable": ("~/.cache/models", str(notes))}
    assert await seen(host, data, login, config) == [data]
    await host.run("echo x > ~/data/set; echo made > ~/.cache/models/m; echo more >> ~/notes.txt")
    assert (data.read_text(), notes.read_text()) == ("text", "textmore\n")
    assert (host.user / ".cache/models/m").exists()
    assert (await host.do(WriteFileJob(path="~/notes.txt", content="new"))).ok
    assert not (await host.do(WriteFileJob(path="~/data/new", content="new"))).ok
    host.policy["readable"] = (str(login),)
    assert await seen(host, data, login) == [login]


async def test_a_refusal_gives_its_reason_and_only_what_can_be_granted_can_be_asked_for(host):
    letter = write(host.user / "letter", "private")
    git(host.root, "init", "-q")
    assert "RequestAccess" in (await host.read(ReadFileQuery(path=str(letter)))).text
    notes = [
        (await host.do(RunCommand(cmd=cmd, yield_time_ms=60_000))).data.get("note", "")
        for cmd in ("cat ~/letter", "cat ../letter", "touch /etc/x", "cat /etc/missing ./a/b")
    ]
    assert ["RequestAccess" in note for note in notes] == [True, True, True, False]

    async def asked(path, write=False):
        return (await host.read(FindPath(path=path, write=write))).data

    assert await asked("../letter") == {"path": str(letter), "is_own": False}
    assert (await asked(".", write=True))["is_own"]
    for path in ("~/.ssh/id", "~/missing", str(host.home.path / "config.json"), ".git/config"):
        assert await asked(path, write=True) == {}


async def test_pips_folder_of_wheels_is_shown_unless_it_holds_more(host, monkeypatch):
    wheels = [write(host.user / name / "a.whl", "text") for name in ("one", "two", "downloads")]
    write(host.user / "downloads/letter", "private")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels[0].parent))
    listed = "".join(f"\n  {wheel.parent}" for wheel in wheels[1:])
    write(host.user / ".config/pip/pip.conf", f"[install]\nfind-links ={listed}\n")
    assert await seen(host, *wheels) == wheels[:2]


def test_system_settings_that_others_cannot_read_are_hidden(tmp_path):
    write(tmp_path / "open/public", "text")
    write(tmp_path / "open/key", "private").chmod(0o600)
    write(tmp_path / "closed/key", "private").parent.chmod(0o700)
    found = sensitive_paths._private_in(tmp_path, file_version(tmp_path))
    assert set(found) == {tmp_path / "open/key", tmp_path / "closed"}
