"""The sample backup of format 2 restores whole, and its work can be finished."""

import asyncio
import hashlib

from holon_bus.backup import restore
from holon_bus.backup.archive import open_archive
from holon_bus.client import Client
from holon_bus.local.config_files import set_setting
from holon_bus.transport import layout
from release import format_2_sample as sample
from support import watch


def test_the_sample_is_the_one_that_was_released():
    """A regenerated sample would pass the other tests even if compatibility were broken."""
    assert hashlib.sha256(sample.FILE.read_bytes()).hexdigest().startswith("1da1bc4fa0ca7ca2")


def test_the_sample_is_a_whole_backup_of_format_2():
    with open_archive(sample.FILE) as archive:
        restore.check(archive)
        assert (archive.manifest.record_format, archive.manifest.keys) == (2, False)
        assert archive.manifest.agents == ("builder", "guest", "main")


async def test_all_that_it_holds_is_restored_and_its_work_goes_on(unstarted):
    system = unstarted
    system.model.script = sample.model
    for age in ("changes_days", "trace_days", "output_days"):  # The sample only gets older.
        set_setting(system.home, f"storage.{age}", 100_000)
    await asyncio.to_thread(system.cli, "restore", sample.FILE, "--keep", "all")
    await asyncio.to_thread(system.start)
    async with Client.connect(system.bus_url) as holon:
        with open_archive(sample.FILE) as archive:
            commits = list(archive.messages(layout.JOURNAL))
        heads = {commit.subject: commit.seq for commit in commits}  # These lose their claims.
        for commit in commits:
            entry = await holon.bus.journal.at(commit.seq)
            stored = await holon.bus.connection.at(layout.JOURNAL, commit.seq)
            assert layout.journal(entry.commit.agent_id) == commit.subject
            assert stored.data == commit.data or commit.seq in heads.values()

        (channel,) = await holon.channels.list()
        assert (channel.kind, [one.token for one in channel.pairings]) == ("telegram", ["ana"])
        await holon.channels.remove(channel.name)  # Its server is long gone.
        policy = await holon.agents.policy("builder")
        assert (policy.concurrent_items, policy.limits.memory_mb) == (3, 4096)
        assert (policy.allow_hosts, policy.pass_env) == (("docs.example.org",), ("DATABASE_URL",))
        (timer,) = await holon.timers.list("builder")
        assert (timer.summary, timer.status) == ("Leap day", "active")
        await watch.brief(holon, "guest", "The engine is here.")
        assert (await holon.bus.engine("small")).command == ("python3", "-c", sample.ENGINE)
        assert await holon.bus.connection.subjects("KV_applied", ">")

        items = {item.objective: item for item in await holon.work.list("builder")}
        edited = items[sample.EDITED]
        assert "ONCE-MORE" in edited.report.text
        assert items[sample.AFTER].after == (items[sample.WAITING].id,)
        assert len((await holon.bus.journal.load("builder")).state.turns) == 2
        assert system.model.requests == []

        await holon.agents.resume()
        assert "+first" in (await holon.work.changes(edited.id)).patch
        plan = system.home.agent_home("builder") / "plan.txt"
        assert plan.read_text() == "first\n"
        await holon.events.publish("deploy:staging", type="went-live")
        await holon.events.publish("ticket:7")
        for objective in (*sample.IN_TURN, sample.WAITING, sample.AFTER):
            assert (await watch.item_in(holon, items[objective].id, "done")).state == "completed"
        await watch.brief(holon, "builder", "Handle ticket:7", "result")
        await holon.work.undo(edited.id)
        assert not plan.exists()
