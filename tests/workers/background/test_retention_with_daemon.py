"""Retention and a full disk, with a whole daemon."""

import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import httpx
import pytest

from holon_bus.bus import now
from holon_bus.client import Client
from holon_bus.local.config_files import set_setting
from holon_bus.transport import layout
from holon_workers.background.retention import Retention
from support import watch
from support.scripted_model import call, say
from support.waiting import eventually

HERE = Path(__file__).parent


def script(request):
    if "Objective: Count" in request.text:
        return call("CompleteWorkItem", report="There are nine geese.")
    if "Objective: Delegate" in request.text:
        if "nine geese" in request.last:
            return call("CompleteWorkItem", report="The walrus census is done.")
        if request.calls:
            return call("WaitFor", wake="task_result", reason="the count")
        return call("SpawnAgent", initial_message="Count the geese")
    if "Objective: Follow" in request.text:
        if "finished" in request.last:
            return call("CompleteWorkItem", report="Followed.")
        if request.calls:
            return call("WaitFor", wake="external", resource="deploy:old", reason="news")
        return call("ExecCommand", cmd="echo $((6 * 7))-pelicans")
    return say("Noted.")


@pytest.mark.long
async def test_a_flood_stays_bounded_and_work_goes_on_after_its_trace_is_gone(unstarted):
    set_setting(unstarted.home, "storage.event_max_count", 100)
    holon = unstarted.start()
    (row,) = await runpy.run_path(HERE / "flood.py")["flood"](holon, 1500, stages=1)
    assert row["sent"] == 1500 and 0 < row["kept"] <= 100

    holon.model.script = script
    async with Client.connect(holon.bus_url) as client:
        await client.agents.create("old")
        sleeper = await watch.open_item(client, "old", "Follow the old deploy")
        await watch.item_in(client, sleeper, "waiting")
        done = await watch.open_item(client, "old", "Delegate the aardvark survey")
        await watch.item_in(client, done, "done")
        (child,) = (task.child for task in await client.tasks.list("old") if task.child)
        holon.cli("prompt", "My name is Ada", "--agent", "old")
        await watch.brief(client, "old", "Noted.")
        assert (await client.memory.search("SpawnAgent", "old", limit=10)).hits

        retention = Retention(client.bus, grace=0)
        await retention.sweep(now() + timedelta(days=31))
        assert len(await client.bus.connection.scan(layout.JOURNAL, layout.journal(child))) == 1
        assert (await client.work.list(child))[0].report, "it is evidence"
        for _ in range(3):
            await retention.sweep(now() + timedelta(days=92))
        assert len(await client.bus.connection.scan(layout.JOURNAL, layout.journal("old"))) == 1
    holon.stop()
    holon.start()

    async with Client.connect(holon.bus_url) as client:
        assert "Older trace was dropped" in holon.cli("transcript", "--agent", "old").stdout
        exported = holon.cli("export", "--agent", "old", "--format", "markdown").stdout
        assert "My name is Ada" in exported and "The walrus census is done." in exported
        assert not (await client.memory.search("SpawnAgent", "old", limit=10)).hits
        for _ in range(2):
            (hit,) = (await client.memory.search("Ada", "old", limit=10)).hits
            assert (await client.memory.get(hit.source_ref, "old")).text == "My name is Ada"
            (hit,) = (await client.memory.search("walrus", "old", limit=10)).hits
            assert "census" in (await client.memory.get(hit.source_ref, "old")).text
            (holon.home.path / "memory/old.sqlite").unlink()

        headers = {"Authorization": f"Bearer {holon.token}"}
        with httpx.Client(base_url=holon.url, headers=headers, trust_env=False, timeout=60) as http:
            for path in ("/agents/old", f"/work/{sleeper}", f"/work/{done}"):
                assert "Older trace was dropped" in http.get(path).text, path
            assert "My name is Ada" in http.get("/agents/old").text
            assert "Limit: 90 days, 2 GB" in http.get("/settings/health").text
        checks = {c["name"]: c for c in holon.json("doctor", "--no-call", check=False)["checks"]}
        assert "100 events)" in checks["storage: bus"]["detail"]
        assert checks["storage: host local"]["free_bytes"] > 0

        await client.events.publish("deploy:old", data="finished")
        assert (await watch.item_in(client, sleeper, "done")).report.task_ids
        assert "42-pelicans" in holon.model.requests[-1].text
        holon.cli("prompt", "Who am I?", "--agent", "old")
        await eventually(lambda: "Who am I?" in holon.model.requests[-1].text)
        assert "My name is Ada" in holon.model.requests[-1].text

        holon.model.script = lambda request: call("CompleteWorkItem", report="Counted again.")
        assert "storage limits" in holon.cli("work-item", "reopen", done, "Recount").stdout
        assert (await watch.item_in(client, done, "done")).history_dropped
        request = holon.model.requests[-1]
        assert "The walrus census is done." in request.text and "Recount" in request.text
        assert not request.calls


@pytest.mark.long
@pytest.mark.needs("private-mounts")
def test_a_full_disk_refuses_input_and_work_resumes_when_there_is_room(tmp_path):
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    story = [*private, sys.executable, HERE / "full_disk.py", tmp_path]
    done = subprocess.run(story, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
