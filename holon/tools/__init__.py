"""The model's tools. To add one, write a `Tool` and list it in its module's `TOOLS`."""

import json
from typing import Any

from pydantic import ValidationError

from holon.exchange import Call, ToolSpec
from holon.jobs import Outcome
from holon.records import HolonError, explain
from holon.settings import Settings
from holon.step import Step
from holon.tools import (
    agents,
    commands,
    files,
    github,
    images,
    mcp,
    memory,
    outside,
    timers,
    waiting,
    web,
    work,
    workspaces,
)
from holon.tools.tool import Answer, Tool

TOOLS: dict[str, type[Tool]] = {
    tool.__name__: tool
    for module in (
        work,
        waiting,
        outside,
        commands,
        files,
        workspaces,
        agents,
        timers,
        memory,
        web,
        images,
        github,
    )
    for tool in module.TOOLS
}


def has_family(settings: Settings, family: str) -> bool:
    return settings.tools.families is None or family in settings.tools.families


def offered(settings: Settings) -> dict[str, type[Tool]]:
    return {
        name: tool
        for name, tool in TOOLS.items()
        if has_family(settings, tool.family) and tool.is_configured(settings)
    }


def specs(settings: Settings) -> tuple[ToolSpec, ...]:
    return tuple(tool.spec() for tool in offered(settings).values())


def only_reads(call: Call) -> bool:
    return call.name in TOOLS and TOOLS[call.name].only_reads


def start(step: Step, call: Call) -> Answer:
    if call.name.startswith(mcp.PREFIX) and has_family(step.settings, "mcp"):
        return mcp.start(step, call, _arguments(call, ""))
    if call.name not in (names := offered(step.settings)):
        hint = f"Your tools: {', '.join(names) or 'none'}."
        raise HolonError("not_found", f"There is no tool {call.name!r}.", hint)
    return _parse(call).run(step)


def finish(step: Step, call: Call, outcome: Outcome) -> Answer:
    if call.name.startswith(mcp.PREFIX):
        return mcp.finish(step, call, outcome)
    return _parse(call).finish(step, outcome)


def _parse(call: Call) -> Tool:
    tool = TOOLS[call.name]
    hint = f"{call.name} takes a JSON object with: {', '.join(tool.model_fields) or 'nothing'}."
    # Many models write null for an argument that they mean to leave out.
    given = {name: value for name, value in _arguments(call, hint).items() if value is not None}
    try:
        return tool.model_validate(given)
    except ValidationError as error:
        raise HolonError("invalid", f"Wrong arguments: {explain(error.errors())}.", hint) from None


def _arguments(call: Call, hint: str) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}", strict=False)
        # Half a surrogate pair is legal JSON, but could be neither stored nor written to a file.
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise HolonError("invalid", f"The arguments are not valid JSON: {error}.", hint) from None
    if not isinstance(arguments, dict):
        raise HolonError("invalid", "The arguments are not a JSON object.", hint)
    return arguments
