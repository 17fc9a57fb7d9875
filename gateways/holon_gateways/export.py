"""An agent's history as a document, written as it is read."""

import json
import re
from collections.abc import AsyncIterator
from typing import Literal

from holon_bus.client import Client
from holon_bus.client.history import JournalEvent, lines
from holon_gateways.cli.output import safe

Format = Literal["jsonl", "json", "markdown"]
MEDIA_TYPES = {
    "jsonl": "application/jsonl",
    "json": "application/json",
    "markdown": "text/markdown",
}
PAGE = 200
_TITLES = {"message": "From", "reply": "Reply of", "call": "Call of", "result": "Result of"}


async def document(
    holon: Client, agent_id: str, work_item_id: str | None, format: Format
) -> AsyncIterator[str]:
    events = _events(holon, agent_id, work_item_id)
    if format == "markdown":
        yield f"# History of {_name(agent_id)}{_about(work_item_id)}\n"
        async for event in events:
            if text := "".join(_section(event, *part) for part in _parts(event)):
                yield text
    elif format == "jsonl":
        async for event in events:
            yield f"{_json(event)}\n"
    else:
        lead = ""
        yield "["
        async for event in events:
            yield f"{lead}\n{_json(event)}"
            lead = ","
        yield "\n]\n"


async def _events(
    holon: Client, agent_id: str, work_item_id: str | None
) -> AsyncIterator[JournalEvent]:
    """Up to now, so that a busy agent's export ends."""
    after, end = 0, await holon.history.position()
    while True:
        page = await holon.history.events(
            agent_id, after_seq=after, before_seq=end, limit=PAGE, order="asc"
        )
        for event in page.events:
            if work_item_id in (None, event.work_item_id):
                yield event
        if len(page.events) < PAGE:
            return
        after = page.events[-1].event_seq


def _json(event: JournalEvent) -> str:
    """In ASCII, where no character drives a terminal or passes for the end of a line."""
    return json.dumps(event.model_dump(mode="json"))


def _parts(event: JournalEvent) -> list[tuple[str, str]]:
    payload = event.payload
    match event.type:
        case "work_opened":
            return [("Opened", payload["item"]["objective"])]
        case "work_closed":
            item = payload["item"]
            return [(item["state"].capitalize(), (item["report"] or {}).get("text", ""))]
        case "waiting":
            return [("Waiting", payload["wait"]["reason"])]
        case "ask_changed":
            ask = payload["ask"]
            return [(f"{ask['kind'].capitalize()}, {ask['status']}", ask["text"])]
        case "brief_posted" if payload["brief"]["kind"] == "failure":
            return [("Failure", payload["brief"]["text"])]
    return [(f"{_TITLES[line.kind]} {_name(line.speaker)}", line.text) for line in lines(event)]


def _section(event: JournalEvent, title: str, text: str) -> str:
    """The text stands in a fence that it cannot close, so none of it is markup."""
    text = safe(text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    heading = f"{event.ts:%F %T} UTC: {title}{_about(event.work_item_id)}"
    return f"\n## {heading}\n\n{fence}text\n{text}\n{fence}\n"


def _about(work_item_id: str | None) -> str:
    return f" ({_name(work_item_id)})" if work_item_id else ""


def _name(text: str) -> str:
    """A model chooses the name of the tool that it calls."""
    return "`" + (re.sub(r"[^\w:.-]", "?", text[:100]) or "?") + "`"
