"""The model's tools. To add one, write a `Tool` and list it here."""

import functools
import json

from pydantic import ValidationError

from holon.exchange import Call, ToolSpec
from holon.jobs import Outcome
from holon.records import HolonError, explain
from holon.settings import Settings
from holon.step import Step
from holon.tools import commands, files, waiting, work, workspaces
from holon.tools.tool import Answer, Tool

TOOLS: dict[str, type[Tool]] = {
    tool.__name__: tool
    for module in (work, waiting, commands, files, workspaces)
    for tool in module.TOOLS
}
FAMILIES = frozenset(tool.family for tool in TOOLS.values())


def enabled(settings: Settings) -> frozenset[str]:
    chosen = settings.tools.families
    return FAMILIES if chosen is None else FAMILIES & frozenset(chosen)


@functools.cache
def specs(families: frozenset[str]) -> tuple[ToolSpec, ...]:
    return tuple(tool.spec() for tool in TOOLS.values() if tool.family in families)


def only_reads(call: Call) -> bool:
    return call.name in TOOLS and TOOLS[call.name].only_reads


def start(step: Step, call: Call, families: frozenset[str]) -> Answer:
    if call.name not in TOOLS or TOOLS[call.name].family not in families:
        names = ", ".join(spec.name for spec in specs(families)) or "none"
        raise HolonError("not_found", f"There is no tool {call.name!r}.", f"Your tools: {names}.")
    return _parse(call).run(step)


def finish(step: Step, call: Call, outcome: Outcome) -> Answer:
    return _parse(call).finish(step, outcome)


def _parse(call: Call) -> Tool:
    tool = TOOLS[call.name]
    hint = f"{call.name} takes a JSON object with: {', '.join(tool.model_fields) or 'nothing'}."
    try:
        arguments = json.loads(call.arguments or "{}", strict=False)
        # Half a surrogate pair is legal JSON, but could be neither stored nor written to a file.
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise HolonError("invalid", f"The arguments are not valid JSON: {error}.", hint) from None
    if not isinstance(arguments, dict):
        raise HolonError("invalid", "The arguments are not a JSON object.", hint)
    try:
        # Many models write null for an argument that they mean to leave out.
        return tool.model_validate({k: v for k, v in arguments.items() if v is not None})
    except ValidationError as error:
        raise HolonError("invalid", f"Wrong arguments: {explain(error.errors())}.", hint) from None
