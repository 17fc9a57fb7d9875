"""A home that the first release left in mid-turn, with approvals pending, goes on."""

import asyncio
import hashlib
import json
import re
import tarfile
from pathlib import Path

from holon_bus.bus import Bus
from holon_bus.client import Client
from holon_bus.local.config_files import load_settings, set_setting
from release import mid_turn_home as sample
from support import watch
from support.bus import BusProcess

FILE = Path(__file__).with_name("format-1-mid-turn.tar.xz")


def test_the_sample_is_the_one_that_was_released():
    """A regenerated sample would pass the next test even if compatibility were broken."""
    assert hashlib.sha256(FILE.read_bytes()).hexdigest().startswith("e8918d1362731f77")


def history(messages):
    """Return all that was said in a request, without the briefings, which may be reworded."""
    said = []
    for message in messages:
        if message["role"] == "user":
            said += re.findall(r'<message from="operator".*?</message>', message["content"], re.S)
        elif message["role"] != "system":
            said.append(message)
    return said


async def unpack(system):
    with tarfile.open(FILE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(system.home.path.parent)
    # Or a turn could call the model's old address before the gateway has published the new one.
    with BusProcess(system.home) as server:
        async with Bus.connect(server.url) as bus:
            await bus.publish_settings(load_settings(system.home))
    return json.loads(system.home.path.with_name("seen.json").read_text())


async def test_turns_that_stopped_in_a_call_in_a_command_or_parked_go_on(unstarted):
    system = unstarted
    system.model.script = sample.model
    seen = await unpack(system)
    await asyncio.to_thread(system.start)
    set_setting(system.home, "model.retries", 1)  # Any change has parked turns try again.
    async with Client.connect(system.bus_url) as holon:
        items = {item.objective: item.id for item in await holon.work.list()}
        assert items.keys() == seen["last_requests"].keys()
        for agent in sample.AGENTS:
            built = await watch.item_in(holon, items[f"Build for {agent}"], "done")
            assert (built.state, built.report.text) == ("completed", "Build is done.")
            unrecorded = await holon.work.changes(built.id)
            assert (
                "no snapshots" in unrecorded.notes[0] and "no snapshots" in unrecorded.cannot_undo
            )
            names = {f"{file.directory}/{file.path}" for file in unrecorded.files}
            assert names == set(built.report.changed_files)
            (approval,) = await holon.asks.list(agent)
            assert (approval.kind, approval.work_item_id) == ("approval", items[f"Tag for {agent}"])
            assert not (system.home.agent_home(agent) / "tagged").exists()
            await holon.asks.approve(approval.id)
        for agent in sample.AGENTS:
            tagged = await watch.item_in(holon, items[f"Tag for {agent}"], "done")
            assert tagged.state == "completed"
            ran = (system.home.agent_home(agent) / "ran").read_text().split()
            assert ran == ["first", *["second"] * agent.startswith("running"), "tag"]
            old, lines = (
                seen["transcripts"][agent],
                await holon.history.transcript(agent, limit=1000),
            )
            assert [line.text for line in lines[: len(old)]] == old

    requests = {sample.objective(request): request for request in system.model.requests}
    assert len(system.model.requests) == len(requests) == len(items)
    for objective, request in requests.items():
        before, now = history(seen["last_requests"][objective]), history(request.messages)
        assert now[: len(before)] == before
        is_tag, had_replied = (
            objective.startswith("Tag"),
            re.match("Tag|Build for running", objective),
        )
        edits = sample.SNAPSHOT_EVERY if objective.endswith("snapshot") and not is_tag else 0
        assert len(now) - len(before) == edits + (2 if had_replied else 0)
        if is_tag:
            assert "exit status 0" in request.last and "blue" not in request.text
        elif "running" in objective:  # As after a reboot, the command is gone.
            assert "interrupted" in request.last
