"""Calls to the tools of an agent's MCP servers."""

from holon.exchange import Call
from holon.jobs import Outcome
from holon.step import Step
from holon.tools.tool import Answer

PREFIX = "mcp__"


def start(step: Step, call: Call, arguments: dict[str, object]) -> Answer:
    raise NotImplementedError


def finish(step: Step, call: Call, outcome: Outcome) -> Answer:
    raise NotImplementedError
