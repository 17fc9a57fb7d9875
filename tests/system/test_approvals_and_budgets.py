import asyncio
import base64
import io
import re

import pytest
from PIL import Image

from holon_bus.local.config_files import set_setting
from support import watch
from support.scripted_model import call, say
from support.waiting import eventually

ASK = '[[rules]]\ntool = "ExecCommand"\nmatch = "deploy*"\naction = "ask"\n'


@pytest.mark.long
async def test_an_approval_asked_before_a_kill_and_given_after_it_runs_once(holon, client):
    def model(request):
        assert 'match = "deploy*"' in request.system
        if "was approved" in request.last:
            return call("CompleteWorkItem", report=request.last.split()[-2])
        return call("ExecCommand", cmd="echo ran >> runs; deploy now 2>/dev/null; echo deployed")

    holon.model.script = model
    (holon.work / "policy.toml").write_text(ASK, encoding="utf-16")
    holon.cli("agent", "policy", "set", "main", "--file", "policy.toml")
    refused = holon.cli(
        "agent", "policy", "set", "main", "--file", "-", stdin="sandbx = 1", check=False
    )
    assert refused.returncode == 1 and "did you mean sandbox" in refused.stderr
    assert 'match = "deploy*"' in holon.cli("agent", "policy", "get", "main").stdout

    item = await watch.open_item(client, "main", "Deploy", holon.work)
    (ask,) = await eventually(client.asks.list)
    holon.kill_all()
    await asyncio.to_thread(holon.start)
    inbox = holon.cli("inbox").stdout
    assert "deploy now" in inbox and "holon answer" not in inbox
    assert not (holon.work / "runs").exists()
    assert "holon approve" in holon.cli("answer", ask.id, "yes", check=False).stderr
    assert f"holon approve {ask.id}" in holon.cli("work-item", "why", item).stdout
    holon.cli("approve", ask.id[:8])
    assert "already approved by" in holon.cli("deny", ask.id, check=False).stderr
    assert (await watch.item_in(client, item, "done")).result_summary == "deployed"
    assert (holon.work / "runs").read_text() == "ran\n" and len(holon.model.requests) == 2


async def test_the_status_shows_the_sandbox_that_a_maker_imposes(shared, client, agent):
    made = f"{agent}-made"
    replies = [call("SpawnAgent", preset="public_named", agent_id=made, initial_message="Rest")]
    shared.model.script = lambda request: replies.pop() if replies else say("Made.")
    await client.agents.set_policy(agent, {"sandbox": "workspace", "network": False})
    await client.agents.prompt(agent, "Make one")
    await watch.brief(client, agent, "Made.")
    policy = await client.agents.set_policy(made, {"sandbox": "off"})
    assert (policy.sandbox, policy.sandbox_in_force) == ("off", "workspace")
    assert "workspace, no network" in shared.cli("agent", "status", made).stdout
    await client.agents.control(made, "delete")


async def priced(shared, client, agent, budget):
    """Each call costs a dollar, since each reply counts as one output token."""
    prices = {"input_usd_per_million": 0, "output_usd_per_million": 1_000_000}
    set_setting(shared.home, "models.catalog.scripted/dear", prices)
    shared.cli("agent", "model", "set", "scripted/dear", agent)
    await client.agents.set_policy(agent, {"budget": budget})


async def test_a_model_that_loops_stops_at_its_budget_and_goes_on_when_raised(
    shared, client, agent
):
    shared.model.script = lambda request: call("ListTasks")
    await priced(shared, client, agent, {"usd_per_day": 3})
    items = [await watch.open_item(client, agent, name) for name in ("Loop", "Loop too")]

    async def stopped_after(calls):
        await eventually(lambda: len(shared.model.requests) >= calls)
        for item in items:
            await watch.item_in(client, item, "needs_you")
        (ask,) = await client.asks.list(agent)
        assert len(shared.model.requests) == calls and f"${calls}.00" in ask.text
        return ask.id

    shared.cli("answer", await stopped_after(3), "$5")
    shared.cli("approve", await stopped_after(5), "--always")
    await stopped_after(10)
    assert (await client.agents.policy(agent)).budget.usd_per_day == 10


async def test_children_spend_from_the_item_that_made_them(shared, client, agent):
    def model(request):
        if "You are a child" in request.text:
            return call("ListTasks")
        wait = call("WaitFor", wake="task_result", reason="it")
        return [call("SpawnAgent", initial_message="Loop"), wait]

    shared.model.script = model
    await priced(shared, client, agent, {"usd_per_work_item": 25, "usd_per_day": 1000})
    item = await watch.open_item(client, agent, "Delegate")
    for limit in (25, 50):
        (ask,) = await eventually(lambda: client.asks.list(agent))
        (task,) = await client.tasks.list(agent)
        assert ask.work_item_id == item and await client.asks.list(task.child) == []
        (row,) = await client.usage.list(agent_id=agent, by="agent")
        assert row.cost_usd == limit
        await client.asks.approve(ask.id)
    await client.work.close(item, "cancelled")


@pytest.mark.long
async def test_pause_holds_every_agent_and_resume_lets_them_go_on(holon, client):
    holon.model.script = lambda request: (
        say("Done.") if len(holon.model.requests) > 1 else request.wait_for_hangup() and say("Late")
    )
    await client.agents.create("other")
    await client.agents.prompt("main", "Think")
    await eventually(lambda: holon.model.requests)
    holon.cli("pause")
    await client.agents.prompt("other", "You too")
    for name in ("main", "other"):
        await watch.agent_in(client, name, "parked")
    assert len(holon.model.requests) == 1 and await client.asks.list() == []
    holon.cli("resume")
    for name in ("main", "other"):
        await watch.brief(client, name, "Done.")


async def test_attachments_reach_the_model_as_an_image_and_as_a_file(shared, client, agent):
    def model(request):
        if request.calls:
            return say(request.last.split()[-1])
        parts = request.messages[-1]["content"]
        (url,) = (part["image_url"]["url"] for part in parts if part["type"] == "image_url")
        assert Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size == (3, 2)
        (path,) = re.findall(r"Attached: (\S+) \(text/plain", request.last)
        return call("ExecCommand", cmd=f"until test -e {path}; do sleep 0.02; done; cat {path}")

    shared.model.script = model
    set_setting(shared.home, "models.catalog.scripted/sees", {"sees_images": True})
    shared.cli("agent", "model", "set", "scripted/sees", agent)
    Image.new("RGB", (3, 2)).save(shared.work / "shot.bmp")
    (shared.work / "my notes; é.txt").write_text("attached-words")
    shared.cli(
        "prompt", "Look", "--agent", agent, "--image", "shot.bmp", "--attach", "my notes; é.txt"
    )
    await watch.brief(client, agent, "attached-words")
