"""Cards for hosts, and the welcome page's offer of package indexes."""

import pytest
from playwright.async_api import expect

from holon_bus.local.config_files import load_settings, unset_setting
from support.packages import WHEEL, point_tools_at
from support.scripted_model import call, say
from support.site import Site
from support.waiting import eventually


@pytest.mark.needs("curl")
async def test_a_host_is_allowed_for_all_agents(shared, client, agent, browser):
    with Site() as site:
        fetch = call("ExecCommand", cmd=f"curl -s {site.url}", yield_time_ms=60_000)
        shared.model.script = lambda request: say("OK.") if request.calls else fetch
        await client.agents.prompt(agent, "Fetch")
        [ask] = await eventually(lambda: client.asks.list(agent))
        page = await browser.signed_in(shared, f"/agents/{agent}")
        card = page.locator(f"#{ask.id}")
        await expect(card).to_contain_text(f"{site.host} for all agents")
        await expect(card).not_to_contain_text("ExecCommand")
        await expect(page.locator("article.note", has_text=site.host)).to_have_count(1)
        await card.get_by_role("button", name="For all agents").click()
        await eventually(lambda: site.requests)
        assert load_settings(shared.home).network.allow_hosts == (site.host,)
        unset_setting(shared.home, "network.allow_hosts")


@pytest.mark.long
async def test_the_welcome_page_offers_the_index_and_then_its_files(unstarted, browser):
    with Site() as index, Site() as files:
        index.put("/simple/pip/", f'<a href="{files.url}/{WHEEL}">it</a>')
        point_tools_at(unstarted.env, index)
        page = await browser.signed_in(unstarted.start())
        await page.goto(f"{unstarted.url}/welcome?provider=hosts")
        for allowed, site in (((), index), ((index.host,), files)):
            await expect(page.locator("code", has_text=site.host)).to_be_visible(timeout=60_000)
            assert load_settings(unstarted.home).network.allow_hosts == allowed
            await page.get_by_role("button", name="Allow for all agents").click()
        await expect(page.get_by_role("button", name="Start")).to_be_visible(timeout=60_000)
        assert load_settings(unstarted.home).network.allow_hosts == (index.host, files.host)
