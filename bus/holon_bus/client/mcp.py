"""Adds, lists and removes an agent's MCP servers, and grants them access."""

import builtins
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from holon.domain.mcp_servers import McpGrants, McpServer, checked, describe_refusal, notice_topic
from holon.domain.records import HolonError, Record
from holon.engine import inputs
from holon.protocol.jobs import ListMcpTools, McpTools, Read
from holon_bus.bus import HostAbsent
from holon_bus.client.asks import Notices
from holon_bus.client.base import ClientPart

WaitSeconds = Annotated[float, Field(gt=0, le=15)]


class McpToolView(Record):
    name: str
    description: str


class McpServerView(McpServer):
    state: Literal["ready", "down"]
    problem: str | None
    tools: tuple[McpToolView, ...]
    refused: McpGrants = McpGrants()
    """The access that its sandbox has refused it. Pass this to `grant` to allow it."""
    unsandboxed: bool = False
    """Whether it runs with no sandbox, by its own setting or by its agent's policy."""
    is_silent: bool = False
    """It had not answered when the wait ended, and may still do so."""


class Mcp(ClientPart):
    async def add(
        self, agent_id: str, server: McpServer, *, replace: bool = False
    ) -> McpServerView:
        """Add a server, even if it is down. A name that is taken needs `replace`."""
        agent_id, server = await self._sender.agent_id(agent_id), checked(server)
        if server.cwd is not None:
            server = server.but(cwd=await self._sender.directory(agent_id, server.cwd))
        command = inputs.SetMcpServer(name=server.name, server=server, replace=replace)
        await self._sender.command(agent_id, command)
        return await self._view_of(agent_id, server.name)

    async def grant(
        self, agent_id: str, name: str, grants: McpGrants, *, sandbox: bool | None = None
    ) -> McpServerView:
        """Add to what a stdio server may reach, or turn its sandbox on or off. It restarts."""
        agent_id, name = await self._sender.agent_id(agent_id), name.lower()
        if sandbox is None and not grants.as_options():
            raise HolonError("invalid", "Name a host or a path to grant, or set the sandbox.")
        command = inputs.GrantMcpServer(name=name, grants=grants, sandbox=sandbox)
        await self._sender.command(agent_id, command)
        return await self._view_of(agent_id, name)

    async def remove(self, agent_id: str, name: str) -> None:
        agent_id = await self._sender.agent_id(agent_id)
        await self._sender.command(agent_id, inputs.SetMcpServer(name=name.lower(), server=None))
        # The host closes a server that is missing from the list that it is sent.
        await self._views(agent_id, ())
        await Notices(self._bus).post(notice_topic(name.lower()), None, agent_id)

    async def _view_of(self, agent_id: str, name: str) -> McpServerView:
        if not (views := await self._views(agent_id, (name,))):
            raise HolonError("conflict", f"The MCP server {name} was removed meanwhile.")
        return views[0]

    async def _views(
        self, agent_id: str, names: Sequence[str] | None, wait_seconds: float | None = None
    ) -> builtins.list[McpServerView]:
        """Try the named servers, or all for None, under the agent's policy as in its turns."""
        state = await self._sender.state(agent_id)
        if (agent := state.agent) is None:
            raise HolonError("not_found", f"There is no agent {agent_id}.")
        servers = [server for server in agent.mcp if names is None or server.name in names]
        servers.sort(key=lambda server: server.name)
        fresh = tuple(server.name for server in servers)
        query = ListMcpTools(servers=agent.mcp, fresh=fresh, wait_seconds=wait_seconds)
        read = Read(agent_id=agent.id, query=query, confinement=state.confinement())
        try:
            outcome = await self._bus.ask_host(agent.host, read)
            failure = None if outcome.ok else outcome.text
        except HostAbsent as error:
            failure = error.error
        if failure:
            return [_view(agent.id, s, McpTools(trouble={s.name: failure})) for s in servers]
        found = McpTools.model_validate(outcome.data)
        return [_view(agent.id, server, found) for server in servers]

    async def list(
        self, agent_id: str, *, wait_seconds: WaitSeconds | None = None
    ) -> builtins.list[McpServerView]:
        """List an agent's servers. Each is asked for its tools now, and has 15 s by default."""
        return await self._views(agent_id, None, wait_seconds)


def _view(agent_id: str, server: McpServer, found: McpTools) -> McpServerView:
    problem = found.trouble.get(server.name)
    own = (tool for tool in found.tools if tool.name.startswith(server.prefix))
    tools = tuple(McpToolView(name=tool.name, description=tool.description) for tool in own)
    state: Literal["ready", "down"] = "down" if problem and not tools else "ready"
    refused = found.refused.get(server.name, McpGrants())
    said = filter(None, (problem, describe_refusal(agent_id, server.name, refused)))
    return McpServerView(
        **dict(server),
        state=state,
        problem=" ".join(said) or None,
        tools=tools,
        refused=refused,
        is_silent=server.name in found.silent,
        unsandboxed=server.name in found.unsandboxed or not server.sandbox,
    )
