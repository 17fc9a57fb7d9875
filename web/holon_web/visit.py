"""What a page is given: who asks, the client, and the way to render inside the frame."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Query, Request
from fastapi.responses import HTMLResponse

from holon.exchange import Usage
from holon.records import HolonError
from holon.views import AgentView
from holon_bus.bus import now
from holon_bus.client import Client
from holon_bus.client.stretches import Stretches
from holon_bus.home import Home
from holon_web.live import Pulse
from holon_web.rendering import TEMPLATES, url

PageNumber = Annotated[int, Query(ge=1, le=1_000_000)]
_URGENCY = ("needs_you", "parked", "running", "waiting", "idle", "stopped")


@dataclass(frozen=True)
class Shared:
    """What lasts from one request to the next."""

    holon: Client
    home: Home
    provider_rows: Callable[[Home], list[dict[str, Any]]]
    suggested: Mapping[str, str]
    """A model to start with, by provider."""
    pulse: Pulse
    stretches: Stretches


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.shared: Shared = request.app.state.shared
        self.holon = self.shared.holon
        self.name: str = request.state.caller.name
        self.may_act: bool = request.state.caller.role == "operator"
        self.path: str = request.url.path
        self.today = now().astimezone().date()

    def masked(self, text: str) -> str:
        if self.may_act:
            return text
        return str(self.request.state.masked(text.encode(errors="replace")).decode())

    def here(self, **changes: Any) -> str:
        """This page's URL, with some of its query changed."""
        return url(self.request.url.path, **{**self.request.query_params, **changes})

    def for_operators(self, what: str) -> None:
        if not self.may_act:
            raise HolonError("forbidden", f"{what} are for operators.", "You are a viewer.")

    async def spent_today(self) -> dict[str, Usage]:
        """By agent, each with all that it has made, as its budget counts."""
        spent: dict[str, Usage] = defaultdict(Usage)
        for id, agent in (await self.holon.bus.agents.all()).items():
            fresh = agent.today and agent.today.date == self.today.isoformat()
            own = sum(agent.today.models.values() if agent.today and fresh else (), Usage())
            for payer in (id, *agent.identity.makers):
                spent[payer] += own
        return spent

    async def agents(self) -> list[AgentView]:
        """All but private children, those that need a look first."""
        named = [a for a in await self.holon.agents.list(2**31) if not a.identity.parent]
        return sorted(named, key=lambda agent: _URGENCY.index(agent.status))

    async def show(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        frame = {
            "agents": await self.agents(),
            "needs": (await self.holon.overview.asks(0)).total,
            "world": await self.holon.bus.world(),
        }
        html = await asyncio.to_thread(self.render, template, **frame | values)
        return HTMLResponse(html.encode(errors="replace"), status)

    def render(self, template: str, **values: Any) -> str:
        return TEMPLATES.get_template(f"{template}.html").render(visit=self, **values)


async def _visit(request: Request) -> Visit:
    return Visit(request)


Visitor = Annotated[Visit, Depends(_visit)]
