"""kill -9, and freezing, at the worst moments."""

import asyncio
import os
import re
import signal
import threading
from datetime import UTC, datetime

import pytest

from holon.engine.inputs import Schedule
from holon_bus.transport import layout
from support import watch
from support.scripted_model import call, say
from support.waiting import eventually


def gated(name="go"):
    return f"until test -e {name}; do sleep 0.05; done"


async def restart_after_kill(holon, meanwhile=None):
    holon.kill_all()
    if meanwhile:
        await meanwhile()
    await asyncio.to_thread(holon.start)


async def test_the_kill_during_a_command_and_during_a_model_call(holon, client):
    thinking = threading.Event()

    def model(request):
        if not request.calls:
            return call(
                "ExecCommand", cmd=f"echo ran >> runs; {gated()}; exit 3", yield_time_ms=99000
            )
        assert "Never lose this" in request.text and "Half a thought" not in request.text
        assert [("exit status 3" in result) for _, _, result in request.calls] == [True]
        return (
            [call("CompleteWorkItem", report="It exited with 3.")]
            if thinking.is_set()
            else hang(request)
        )

    def hang(request):
        yield say("Half a thought")
        thinking.set()
        request.wait_for_hangup()

    holon.model.script = model
    item = await watch.open_item(client, "main", "Never lose this", holon.work)
    await eventually((holon.work / "runs").exists)
    await restart_after_kill(holon)
    (holon.work / "go").touch()
    await eventually(thinking.is_set)
    await restart_after_kill(holon)
    assert (await watch.item_in(client, item, "done")).result_summary == "It exited with 3."
    assert (holon.work / "runs").read_text() == "ran\n"
    assert len(holon.model.requests) == 3


@pytest.mark.long
async def test_a_task_that_ends_and_a_timer_that_falls_due_while_all_is_dead(holon, client):
    def model(request):
        if "fired: ring" in request.last:
            return say("The timer fired.")
        if not request.calls:
            return call("ExecCommand", cmd=f"{gated()}; touch ended; exit 3", yield_time_ms=50)
        if "exit status 3" in request.last:
            return call("CompleteWorkItem", report="Exit 3.")
        return call("WaitFor", wake="task_result", reason="the command")

    async def both_happen():
        (holon.work / "go").touch()
        await eventually((holon.work / "ended").exists)
        await eventually(lambda: datetime.now(UTC) > timer.next_fire_at)

    holon.model.script = model
    item = await watch.open_item(client, "main", "Run it", holon.work)
    await watch.item_in(client, item, "waiting")
    timer = await client.timers.create("main", "ring", Schedule(duration_ms=3000))
    await restart_after_kill(holon, both_happen)
    await watch.item_in(client, item, "done")
    await watch.brief(client, "main", "The timer fired.")
    admitted = await watch.events(client, "main", "message_admitted")
    assert sorted(e.provenance["origin"] for e in admitted) == ["operator", "task", "timer"]
    assert (await client.timers.get(timer.id)).fire_count == 1
    assert len(holon.model.requests) == 4


@pytest.mark.long
async def test_events_sent_after_a_worker_dies_mid_turn_are_all_handled(holon, client):
    def model(request):
        if len(holon.model.requests) == 2:
            request.wait_for_hangup()
        if len(set(re.findall(r'"n": (\d+)', request.text))) == 30:
            return call("CompleteWorkItem", report="Saw all.")
        return call("WaitFor", wake="external", resource="feed", reason="more")

    holon.model.script = model
    item = await watch.open_item(client, "main", "Read the feed")
    await watch.item_in(client, item, "waiting")
    await client.events.publish("feed", data={"n": 0})
    await eventually(lambda: len(holon.model.requests) == 2)
    holon.kill("agent")
    for n in range(1, 30):
        await client.events.publish("feed", data={"n": n})
    await watch.item_in(client, item, "done")
    assert re.findall(r'"n": (\d+)', holon.model.requests[-1].text) == [str(n) for n in range(30)]


