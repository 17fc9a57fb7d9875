"""From `holon mcp add` to a model's call."""

import json
import shlex
import shutil
import sys

import psutil
import pytest

from support import watch
from support.paths import MCP_SERVER_SCRIPT
from support.scripted_model import call, say
from support.waiting import eventually

SCRIPT = MCP_SERVER_SCRIPT


def running_in(folder):
    return [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(folder)]


@pytest.mark.needs("bubblewrap")
async def test_an_agent_uses_one_server_while_another_is_down(shared, client, agent, tmp_path):
    shutil.copy(SCRIPT, tmp_path / "server.py")
    shared.cli("config", "credentials", "set", "plain", "--stdin", stdin="key-0123456789")
    add = ("mcp", "add", "--agent", agent)
    key = ("-e", "SERVICE_KEY={credential:plain}")
    added = shared.cli(*add, "Plain", *key, "--", sys.executable, "-S", "server.py", cwd=tmp_path)
    assert "plain (ready)" in added.stdout and "mcp__plain__about" in added.stdout
    assert "cannot run no-such-program" in shared.cli(*add, "gone", "no-such-program -x").stdout
    refused = shared.cli(*add, "x", "-e", "API_KEY=abc", "true", check=False)
    assert refused.returncode == 1 and "{credential:NAME}" in refused.stderr
    listed = shared.json("mcp", "list", "--agent", agent)
    assert [(s["name"], s["state"]) for s in listed] == [("gone", "down"), ("plain", "ready")]

    calls = [
        call("mcp__plain__about"),
        call("mcp__gone__x"),
        call("mcp__other__x"),
        call("mcp__plain__about", n=10**30),
    ]
    shared.model.script = lambda request: say("Finished.") if request.calls else calls
    await client.agents.prompt(agent, "Go")
    await watch.brief(client, agent, "Finished.")
    request = shared.model.requests[-1]
    assert "mcp__plain__about" in request.tool_names
    assert "gone is unavailable" in request.system + request.text
    about, gone, other, huge = [result for _, _, result in request.calls]
    about = json.loads(about.split("\n")[1])
    assert about["env"]["SERVICE_KEY"] == "[key]" and "HOLON_HOME" not in about["env"]
    assert "was not made" in gone and "no tool" in other and "64 bits" in huge

    assert running_in(tmp_path)
    shared.cli("mcp", "remove", "plain", "--agent", agent)
    await eventually(lambda: not running_in(tmp_path))
    assert shared.cli("mcp", "remove", "plain", "--agent", agent, check=False).returncode == 1


@pytest.mark.long
async def test_a_refused_path_is_named_everywhere_with_a_command_that_grants_it(
    shared, client, agent, tmp_path
):
    (notes := tmp_path / "my notes").mkdir()
    command = (sys.executable, "-S", str(SCRIPT), "", str(notes))
    added = shared.cli("mcp", "add", "--agent", agent, "notes", "--", *command).stdout
    grant = added.partition("run: holon ")[2].splitlines()[0]
    assert shlex.split(grant)[-2:] == ["--readable", str(notes)]
    (ask,) = await eventually(lambda: client.asks.list(agent))
    assert grant in ask.text and grant in shared.cli("mcp", "list", "--agent", agent).stdout
    checks = json.loads(shared.cli("doctor", "--no-call", "--json", check=False).stdout)["checks"]
    assert any(one["status"] == "warn" and grant in one["detail"] for one in checks)

    granted = shared.json(*shlex.split(grant), "--allow-host", "API.example.com")
    assert (granted["readable"], granted["allow_hosts"]) == ([str(notes)], ["api.example.com"])
    assert (granted["state"], granted["problem"]) == ("ready", None)

    async def is_cleared():
        return not await client.asks.list(agent)

    await eventually(is_cleared)
    for bad in (["notes"], ["notes", "--allow-host", "a b"], ["other", "--no-sandbox"]):
        assert shared.cli("mcp", "grant", "--agent", agent, *bad, check=False).returncode == 1
    assert shared.json("mcp", "grant", "notes", "--agent", agent, "--no-sandbox")["unsandboxed"]
    await client.mcp.remove(agent, "notes")
