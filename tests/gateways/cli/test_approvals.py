"""Approvals on the command line: for all agents, and on the spot in `holon run`."""

import json
import signal

import pytest

from holon.domain.records import HolonError
from holon_bus.local.config_files import load_settings, set_setting, unset_setting
from holon_gateways.cli.output import CommandError
from support.needs import require
from support.scripted_model import call, say
from support.site import Site
from support.waiting import eventually


@pytest.fixture
def site(shared):
    """The model connects to it once, and repeats what it got."""
    require("curl")
    with Site() as site:
        fetch = call(
            "ExecCommand", cmd=f"curl -s {site.put('/', 'the-page')}", yield_time_ms=60_000
        )
        shared.model.script = lambda request: say(f"Got {request.last}") if request.calls else fetch
        yield site
        unset_setting(shared.home, "network.allow_hosts")


async def asks_for(client, site, count=1):
    async def found():
        asks = [ask for ask in await client.asks.list() if site.host in ask.hosts]
        return len(asks) == count and asks

    return await eventually(found)


@pytest.mark.parametrize("way", ["approval", "file"])
async def test_a_host_for_all_agents_approves_every_ask_for_it(sh, shared, client, site, way):
    set_setting(shared.home, "network.allow_hosts", ["kept.example"])
    for _ in range(2):
        assert sh.json("run Fetch")["final_status"] == "waiting"
    first, second = await asks_for(client, site, 2)
    assert f"holon approve {first.id} --all-agents" in sh("inbox")
    if way == "approval":
        assert sh.json("approve --all-agents", first.id)["decided_by"] != "policy"
        assert load_settings(shared.home).network.allow_hosts == ("kept.example", site.host)
    else:
        set_setting(shared.home, "network.allow_hosts", [site.host])
    await eventually(lambda: len(site.requests) == 2)
    assert (await client.asks.get(second.id)).status == "approved"


async def test_a_damaged_settings_file_leaves_the_ask_open(sh, shared, client, site):
    ask_id, file = sh.json("run Fetch")["ask_id"], shared.home.path / "config.json"
    before = file.read_text()
    file.write_text("{")
    try:
        with pytest.raises(HolonError, match=r"config\.json"):
            await client.asks.approve(ask_id, all_agents=True)
        assert file.read_text() == "{"
    finally:
        file.write_text(before)
    assert (await client.asks.deny(ask_id)).status == "denied"


async def test_only_an_ask_for_hosts_can_be_approved_for_all_agents(sh, shared, client):
    path = call("RequestAccess", path=str(shared.user_home), reason="To look.")
    shared.model.script = lambda request: say("OK.") if request.calls else path
    ask_id = sh.json("run Look")["ask_id"]
    with pytest.raises(HolonError) as refused:
        await client.asks.approve(ask_id, all_agents=True)
    assert refused.value.code == "invalid" and (await client.asks.deny(ask_id)).status == "denied"


@pytest.mark.long
async def test_approving_a_replaced_ask_names_its_replacement(sh, shared, client, site):
    with Site() as other:
        cmd = f"curl {site.url} & until [ -e more ]; do sleep .05; done; rm more; curl {other.url}"
        shared.model.script = lambda r: say("OK.") if r.calls else call("ExecCommand", cmd=cmd)
        old = sh.json("run Fetch")["ask_id"]
        (shared.work / "more").touch()
        [new] = await asks_for(client, other)
        for flags in ("", "--all-agents"):
            with pytest.raises(CommandError, match=new.id):
                sh(f"approve {old} {flags}")
        assert load_settings(shared.home).network.allow_hosts == () and not site.requests
        await client.asks.deny(new.id)


@pytest.mark.parametrize(("answer", "piped"), [("y", None), ("E", "Fetch"), ("no too far", None)])
def test_run_asks_on_the_terminal_and_continues(shared, terminal, site, answer, piped):
    run = terminal(shared, "run", "-" if piped else "Fetch", piped=piped)
    run.reply("[y/a/e/n]", "maybe")
    assert b"temporary agent" in run.screen
    run.screen = b""
    run.reply("[y/a/e/n]", answer)
    assert run.finish() == 0
    assert len(site.requests) == (answer != "no too far")
    assert load_settings(shared.home).network.allow_hosts == (site.host,) * (answer == "E")
    assert ("too far" if answer == "no too far" else "the-page") in shared.model.requests[-1].text


async def test_always_goes_into_a_named_agents_policy(shared, client, agent, terminal, site):
    run = terminal(shared, "run", "Fetch", "--agent", agent)
    run.reply("[y/a/e/n]", "a")
    assert run.finish() == 0 and b"temporary" not in run.screen
    assert (await client.agents.policy(agent)).allow_hosts == (site.host,)


async def test_deciding_an_ask_elsewhere_ends_the_terminal_prompt(shared, client, terminal, site):
    run = terminal(shared, "run", "Fetch")
    run.wait_for("[y/a/e/n]")
    await client.asks.approve((await asks_for(client, site))[0].id)
    assert run.finish() == 0 and b"was approved" in run.screen and b"the-page" in run.screen


@pytest.mark.parametrize("key", ["ctrl-c", "ctrl-d"])
async def test_ctrl_c_or_ctrl_d_leaves_the_approval_prompt(shared, client, terminal, site, key):
    run = terminal(shared, "run", "Fetch")
    run.wait_for("[y/a/e/n]")
    [ask] = await asks_for(client, site)
    run.process.send_signal(signal.SIGINT) if key == "ctrl-c" else run.type("\x04")
    assert run.finish() == (130 if key == "ctrl-c" else 0) and not site.requests
    if key == "ctrl-d":
        assert f"holon approve {ask.id}".encode() in run.screen
        await client.asks.deny(ask.id)


@pytest.mark.long
async def test_run_asks_for_a_childs_approval_or_waits(shared, client, terminal, site):
    def script(request):
        if "Delegate" not in request.text:
            fetch = call("ExecCommand", cmd=f"curl -s {site.url}", yield_time_ms=60_000)
            return call("CompleteWorkItem", report="Fetched.") if request.calls else fetch
        wait = call("WaitFor", wake="task_result", reason="the child")
        steps = [call("SpawnAgent", initial_message="Get the page"), wait]
        return steps[len(request.calls)] if len(request.calls) < 2 else say("All done.")

    shared.model.script = script
    run = terminal(shared, "run", "Delegate")
    run.reply("[y/a/e/n]", "y")
    assert run.finish() == 0 and b"All done." in run.screen

    run = terminal(shared, "run", "Delegate", "--json")
    assert run.finish() == 0
    result = json.loads(run.screen[run.screen.rindex(b"{") :])
    [ask] = await asks_for(client, site)
    assert (result["final_status"], result["ask_id"]) == ("waiting", ask.id)
    await client.agents.control(result["agent_id"], "delete")
