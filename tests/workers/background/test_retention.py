"""What retention drops from the bus, and what it never does."""

import asyncio
import itertools
from datetime import timedelta

import pytest

from holon.domain.external_events import ResourceLink
from holon.domain.records import HolonError
from holon.engine import inputs
from holon.engine.tool_answers import EventLookup
from holon_bus.bus import Alarm, now
from holon_bus.client import Client
from holon_bus.client.history import JournalRanges
from holon_bus.store import blobs, retained_copies
from holon_bus.store.codec import Codec, Undecodable
from holon_bus.transport import layout
from holon_bus.transport.connection import Unreachable
from holon_workers.agent import bus_lookups
from holon_workers.agent.commit_cache import CommitCache
from holon_workers.background import event_router
from holon_workers.background.retention import Retention
from support.desk import call
from support.waiting import eventually

SLEEP = call("WaitFor", wake="external", resource="deploy:a", reason="news")


async def finish(clerk, objective, *first):
    item = await clerk.open_item(objective, *first)
    for task in list(clerk.state.tasks):
        await clerk.command_ends(task)
    await clerk.reply(call("CompleteWorkItem", report=f"Did {objective}"))
    return item


async def conversation(bus, clerk):
    """Every commit that the agent's requests read, as a worker with no cache gets them."""
    state, archive = (await bus.journal.load(clerk.state.agent_id)).state, CommitCache(bus)
    assert state == clerk.state
    threads = state.threads.values()
    rounds = await archive.commits(
        state.agent_id, [a for t in threads for a in t.history_addresses]
    )
    shown = [s for c in rounds.values() for e in c.events if e.type == "replied" for s in e.shown]
    unread = [u for thread in threads for u in thread.unread]
    return rounds | await archive.commits(state.agent_id, [m.address for m in shown + unread])


async def test_old_trace_goes_but_an_old_open_item_keeps_its_conversation(store):
    bus, main = store.bus, await store.agent()
    holon = Client(bus)
    await main.say("Remember the number 7")
    await main.reply(text="I will.")
    item = await main.open_item("Watch the deploy", SLEEP)
    done = [await finish(main, f"chore {n}") for n in range(4)]
    await main.say("Unread so far")
    before = await conversation(bus, main)

    await store.sweep(days=89)
    assert (await store.state(layout.JOURNAL))["messages"] == len(main.commits)
    await store.sweep(days=92)
    assert (await store.state(layout.JOURNAL))["messages"] == 1
    assert await conversation(bus, main) == before and len(before) >= 4
    assert (await holon.work.get(done[0])).report.text == "Did chore 0"
    assert (await holon.work.why(item)).item.wait.resource == "deploy:a"
    assert any("was dropped" in line.text for line in await holon.history.transcript("main"))
    for order in ("asc", "desc"):
        page = await holon.history.events("main", order=order)
        assert [e.type for e in page.events].count("trace_dropped") == 1 and not page.has_older
    for agent in ("main", None):
        resumed = holon.history.follow(agent, 200_001)
        assert (await anext(resumed)).type == "trace_dropped"
        await resumed.aclose()

    await main.reply(text="Read.")
    await main.send(inputs.CloseWork(work_item_id=item, state="cancelled"))
    await store.sweep(days=92)
    copies = await bus.connection.subjects(
        retained_copies.STREAM, retained_copies.commit("main", "open", "*")
    )
    assert {retained_copies.seq_of(copy) for copy in copies} == set(await conversation(bus, main))


