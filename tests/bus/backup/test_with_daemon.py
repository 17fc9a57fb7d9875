"""A backup of a busy Holon, restored and finished in another home."""

import asyncio
import os
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import psutil
import pytest

from holon.domain.policy import Policy, Rule
from holon.domain.records import HolonError
from holon.engine.inputs import Schedule
from holon_bus.client import Client
from holon_bus.local.config_files import set_profile
from holon_bus.local.daemon_endpoint import is_locked
from support import watch
from support.scripted_model import call, say
from support.system import System
from support.waiting import eventually

KEY = "sk-a-key-that-must-stay-at-home"


def model(request):
    def objective(word):
        return f"Goal-{word}" in request.text

    done = [call("CompleteWorkItem", report=f"Last told: {request.last}")]
    if "Unread words" in request.last:
        return say("Heard: Unread words")
    if objective("command"):
        cmd = "echo ran >> command; until test -e never; do sleep 0.1; done"
        return done if request.calls else call("ExecCommand", cmd=cmd, yield_time_ms=99000)
    if objective("approval"):
        if "exit status 0" in request.last:
            return done
        wait = call("WaitFor", wake="operator_input", reason="approval")
        return wait if request.calls else call("ExecCommand", cmd="echo ran >> approved")
    if objective("follow"):
        wait = call("WaitFor", wake="external", resource="deploy:one", reason="a deploy")
        return done if request.calls else wait
    if objective("busy"):
        if "Enough" in request.text:
            return done
        return call("ExecCommand", cmd="echo x >> busy-runs")
    return done if objective("subscribed") else say(f"Heard: {request.last}")


@pytest.fixture
def second(holon, tmp_path):
    """Another home, which has settings of its own for the same model."""
    (tmp_path / "second").mkdir()
    with System(tmp_path / "second", holon.model) as system:
        yield system


