"""The `holon tail`, `transcript`, `events` and `export` commands, which show past work."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from holon.display.formats import clock
from holon_gateways.cli import api_client
from holon_gateways.cli import shared_options as shared
from holon_gateways.cli.api_client import record
from holon_gateways.cli.command_group import CommandGroup, flag, option
from holon_gateways.cli.lazy_imports import records
from holon_gateways.cli.output import cut, hanging, saving, say
from holon_gateways.cli.shared_options import MAIN, Api, Cli
from holon_gateways.http import operations as ops

events_app = CommandGroup(example="holon events stream --all-agents --json")

AfterSeq = Annotated[int | None, typer.Option(min=0, help="Only events after this number.")]

_SHOWN_LINES = 12
_SHOWN_WIDTH = 200
_SPEAKERS = {"message": "from {}", "reply": "{}", "call": "call {}", "result": "result of {}"}


def tail(
    cli: Cli,
    agent: shared.Agent = MAIN,
    limit: shared.Limit = 20,
    follow: bool = flag("--follow", "Go on with new ones.", "-f"),
) -> None:
    """Show an agent's latest replies, questions, reports and failures.

    Example: holon tail -f --agent reviewer
    """
    if follow and cli.as_json:
        raise typer.BadParameter("--json prints one value. `holon events stream --json` follows.")
    events = api_client.follow_journal(cli, agent) if follow else iter(())
    next(events, None)
    briefs = cli.call(ops.history.briefs(agent_id=agent, limit=limit))
    empty = f"Nothing from {agent} yet. `holon transcript --agent {agent}` shows its steps."
    cli.show(briefs, "\n".join(map(_brief, reversed(briefs))) or empty)
    shown = {brief.id for brief in briefs}
    with contextlib.suppress(KeyboardInterrupt):
        for event in events:
            if event.type == "brief_posted" and event.payload.brief.id not in shown:
                say(_brief(event.payload.brief))


def transcript(
    cli: Cli,
    agent: shared.ItemAgent = None,
    work_item: str | None = option(
        "Only this WorkItem's, or with `general` those of none.",
        autocompletion=shared.work_item_ids,
    ),
    limit: shared.Limit = 50,
    cursor: shared.Cursor = None,
    full: bool = flag("--full", "Do not shorten tool calls."),
) -> None:
    """Show an agent's latest messages, replies and tool calls, oldest first.

    \b
    Examples:
      holon transcript --agent reviewer --limit 200 --full | less
      holon transcript --work-item work_3f
    """
    agent = cli.agent_of(agent, work_item)
    lines = cli.call(
        ops.history.transcript(agent_id=agent, limit=limit, cursor=cursor, work_item_id=work_item)
    )
    empty = f"Nothing from {agent} yet. Give it work with `holon prompt --agent {agent} TEXT`."
    empty = f"Nothing in {work_item} yet." if work_item else empty
    cli.show(lines, "\n".join(_line(line, full) for line in lines) or empty)
    if len({line.id for line in lines}) == limit:
        cli.remark(f"For what came before, add --cursor {lines[0].id}.")


@events_app.command("tail")
def tail_events(
    cli: Cli,
    agent: shared.Agent = MAIN,
    limit: shared.Limit = 50,
    after_seq: AfterSeq = None,
    before_seq: int | None = option("Only those before this.", min=0),
    order: Literal["asc", "desc"] = option(
        "desc takes the newest, asc the oldest.", default="desc"
    ),
) -> None:
    """Show a page of events."""
    between = record(after_seq=after_seq, before_seq=before_seq)
    page = cli.call(ops.history.events(agent_id=agent, limit=limit, order=order, **between))
    events = sorted(page.events, key=lambda event: event.event_seq)
    cli.show(page, "\n".join(map(_event, events)) or "No events in that range.")


@events_app.command("stream")
def stream_events(
    api: Api,
    agent: shared.AgentOrAll,
    after_seq: AfterSeq = None,
    max_events: int | None = option("End after this many.", min=1),
    as_json: bool = flag("--json", "Print a JSON value per line."),
) -> None:
    """Print events as they happen, until Ctrl-C.

    Example: holon events stream --after-seq 0 --json
    """
    with contextlib.suppress(KeyboardInterrupt):
        events = api_client.follow_journal(api, agent, after_seq)
        next(events)
        for count, event in enumerate(events, 1):
            say(json.dumps(event) if as_json else _event(event))
            if count == max_events:
                break


def _entry(record: "records.Brief | records.TranscriptLine", title: str, text: str) -> str:
    head = f"{clock(record.created_at)}  {title}  {record.work_item_id or ''}".rstrip()
    return f"{head}\n  {hanging(text, 2)}"


def _brief(brief: "records.Brief") -> str:
    return _entry(brief, brief.kind, brief.text)


def _line(line: "records.TranscriptLine", full: bool) -> str:
    text = line.text
    if not full and line.kind in ("call", "result"):
        rows = text.splitlines()
        text = "\n".join(cut(row, _SHOWN_WIDTH) for row in rows[:_SHOWN_LINES])
        if len(rows) > _SHOWN_LINES:
            text += f"\n… {len(rows) - _SHOWN_LINES} more lines; --full shows them"
    speaker = " ".join(line.speaker.split())
    return _entry(line, _SPEAKERS[line.kind].format(speaker), text)


def _event(event: "records.JournalEvent") -> str:
    payload = cut(json.dumps(event.payload, ensure_ascii=False), _SHOWN_WIDTH)
    head = f"{event.event_seq}  {clock(event.ts)}  {event.agent_id}"
    return f"{head}  {event.type}  {payload}"


def export(
    cli: Cli,
    agent: shared.ItemAgent = None,
    work_item: shared.WorkItem = None,
    format: Literal["jsonl", "markdown", "md"] | None = option(
        "Default: markdown for a file that ends in .md, else jsonl."
    ),
    output: Path | None = option("Write this file, not stdout.", "--output", "-o"),
    force: shared.Force = False,
) -> None:
    """Write an agent's history, or one WorkItem's, oldest first.

    Example: holon export --agent reviewer -o reviewer.md
    """
    output = None if str(output) == "-" else output
    if cli.as_json and format and not output:
        raise typer.BadParameter("--json prints one array, so it takes no --format.")
    named = format or (output.suffix[1:].lower() if output else "")
    chosen: Literal["json", "jsonl", "markdown"] = "json" if cli.as_json and not output else "jsonl"
    if named in ("md", "markdown"):
        chosen = "markdown"
    agent = cli.agent_of(agent, work_item)
    chunks = cli.download(ops.backups.export(agent_id=agent, format=chosen, work_item_id=work_item))
    if output is None:
        for chunk in chunks:  # The gateway has escaped every control character.
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return
    with saving(output, force) as file:
        size = sum(map(file.write, chunks))
    cli.show({"file": str(output), "format": chosen, "bytes": size}, f"Wrote {output}.")
