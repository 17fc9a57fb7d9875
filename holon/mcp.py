"""MCP servers of an agent. They run on its host, or are reached from there."""

from typing import Any, Literal

from holon.records import Record


class McpServer(Record):
    """It is kept on the bus, so it holds no secret, only the names of credential profiles."""

    name: str


class ListMcpTools(Record):
    """Answered with `McpTools`."""

    op: Literal["list_mcp_tools"] = "list_mcp_tools"
    servers: tuple[McpServer, ...]


class CallMcp(Record):
    op: Literal["call_mcp"] = "call_mcp"
    server: McpServer
    tool: str
    arguments: dict[str, Any]


Actions = CallMcp
Queries = ListMcpTools