@pytest.mark.long
@pytest.mark.needs("bubblewrap")
async def test_a_command_that_kills_its_workers_runs_once_and_all_calls_get_results(holon, client):
    def model(request):
        if request.calls:
            assert [result.split()[-1] for _, _, result in request.calls] == ["one", "two", "three"]
            return say("All three.")
        killer = f"echo line >> log; kill -9 {holon.pid('host')} {holon.pid('agent')}; echo two"
        return [
            call("ExecCommand", cmd=cmd)
            for cmd in ("echo one >> log; echo one", killer, "echo three")
        ]

    holon.model.script = model
    await client.agents.attach_workspace("main", str(holon.work))
    await client.agents.prompt("main", "Go")
    await watch.brief(client, "main", "All three.")
    assert (holon.work / "log").read_text() == "one\nline\n"


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_a_message_that_keeps_killing_workers_is_set_aside_and_no_other(holon, client):
    spared = threading.Event()

    def model(request):
        if "POISON" in request.text:
            holon.kill("agent")
        if "bystander" in request.text and not spared.is_set():
            request.wait_for_hangup(timeout=2)
        return say("Read: " + " ".join(sorted(set(re.findall(r"good\d|bystander", request.text)))))

    holon.model.script = model
    await client.agents.create("other")
    await client.agents.control("main", "stop")
    sent = [await client.agents.enqueue("main", text) for text in ("good1", "POISON", "good2")]
    await client.agents.prompt("other", "bystander")
    await client.agents.control("main", "start")
    (ask,) = await eventually(client.asks.list, timeout=400)
    spared.set()
    assert (ask.agent_id, sent[1].message_id in ask.text) == ("main", True)
    await watch.brief(client, "main", "Read: good1 good2")
    await watch.brief(client, "other", "Read: bystander")
    assert await client.asks.list() == [ask]


@pytest.mark.long
async def test_a_frozen_holder_is_replaced_and_writes_nothing_when_it_thaws(holon, client):
    frozen, release = holon.pid("agent"), threading.Event()

    def model(request):
        if len(holon.model.requests) == 1:
            release.wait(90)
            return call("ExecCommand", cmd="echo stale >> runs")
        if not request.calls:
            cmd = f"echo ran >> runs; sleep {3 * layout.ACK_WAIT + 1}"
            return call("ExecCommand", cmd=cmd, yield_time_ms=99000)
        return say("Finished.")

    holon.model.script = model
    await client.agents.attach_workspace("main", str(holon.work))
    await client.agents.prompt("main", "Go")
    await eventually(lambda: holon.model.requests)
    os.kill(frozen, signal.SIGSTOP)
    holon.add_worker("agent")
    holon.add_worker("host")
    await eventually((holon.work / "runs").exists)
    release.set()
    os.kill(frozen, signal.SIGCONT)
    await watch.brief(client, "main", "Finished.")
    assert (holon.work / "runs").read_text() == "ran\n"
    replies = await watch.events(client, "main", "replied")
    assert len(replies) == 2 and "stale" not in str(replies)
    assert len(await watch.events(client, "main", "taken_over")) == 1


@pytest.mark.long
async def test_with_two_workers_a_slow_model_call_runs_once_and_can_be_aborted(holon, client):
    hung_up = []
    holon.model.script = lambda request: (
        (request.wait_for_hangup(120) and hung_up.append(request)) or say("Late")
    )
    holon.add_worker("agent")
    await client.agents.prompt("main", "Think")
    await eventually(lambda: holon.model.requests)
    item = await watch.open_item(client, "main", "Beside it")
    await eventually(lambda: len(holon.model.requests) >= 2)
    until = asyncio.get_running_loop().time() + 3 * layout.ACK_WAIT
    while asyncio.get_running_loop().time() < until:
        await client.agents.set_model("main", None)  # Either worker may get the bell.
        await asyncio.sleep(0.3)
    await client.work.close(item, "cancelled")
    await eventually(lambda: hung_up == holon.model.requests[1:])
    await client.agents.control("main", "abort")
    await eventually(lambda: len(hung_up) == 2)
    assert len(holon.model.requests) == 2
    assert await watch.events(client, "main", "taken_over", "replied") == ()


async def test_the_bus_dies_during_a_model_call_and_the_reply_is_not_lost(holon, client):
    def model(request):
        if len(holon.model.requests) == 1:
            holon.kill("bus")
        return say("Still here.")

    holon.model.script = model
    await client.agents.prompt("main", "Go")
    await eventually(lambda: holon.model.requests and "bus" in holon.log)
    await eventually(lambda: client.bus.connection.nats.stats["reconnects"])
    await watch.brief(client, "main", "Still here.")
    assert len(await client.history.briefs("main")) == 1


@pytest.mark.long
async def test_a_stop_in_good_order_counts_as_no_crash(holon, client):
    holon.model.script = lambda r: (
        say("Done.") if len(holon.model.requests) > 1 else r.wait_for_hangup() and say("")
    )
    await client.agents.prompt("main", "Go")
    await eventually(lambda: holon.model.requests)
    await asyncio.to_thread(holon.stop)
    await asyncio.to_thread(holon.start)
    await watch.brief(client, "main", "Done.")
    assert await watch.events(client, "main", "taken_over") == ()