@pytest.mark.parametrize("limits", [{}, {"trace_days": 10_000, "trace_max_mb": 0.001}])
async def test_operators_messages_and_briefs_outlive_the_trace(store, limits):
    main, history = await store.agent(), Client(store.bus).history
    await store.limit(**limits)

    async def spoken(**options):
        page = await history.events("main", limit=1000, types=["message_admitted"], **options)
        return [
            (e.event_seq, e.payload) for e in page.events if e.provenance["origin"] == "operator"
        ]

    for turn in range(2):
        for n in range(3):
            await main.say(f"Question {turn}.{n}" + " long" * 60_000 * (n == 1))
            await main.reply(text=f"Answer {turn}.{n}")
        item = await finish(main, f"chore {turn}")
        if not turn:
            await store.sweep(days=92)
    briefs, messages = await history.briefs("main"), await spoken()
    for _ in range(3):  # Unused blobs go at the second search.
        await Retention(store.bus, grace=0).sweep(now() + timedelta(days=400))
        await store.sweep(days=400)
    assert (await store.state(layout.JOURNAL))["messages"] == 1
    assert await history.briefs("main") == briefs and len(briefs) == 8
    assert await history.briefs("main", limit=2, cursor=briefs[3].id) == briefs[4:6]
    assert await spoken() == messages == (await spoken(order="asc"))[::-1]
    assert not (await history.events("main", types=["call_started"])).events

    lines, cursor = [], None
    while page := await history.transcript("main", limit=3, cursor=cursor):
        lines, cursor = page + lines, page[0].id
    said = [line.text[:12] for line in lines if line.text.startswith(("Question", "Answer"))]
    assert said == [f"{w} {t}.{n}" for t in "01" for n in "012" for w in ("Question", "Answer")]

    stretches = JournalRanges(store.bus)
    shown = [e async for one in stretches.backwards("main", None) for e in one.commit.events]
    assert [e.brief for e in shown if e.type == "brief_posted"] == briefs
    first = await Client(store.bus).work.get(briefs[4].work_item_id)
    shown = [e async for one in stretches.of_item(first, None) for e in one.commit.events]
    assert [e.brief for e in shown if e.type == "brief_posted"] == [briefs[4]] and first.id != item


async def test_deleting_an_agent_removes_what_was_kept_of_its_conversation(store):
    other = await store.agent("other")
    await other.say("A question")
    await other.reply(text="An answer")
    await store.sweep(days=92)
    assert await store.bus.connection.subjects(
        retained_copies.STREAM, retained_copies.excerpt("other", "*")
    )
    await other.send(inputs.ControlAgent(action="delete"))
    assert not await store.bus.connection.subjects(retained_copies.STREAM, ">")


async def test_the_size_cap_drops_the_oldest_trace_and_no_more(store):
    main = await store.agent()
    for n in range(8):
        await finish(main, f"{n} " + "x" * 5000)
    whole = await store.state(layout.JOURNAL)
    await store.limit(trace_max_mb=whole["bytes"] / 2e6)
    await store.sweep(minutes=2)
    assert 0.3 < (await store.state(layout.JOURNAL))["bytes"] / whole["bytes"] <= 0.5
    assert "Did 7" in (await Client(store.bus).history.briefs("main"))[0].text


async def test_a_pass_that_dies_at_any_write_loses_nothing(store, monkeypatch, caplog):
    bus, main = store.bus, await store.agent()
    await main.open_item("Watch the deploy", SLEEP)
    await store.limit(trace_days=1)
    request = bus.connection.request
    for fatal in itertools.count():
        await main.say(f"Question {fatal}")
        await main.reply(text="Answer")
        before, writes = await conversation(bus, main), itertools.count()

        async def dying(subject, *args, fatal=fatal, writes=writes, **options):
            answer = await request(subject, *args, **options)
            if subject.startswith(("$KV", "$JS.API.STREAM.PURGE")) and next(writes) == fatal:
                raise Unreachable
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(bus.connection, "request", dying)
            await Retention(bus).sweep(now() + timedelta(days=6))
        assert await conversation(bus, main) == before
        await store.sweep(days=6)
        assert (await store.state(layout.JOURNAL))["messages"] == 1
        assert await conversation(bus, main) == before
        if next(writes) <= fatal:
            break
    assert fatal >= 5
    caplog.get_records("call").clear()


async def test_a_sweep_waits_for_a_backup_and_an_idle_sweep_is_cheap(store):
    for n in range(10):
        await (await store.agent(f"a{n}")).open_item("Sleep", SLEEP)
    await store.bus.change_shared_config(held_until=now() + timedelta(days=36_500))
    whole, sweep = await store.state(layout.JOURNAL), asyncio.create_task(store.sweep(days=92))
    assert not (await asyncio.wait([sweep], timeout=0.3))[0]
    assert await store.state(layout.JOURNAL) == whole
    await store.bus.change_shared_config(held_until=None)
    await sweep
    assert (await store.state(layout.JOURNAL))["messages"] == 10
    await store.sweep(days=92)
    sent = store.bus.connection.nats.stats["out_msgs"]
    await store.sweep(days=92)
    assert store.bus.connection.nats.stats["out_msgs"] - sent < 12


