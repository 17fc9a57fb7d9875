import os

import pytest

from holon_bus.local.home import Home
from holon_workers.host import guidance
from holon_workers.host.job_runner import JobRunner
from support import sandboxes
from support.host import Host, stop_commands
from support.library import write


@pytest.fixture(params=[sandboxes.BUBBLEWRAP, pytest.param("landlock", marks=pytest.mark.long)])
def sandbox(request, monkeypatch):
    """Runs a test under each. Landlock is held to the version that Ubuntu 24.04 has."""
    if request.param == "landlock":
        sandboxes.use_landlock(monkeypatch, version=4)
    return request.param


@pytest.fixture
async def host(tmp_path_factory, monkeypatch):
    """An agent under `workspace`. The user's home is the test's, with a key in it."""
    top = tmp_path_factory.mktemp("box").resolve()
    for name in [name for name in os.environ if name.startswith(("XDG_", "GIT_", "GH_", "CODEX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(user := top / "user"))
    write(user / ".gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
    write(user / ".ssh/id", "private-ssh-key")
    (user / "project").mkdir()
    host = Host(Home(top / "holon"), user / "project")
    host.user, host.policy = user, {"sandbox": "workspace", "network": "ask"}
    write(host.home.path / "config.json", '{"note": "private-config"}')
    write(host.home.agent_home("other") / "notes/own.md", "private-note")

    async def show(job, text):
        host.live.append(text)

    host.machine = JobRunner(host.home, show, handlers=guidance.HANDLERS)
    yield host
    await stop_commands(host.home)
