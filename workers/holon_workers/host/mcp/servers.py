"""The MCP servers of all agents on this host. No two agents share a session."""

import asyncio
import contextlib
from time import monotonic

from holon.exchange import ToolSpec
from holon.jobs import Outcome
from holon.mcp import CallMcp, ListMcpTools, McpServer, McpTools
from holon.records import HolonError
from holon_bus.bus import Bus
from holon_workers.host.mcp.credentials import Keys
from holon_workers.host.mcp.link import Link
from holon_workers.host.mcp.results import outcome_of
from holon_workers.host.once import Begin
from holon_workers.host.paths import Place

FIRST_WAIT = 4.0
"""How long after a new server's start a turn still waits for it."""
FRESH_WAIT = 15.0
MOST_TOOLS = 80
"""OpenAI takes 128 tools, and Holon has its own."""
STARTING = "It has not answered yet, and may still be starting."


class Servers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._links: dict[str, dict[str, Link]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def list_tools(self, place: Place, query: ListMcpTools) -> Outcome:
        servers = sorted(query.servers, key=lambda server: server.name)
        for name in self._links.get(place.agent_id, {}).keys() - {s.name for s in servers}:
            self._retire(place.agent_id, name)
        answers = await asyncio.gather(
            *(self._tools(place, server, server.name in query.fresh) for server in servers)
        )
        tools: list[ToolSpec] = []
        trouble, problems = {}, []
        for server, answer in zip(servers, answers, strict=True):
            if isinstance(answer, str):
                trouble[server.name] = answer
                problems.append(f"The MCP server {server.name} is unavailable. {answer}")
                continue
            if (over := len(tools) + len(answer) - MOST_TOOLS) > 0:
                trouble[server.name] = why = (
                    f"{over} of its tools are left out, since an agent gets {MOST_TOOLS} at most. "
                    "`holon mcp add --tool GLOB` chooses among them."
                )
                problems.append(f"The MCP server {server.name}: {why}")
            tools += answer[: MOST_TOOLS - len(tools)]
        found = McpTools(tools=tuple(tools), trouble=trouble, problems=tuple(problems))
        return Outcome(data=found.model_dump())

    async def call(self, place: Place, action: CallMcp, begin: Begin) -> Outcome:
        link = await self._link(place, action.server)
        result = await link.call(action.tool, action.arguments, begin)
        return await outcome_of(self._bus, place, action.tool, result, link.keys)

    async def close(self) -> None:
        for agent_id, links in self._links.items():
            for name in list(links):
                self._retire(agent_id, name)
        await asyncio.gather(*self._closing)

    async def _tools(self, place: Place, server: McpServer, fresh: bool) -> list[ToolSpec] | str:
        """The tools, or why there are none."""
        try:
            link = await self._link(place, server)
        except HolonError as error:
            return str(error)
        link.refresh(now=fresh)
        unknown = link.offers is None and link.problem is None
        if fresh or unknown:
            with contextlib.suppress(TimeoutError):
                seconds = FRESH_WAIT if fresh else link.born + FIRST_WAIT - monotonic()
                await asyncio.wait_for(link.settled.wait(), seconds)
        if link.problem or link.offers is None or (fresh and not link.settled.is_set()):
            return link.problem or STARTING
        return [one.spec for one in link.offers]

    async def _link(self, place: Place, server: McpServer) -> Link:
        """A changed setting or key takes a new session."""
        if server.url:
            place.require_network()
        keys = await asyncio.to_thread(Keys.of, place.home, server)
        if not (server.url or server.cwd) and place.was_confined():
            # `npx` and `python -m` would run what the agent left in its home, outside the sandbox.
            server = server.but(cwd=str(place.home.folder("cache", "mcp", place.agent_id, "cwd")))
        links = self._links.setdefault(place.agent_id, {})
        if (old := links.get(server.name)) and (old.server, old.keys) != (server, keys):
            self._retire(place.agent_id, server.name)
        if server.name not in links:
            links[server.name] = Link(place, server, keys)
        return links[server.name]

    def _retire(self, agent_id: str, name: str) -> None:
        self._closing.add(task := asyncio.create_task(self._links[agent_id].pop(name).close()))
        task.add_done_callback(self._closing.discard)