async def test_ended_records_and_their_markers_are_dropped_unless_work_refers_to_them(store):
    bus, main = store.bus, await store.agent()
    item = await finish(main, "a build", call("ExecCommand", cmd="make"))
    await main.say("Look around")
    await main.reply(call("ExecCommand", cmd="ls"), call("CreateTimer", summary="x", after_ms=9000))
    await main.command_ends(*main.state.tasks)
    await main.reply(call("CancelTimer", timer_id=next(iter(main.state.timers))))
    await main.reply(call("CreateTimer", summary="stays", after_ms=10**9))
    await main.reply(text="Done.")
    await main.open_item("Watch", SLEEP)
    for resource in ("deploy:a", "deploy:unfollowed"):
        await bus.routes.link(ResourceLink(alias=f"{resource}-commit", resource=resource), 1)
    assert len(await bus.tasks.all()) == len(await bus.timers.all()) == 2

    await store.sweep(days=92)
    evidence = (await bus.work_items.get(f"main.{item}")).report.task_ids
    assert [(t.id, t.cmd) for t in await bus.tasks.under("main")] == [(*evidence, "make")]
    assert [timer.summary for timer in await bus.timers.under("main")] == ["stays"]
    assert (await bus.routes.followers("deploy:a-commit")).links
    assert not (await bus.routes.followers("deploy:unfollowed-commit")).links
    assert (await store.state("KV_tasks"))["messages"] == 1


async def test_only_an_agents_current_alarm_stays_in_the_queue(store):
    async def alarms():
        found = await store.bus.connection.scan(layout.TIMERS, layout.TIMERS_SUBJECT)
        return [await store.bus.codec.decode(Alarm, one.data) for one in found]

    main, other = await store.agent(), await store.agent("other")
    for clerk, days in ((other, 9), (main, 30), (main, 20), (main, 10)):
        schedule = inputs.Schedule(duration_ms=days * 86_400_000)
        await clerk.send(inputs.SetTimer(summary="Look", schedule=schedule))
    current = [Alarm(agent_id=one.state.agent_id, at=one.state.alarm) for one in (other, main)]
    await store.bus.store(layout.TIMERS_SUBJECT, current[1], "the same deadline, set again")
    assert len(await alarms()) == 5
    await store.sweep()
    assert await alarms() == current


async def routed(bus):
    routing = asyncio.create_task(event_router.route_events(bus))

    async def drained():
        return await Client(bus).internal.events.routed() == await bus.events_end()

    await eventually(drained)
    routing.cancel()
    await asyncio.wait([routing])


async def test_events_are_dropped_only_once_routed_and_not_needed_by_open_work(store):
    bus, main = store.bus, await store.agent()
    holon = Client(bus)
    await store.limit(event_max_count=10)

    async def publish(count):
        await asyncio.gather(*(holon.events.publish(f"noise:{n}") for n in range(count)))

    await main.open_item("Sleeps for months", SLEEP)
    sent = await holon.events.publish("deploy:a", data="the payload")
    await publish(29)
    busy = await main.open_item("Has yet to say what it waits for")
    await publish(30)
    await store.sweep()
    assert (await store.state(layout.EVENTS))["messages"] == 60, "not routed"
    await routed(bus)
    await store.sweep()
    assert (await store.state(layout.EVENTS))["messages"] == 60, "its input is not admitted"
    await bus.connection.api(f"STREAM.PURGE.{layout.INBOX}")
    await store.sweep()
    assert (await store.state(layout.EVENTS))["first_seq"] == 31
    assert busy in (await holon.internal.health.disks())[0].warning

    await main.reply(call("WaitFor", wake="external", resource="deploy:b", reason="news"))
    await store.sweep()
    assert (await store.state(layout.EVENTS))["messages"] == len(await holon.events.list()) == 9
    assert (await store.state(layout.INDEX))["messages"] < 40
    assert not (await holon.internal.health.disks())[0].warning
    assert (
        "the payload"
        in (
            await bus_lookups.event(bus, main.state, EventLookup(seq=sent.seq, path="", offset=0))
        ).text
    )
    with pytest.raises(HolonError, match="was dropped"):
        await holon.events.get(5)
    await store.sweep(days=31)
    assert (await store.state(layout.EVENTS))["messages"] == 0
    assert (await store.state(layout.INDEX))["messages"] == 0


