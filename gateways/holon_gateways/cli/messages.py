"""`holon prompt`, and the operator's inbox: `inbox`, `answer` and `dismiss`."""

from typing import Annotated, Literal

import typer

from holon_gateways.cli.api import Api, Json, connected, control_path, segment
from holon_gateways.cli.flags import (
    MAIN,
    AnyAgent,
    AsJson,
    Cursor,
    ItemAgent,
    Limit,
    Text,
    WorkItem,
    completing,
    note_more,
    owner,
    read_text,
)
from holon_gateways.cli.output import hanging, relative, show

AskId = Annotated[
    str,
    typer.Argument(
        metavar="ASK", autocompletion=completing("/api/inbox", "text"), help="An id or its prefix."
    ),
]


@connected
def prompt(
    api: Api,
    text: Text,
    agent: ItemAgent = None,
    work_item: WorkItem = None,
    priority: Annotated[
        Literal["interject", "next", "normal", "background"],
        typer.Option(help="Its place among the agent's other input."),
    ] = "normal",
    as_json: AsJson = False,
) -> None:
    """Send an agent a message, and return once it is stored.

    \b
    Examples:
      holon prompt "Review the open pull requests" --agent reviewer
      holon prompt "Leave the lock file alone" --work-item work_3f
    """
    path = control_path(owner(api, agent, work_item), "prompt")
    queued = api.post(path, text=read_text(text), work_item_id=work_item, priority=priority)
    show(as_json, queued, _sent(queued))


@connected
def inbox(
    api: Api,
    agent: AnyAgent = None,
    limit: Limit = 100,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """Show the questions and notices that need you, from all agents."""
    asks = api.get("/api/inbox", agent_id=agent, limit=limit, cursor=cursor)
    listed = "\n\n".join([*map(_ask, asks), "Reply with `holon answer ASK TEXT`."])
    show(as_json, asks, listed if asks else "Nothing needs you.")
    if len(asks) == limit and not as_json:
        note_more(asks[-1]["id"])


@connected
def answer(api: Api, ask: AskId, text: Text, as_json: AsJson = False) -> None:
    """Answer something in the inbox. The work that asked goes on.

    Example: holon answer ask_7b "Yes, go ahead"
    """
    queued = api.post(f"/api/inbox/{segment(ask)}/answer", text=read_text(text))
    show(as_json, queued, _sent(queued))


@connected
def dismiss(api: Api, ask: AskId, as_json: AsJson = False) -> None:
    """Take a notice out of the inbox. One that work is waiting on stays."""
    dismissed = api.post(f"/api/inbox/{segment(ask)}/dismiss")
    show(as_json, dismissed, f"Dismissed {dismissed['id']}.")


def _sent(queued: Json) -> str:
    agent = queued["agent_id"]
    tail = "holon tail -f" + ("" if agent == MAIN else f" --agent {agent}")
    return f"Sent {queued['message_id']} to {agent}. See what comes of it with `{tail}`."


def _ask(ask: Json) -> str:
    about = (ask["id"], ask["kind"], ask["agent_id"], ask["work_item_id"])
    head = "  ".join(filter(None, (*about, relative(ask["created_at"]))))
    return f"{head}\n  {hanging(ask['text'], 2)}"
