"""From `holon mcp add` to a model's call."""

import json
import shutil
import sys
from pathlib import Path

import psutil

from support import watch
from support.scripted_model import call, say
from support.waiting import eventually

SCRIPT = Path(__file__).with_name("plain_server.py")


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
    assert "The MCP server gone is unavailable" in request.system + request.text
    about, gone, other, huge = [result for _, _, result in request.calls]
    about = json.loads(about.split("\n")[1])
    assert about["env"]["SERVICE_KEY"] == "[key]" and "HOLON_HOME" not in about["env"]
    assert "was not made" in gone and "no tool" in other and "64 bits" in huge

    shared.cli("mcp", "remove", "plain", "--agent", agent)
    await eventually(lambda: not psutil.pid_exists(about["pid"]))
    assert shared.cli("mcp", "remove", "plain", "--agent", agent, check=False).returncode == 1