async def test_an_early_event_stays_until_its_route_has_been_added(store, monkeypatch):
    bus, main = store.bus, await store.agent()
    await store.limit(event_max_count=10)
    await main.open_item("Has yet to say what it waits for")
    for resource in ("deploy:a", *(f"noise:{n}" for n in range(20))):
        await Client(bus).events.publish(resource)
    await routed(bus)
    add = bus.routes.add

    async def add_after_a_pass(*args):
        await store.sweep()
        await add(*args)

    monkeypatch.setattr(bus.routes, "add", add_after_a_pass)
    await main.reply(SLEEP)
    assert await bus.connection.last(layout.INBOX, layout.inbox("main", "events"))
    await bus.connection.api(f"STREAM.PURGE.{layout.INBOX}")
    await store.sweep()
    assert (await store.state(layout.EVENTS))["messages"] == 9


async def test_blobs_count_towards_the_event_limit_and_are_dropped_after_their_events(store):
    events = Client(store.bus).events
    await store.limit(event_max_mb=1.5)
    for n in range(8):
        last = await events.publish("big", data=str(n) * 300_000)
    await routed(store.bus)
    for _ in range(4):
        await store.sweep()
    assert (await store.state(layout.EVENTS))["messages"] == 4
    assert (await store.state(blobs.STREAM))["bytes"] < 1.5e6
    assert (await events.get(last.seq)).data == "7" * 300_000


async def exists(bus, name):
    try:
        return bool(await bus.codec.get_blob(name))
    except Undecodable:
        return False


async def test_a_blob_stays_while_anything_refers_to_it(store):
    bus, main = store.bus, await store.agent()

    async def attached(text):
        blob = await bus.codec.put_blob(text.encode())
        return [{"name": "a", "media_type": "text/plain", "size": 1, "blob": blob}], blob

    (in_spill, first), (in_inbox, second) = await attached("one"), await attached("two")
    await main.say("x" * 300_000, attachments=in_spill)
    await bus.connection.api(f"STREAM.PURGE.{layout.JOBS}")
    await bus.send("main", main.arrival(inputs.Say(text="hi", attachments=in_inbox)).content)
    unused = await bus.codec.put_blob(b"unused")
    await bus.connection.append(blobs.CHUNKS + "halfwritten", b"x")
    await store.sweep(days=92)
    assert await exists(bus, unused), "its writer may be about to refer to it"
    await main.reply(text="Seen.")
    for _ in range(3):
        await store.sweep(days=92)
    assert [await exists(bus, name) for name in (first, second, unused)] == [True, True, False]
    assert not await bus.connection.last(blobs.STREAM, blobs.CHUNKS + "halfwritten")
    assert await conversation(bus, main)


async def test_a_blob_that_is_put_again_while_it_is_collected_survives(store, monkeypatch):
    """The writer comes before each of the collector's requests in turn."""
    bus = store.bus
    request = bus.connection.request
    for moment in range(4):
        data = b"prompt %d" % moment
        name = await Codec(bus.connection).put_blob(data)
        entry = await bus.connection.last(blobs.STREAM, blobs.ENTRIES + ">")
        requests = itertools.count()

        async def raced(*args, moment=moment, data=data, requests=requests, **options):
            if next(requests) == moment:
                await Codec(bus.connection).put_blob(data)
            return await request(*args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(bus.connection, "request", raced)
            await blobs.collect(bus.connection, entry)
        assert await exists(bus, name) == (moment < 3), "the last has no writer"


async def test_a_worker_that_has_a_collected_blob_cached_stores_it_again(store):
    archive = CommitCache(store.bus)
    name = await archive.put(b"system prompt")
    await store.sweep()
    await store.sweep()
    assert not await exists(store.bus, name)
    store.bus.codec._renewed.clear()  # As it is long before the grace has passed.
    await archive.renew(name)
    assert await exists(store.bus, name)


@pytest.mark.long
@pytest.mark.parametrize("store", ["cluster"], indirect=True)
@pytest.mark.parametrize(
    "story",
    [
        test_old_trace_goes_but_an_old_open_item_keeps_its_conversation,
        test_a_blob_stays_while_anything_refers_to_it,
    ],
)
async def test_retention_works_on_a_cluster(store, story):
    await story(store)


async def test_short_retention_spares_a_blob_for_as_long_as_its_writer_counts_on_it(store):
    await store.limit(trace_days=1e-12)
    codec, retention = store.bus.codec, Retention(store.bus)
    await codec.put_blob(b"a system prompt")
    for _ in range(3):
        await retention.sweep(now())
    assert await codec.get_blob(await codec.put_blob(b"a system prompt")) == b"a system prompt"
