"""An ask for hosts in the terminal workbench."""

import pytest

from holon_bus.local.config_files import load_settings, unset_setting
from support.scripted_model import call, say
from support.site import Site
from support.waiting import eventually


@pytest.mark.parametrize("way", ["bus", "gateway"])
@pytest.mark.needs("curl")
async def test_a_host_is_allowed_for_every_agent(
    shared, client, agent, no_approvals, workbench, way
):
    with Site() as site:
        fetch = call("ExecCommand", cmd=f"curl -s {site.url}", yield_time_ms=60_000)
        shared.model.script = lambda request: say("OK.") if request.calls else fetch
        async with workbench(way, agent) as user:
            await client.agents.prompt(agent, "Fetch")
            await user.sees(f"Asks to connect to {site.host}", "inbox (")
            # The count may be of other tests' entries, and the inbox opens on what it has by then.
            await eventually(lambda: any(ask.hosts for ask in user.app.session.asks.values()))
            await user.presses("ctrl+o")
            await user.sees("E every agent")
            await user.presses("E")
            await eventually(lambda: site.requests)
        assert load_settings(shared.home).network.allow_hosts == (site.host,)
        unset_setting(shared.home, "network.allow_hosts")