def contents(file):
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.long
async def test_a_busy_system_is_restored_and_finished_elsewhere(holon, client, second, tmp_path):
    holon.model.script, work, file = model, holon.work, tmp_path / "holon.backup"
    set_profile(holon.home, "spare", KEY)
    for name in ("command", "approval", "follow", "busy", "subscribed"):
        await client.agents.create(name)
    ask_first = Policy(rules=(Rule(tool="ExecCommand", action="ask"),))
    await client.agents.set_policy("approval", ask_first)
    items = {
        name: await watch.open_item(client, name, f"Goal-{name}", work)
        for name in ("command", "approval", "follow")
    }
    await client.subscriptions.add("subscribed", "ticket:*", open_work_item="Goal-subscribed")
    await client.events.publish("ticket:old", id="old")
    await watch.only_item(client, "subscribed", "done")
    evidence = await client.tasks.run(
        "main", "evidence", f"printf 'proof {KEY[:9]}'; echo {KEY[9:]}"
    )
    await watch.brief(client, "main", "proof")
    notes = holon.home.path / "agents" / "main" / "notes"
    (notes / "kept.md").write_text("A note.")
    await client.agents.attach_workspace("main", str(notes))
    server = await client.tasks.run("main", "server", "sleep 600")
    timer = await client.timers.create("main", "yearly", Schedule(duration_ms=10**9))
    source = await client.sources.add("ci", "webhook")
    await eventually((work / "command").exists)
    await watch.item_in(client, items["follow"], "waiting")
    (approval,) = await eventually(client.asks.list)
    items["busy"] = await watch.open_item(client, "busy", "Goal-busy", work)
    await eventually((work / "busy-runs").exists)

    await client.agents.control("subscribed", "stop")
    await client.agents.prompt("subscribed", "Unread words")
    made = await asyncio.to_thread(holon.json, "backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and made["bytes"] == file.stat().st_size
    assert made["set_again"] == ['source ci {"kind":"webhook"}']
    for secret in (KEY, holon.token, source.secret):
        assert secret.encode() not in contents(file)
    assert (await client.bus.shared_config()).held_until is None
    await client.agents.prompt("busy", "Enough", work_item_id=items["busy"])
    await watch.item_in(client, items["busy"], "done")
    await asyncio.to_thread(holon.stop)
    busy_runs, model_calls = (work / "busy-runs").read_text(), len(holon.model.requests)

    restored = second.cli("restore", file)
    assert "may be done again" in restored.stderr and str(work) in restored.stdout
    assert f"outcome unknown: run_command {server.id}" in restored.stdout
    assert "already holds data" in second.cli("restore", file, check=False).stderr
    await asyncio.to_thread(second.start)
    async with Client.connect(second.bus_url) as new:
        for name in ("command", "busy", "main"):
            await watch.agent_in(new, name, "parked")
        assert (await new.tasks.get(server.id)).status == "interrupted"
        late = await new.tasks.run("follow", "late", f"touch {work}/late")
        assert (await new.tasks.output(evidence.id)).text.startswith("proof [secret]")
        (workspace,) = await new.agents.workspaces("main")
        assert workspace.path == str(second.home.path / "agents" / "main" / "notes")
        assert (second.home.path / "agents/main/notes/kept.md").read_text() == "A note."
        assert (await new.timers.get(timer.id)).next_fire_at == timer.next_fire_at
        assert any("may be done again" in ask.text for ask in await new.asks.list())
        await new.agents.prompt("busy", "Enough", work_item_id=items["busy"])
        assert len(holon.model.requests) == model_calls and not (work / "late").exists()

        await asyncio.to_thread(second.cli, "resume")

        async def has_no_call_to_resume():
            return not any("may be done again" in ask.text for ask in await new.asks.list())

        await eventually(has_no_call_to_resume)
        await new.asks.approve(approval.id)
        await new.agents.control("subscribed", "start")
        await new.events.publish("deploy:one")
        assert (await new.events.publish("ticket:old", id="old")).duplicate
        await new.events.publish("ticket:new")
        reports = {
            name: (await watch.item_in(new, item, "done")).report.text
            for name, item in items.items()
        }
        await watch.brief(new, "subscribed", "Unread words")
        await eventually(lambda: _count(new.work.list("subscribed"), 2))
        assert (await new.tasks.output(late.id, wait_ms=30_000)).status == "completed"
    assert "outcome is unknown" in reports["command"] and "restored" in reports["follow"]
    assert (work / "command").read_text() == (work / "approved").read_text() == "ran\n"
    assert (work / "busy-runs").read_text() == busy_runs


async def _count(listing, wanted):
    return len(await listing) == wanted


@pytest.mark.long
async def test_a_stopped_home_is_backed_up_with_its_keys(holon, second, tmp_path):
    set_profile(holon.home, "spare", KEY)
    token, file = holon.token, tmp_path / "holon.backup"
    async with Client.connect(holon.bus_url) as client:
        source = await client.sources.add("ci", "webhook")
        await client.agents.prompt("main", "Hello")
        await watch.brief(client, "main", "OK.")
        await client.timers.create("main", "soon", Schedule(interval_ms=1000))
    await asyncio.to_thread(holon.stop)
    await asyncio.to_thread(holon.cli, "backup", file, "--keys")
    assert "--force" in holon.cli("backup", file, check=False).stderr
    assert not holon.json("daemon", "status", check=False)["running"]

    (second.home.path / "config.json").unlink()
    # What a restore leaves that was killed as it moved the last things into place.
    for left in ("restoring/bus", "agents/main/half"):
        (second.home.path / left).mkdir(parents=True)
    assert "has not finished" in second.cli("daemon", "start", check=False).stderr
    assert second.json("restore", file, "--keep", "all")["kept"] == []
    assert not (second.home.path / "agents/main/half").exists()
    for name in ("config.json", "credentials.json"):
        assert (second.home.path / name).read_text() == (holon.home.path / name).read_text()
    await asyncio.to_thread(second.start)
    assert second.token == token
    async with Client.connect(second.bus_url) as new:
        assert await new.internal.sources.get("ci") == source
        fired = (await new.timers.list("main"))[0].fire_count

        async def fires_again():
            return (await new.timers.list("main"))[0].fire_count > fired + 1

        await eventually(fires_again)


@pytest.mark.long
async def test_what_was_revoked_since_the_backup_stays_revoked(holon, client, second, tmp_path):
    file, old_token = tmp_path / "holon.backup", holon.token
    gone, trusted = [await client.tokens.create(name, "operator") for name in ("gone", "trusted")]
    await client.tokens.revoke((await client.tokens.create("earlier", "viewer")).name)
    callback = await client.internal.callbacks.token("main")
    await client.sources.add("leaked", "webhook")
    source = await client.sources.add("ci", "webhook")
    for name in ("old", "team"):
        await client.channels.add(name, "telegram", api_url=f"{holon.url}/nowhere")
    await asyncio.to_thread(holon.cli, "notify", "add", "--name", "chat", f"{holon.url}/nowhere")
    await asyncio.to_thread(holon.cli, "backup", file, "--keys")
    await client.tokens.revoke("gone")
    await asyncio.to_thread(holon.stop)

    revoked = {"token:operator", "token:gone", "callback:main", "source:leaked", "notify:chat"}
    revoked.add("channel:old")
    kept = {"token:trusted", "source:ci", "channel:team"}
    held = second.json("restore", file, "--check")["credentials"]
    assert set(held) == revoked | kept
    assert "token:trusted" in second.cli("restore", file, "--keep", "typo", check=False).stderr
    report = second.json("restore", file, *(f"--keep={name}" for name in kept))
    assert {one["name"] for one in report["left_out"]} == revoked
    await asyncio.to_thread(second.start)
    async with httpx.AsyncClient(base_url=second.url, trust_env=False) as http:
        for token, status in ((gone.token, 401), (old_token, 401), (trusted.token, 200)):
            answer = await http.get("/api/sources", headers={"Authorization": f"Bearer {token}"})
            assert answer.status_code == status
    async with Client.connect(second.bus_url) as new:
        assert await new.internal.sources.all() == [source]
        assert await new.internal.targets.all() == []
        assert [channel.name for channel in await new.channels.list()] == ["team"]
        with pytest.raises(HolonError):
            await new.internal.callbacks.owner(callback)

        async def is_told():
            return any("source:leaked" in ask.text for ask in await new.asks.list())

        await eventually(is_told)


@pytest.fixture
def system(tmp_path):
    with System(tmp_path) as system:
        yield system


async def kill_when(system, half_way, *args):
    """Returns once the servers that the command started have gone too."""
    command = [sys.executable, "-m", "holon_gateways.cli", *map(str, args)]
    with subprocess.Popen(command, env=system.env, stdin=subprocess.DEVNULL) as process:
        try:
            await eventually(half_way)
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert process.returncode == -9 and started

    def is_gone(child):
        try:
            return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(lambda: all(map(is_gone, started)) and not is_locked(system.home))


@pytest.mark.long
async def test_a_killed_restore_and_a_killed_backup_are_run_again(system, tmp_path):
    first, file = Path(__file__).with_name("format-1.backup"), tmp_path / "holon.backup"
    home = system.home.path
    await kill_when(system, (home / "restoring/bus/jetstream").exists, "restore", first)
    assert "has not finished" in system.cli("backup", file, check=False).stderr
    system.cli("restore", first)

    (home / "agents/main/large").write_bytes(os.urandom(20_000_000))
    file.write_bytes(b"the one before")

    def is_writing():
        return any(draft.stat().st_size for draft in tmp_path.glob(".holon-*"))

    await kill_when(system, is_writing, "backup", file, "--force")
    assert file.read_bytes() == b"the one before"
    assert system.json("backup", file, "--force")["agents"] == ["main"]
