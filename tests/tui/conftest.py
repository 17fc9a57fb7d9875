import contextlib
import functools

import pytest
from textual.events import Key, Paste

from holon_gateways.tui.app import Workbench
from holon_gateways.tui.link import BusLink, GatewayLink
from support.waiting import eventually


class User:
    """Someone at the workbench, who has only the keyboard and what is on the screen."""

    def __init__(self, pilot):
        self.app, self._pilot = pilot.app, pilot

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.strips)

    async def sees(self, *texts, without=None):
        def shown():
            screen = self.screen
            return all(text in screen for text in texts) and not (without and without in screen)

        try:
            await eventually(shown, timeout=30)
        except TimeoutError:
            pytest.fail(f"Wanted {texts}, without {without!r}, on:\n{self.screen}")

    async def presses(self, *keys):
        """Unlike `Pilot.press`, this does not wait for an idle processor after each key."""
        for key in keys:
            name = {" ": "space"}.get(key, key)
            self.app.post_message(Key(name, key if len(key) == 1 else None))
            await self._pilot.pause(0.01)

    async def pastes(self, text):
        self.app.post_message(Paste(text))
        await self._pilot.pause(0.01)

    async def enters(self, text):
        await self.pastes(text)
        await self.presses("enter")


@pytest.fixture
def workbench(system, tmp_path):
    @contextlib.asynccontextmanager
    async def opened(way="bus", agent=None, size=(80, 24), token=None):
        dial = functools.partial(BusLink.dial, lambda: system.bus_url)
        if way == "gateway":
            dial = functools.partial(GatewayLink.dial, system.url, token or system.token)
        app = Workbench(dial, way, tmp_path / "tui" / f"{way}.json", agent_id=agent)
        async with app.run_test(size=size) as pilot:
            user = User(pilot)
            if token is None:
                await eventually(lambda: app.session.story)
            yield user

    return opened
