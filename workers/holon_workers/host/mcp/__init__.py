"""Agents' MCP servers, as their host starts them or reaches them."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from holon.jobs import Outcome
from holon.mcp import CallMcp, ListMcpTools
from holon_bus.bus import Bus
from holon_bus.home import Home
from holon_workers.host.handlers import Handlers, load
from holon_workers.host.once import Begin
from holon_workers.host.paths import Place

if TYPE_CHECKING:
    from holon_workers.host.mcp.servers import Servers


@contextlib.asynccontextmanager
async def serve(bus: Bus, home: Home, host: str) -> AsyncIterator[Handlers]:
    servers: Servers | None = None

    async def loaded() -> "Servers":
        nonlocal servers
        if servers is None:
            module = await load(f"{__name__}.servers")
            servers = servers or module.Servers(bus)
        return servers

    async def list_tools(place: Place, query: ListMcpTools) -> Outcome:
        if not (query.servers or servers):
            return Outcome()
        return await (await loaded()).list_tools(place, query)

    async def call(place: Place, action: CallMcp, begin: Begin) -> Outcome:
        return await (await loaded()).call(place, action, begin)

    try:
        yield Handlers(actions={CallMcp: call}, queries={ListMcpTools: list_tools})
    finally:
        if servers:
            await servers.close()
