"""The `holon prompt` command, and the commands that list and answer the asks in the inbox."""

import base64
import contextlib
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from holon.display import approval_choices
from holon.display.ask_details import full_text
from holon.display.formats import relative
from holon_gateways.cli import shared_options as shared
from holon_gateways.cli.api_client import json_of
from holon_gateways.cli.command_group import flag, option
from holon_gateways.cli.lazy_imports import records
from holon_gateways.cli.output import CommandError, hanging, reopened, table
from holon_gateways.cli.shared_options import MAIN, Cli
from holon_gateways.http import operations as ops

_ask_ids = shared.completing(ops.inbox.list(), "text")
AskId = Annotated[
    str, typer.Argument(metavar="ASK", autocompletion=_ask_ids, help="An id or its prefix.")
]


def prompt(
    cli: Cli,
    text: shared.Text,
    agent: shared.ItemAgent = None,
    work_item: shared.WorkItem = None,
    priority: Literal["interject", "next", "normal", "background"] = option(
        "Its place among the agent's other input.", default="normal"
    ),
    attach: list[Path] | None = option(
        "Send a file or an image too.", "--attach", "--image", "--file", exists=True, dir_okay=False
    ),
) -> None:
    """Send an agent a message, and return once it is stored.

    While just one WorkItem has a question open, this answers it. `--work-item general` does not.

    \b
    Examples:
      holon prompt "Review the open pull requests" --agent reviewer
      holon prompt "Leave the lock file alone" --work-item work_3f
    """
    agent, text, answers = cli.agent_of(agent, work_item), shared.read_text(text), None
    if work_item is None and not cli.as_json:
        answers = cli.call(ops.agents.status(agent_id=agent)).message_goes_to
    files = [_upload(file) for file in attach or ()]
    call = ops.messages.prompt(
        agent_id=agent, text=text, work_item_id=work_item, priority=priority, attachments=files
    )
    item = None
    if work_item not in (None, "general") and not cli.as_json:
        item = cli.call(ops.work_items.get(agent_id=agent, id=work_item))
    _show_sent(cli, cli.call(call), answers)
    if item and item.state != "open":
        _remark_on_reopening(cli, item)


def _remark_on_reopening(cli: Cli, closed: "records.WorkView") -> None:
    """Wait briefly for the reopening, since only that shows how much of the history is left."""
    with contextlib.suppress(CommandError):  # The message itself is stored.
        for _ in range(50):
            item = cli.call(ops.work_items.get(agent_id=closed.agent_id, id=closed.id))
            if item.reopened_at != closed.reopened_at:
                cli.remark(reopened(item))
                return
            time.sleep(0.1)
    cli.remark(f"{closed.id} has closed, and this message will reopen it.")


def inbox(
    cli: Cli, agent: shared.AnyAgent = None, limit: shared.Limit = 100, cursor: shared.Cursor = None
) -> None:
    """Show the questions and notices that need you, from all agents."""
    asks = cli.call(ops.inbox.list(agent_id=agent, limit=limit, cursor=cursor))
    how = []
    if not all(ask.approval for ask in asks):
        how.append("Reply with `holon answer ASK TEXT`.")
    if any(ask.approval or ask.over for ask in asks):
        how.append("Decide with `holon approve ASK` or `holon deny ASK`.")
    if any(ask.topic.startswith("notice:") for ask in asks):
        how.append("Clear a notice with `holon dismiss ASK`.")
    listed = "\n\n".join([*map(_ask, asks), " ".join(how)])
    cli.show(asks, listed if asks else "Nothing needs you.")
    if len(asks) == limit:
        cli.remark_on_more(asks[-1].id)


def answer(cli: Cli, ask: AskId, text: shared.Text) -> None:
    """Answer something in the inbox. The work that asked goes on.

    Example: holon answer ask_7b "Yes, go ahead"
    """
    _show_sent(cli, cli.call(ops.inbox.answer(id=ask, text=shared.read_text(text))))


def dismiss(cli: Cli, ask: AskId) -> None:
    """Take a notice out of the inbox. One that work is waiting on stays."""
    cli.report(ops.inbox.dismiss(id=ask), lambda dismissed: f"Dismissed {dismissed.id}.")


def approve(
    cli: Cli,
    ask: AskId,
    always: bool = flag("--always", "Put it in the policy too."),
    all_agents: bool = flag("--all-agents", "Allow its hosts for every agent from now on."),
) -> None:
    """Allow a call, a host or a path, exactly as it is shown, or raise a budget."""
    approved = cli.call(ops.inbox.approve(id=ask, always=always, all_agents=all_agents))
    scope = "all_agents" if all_agents else "always" if always else "once"
    offered = approval_choices.choices(json_of(approved)) if approved.approval else []
    effect = "".join(f": {one.effect}" for one in offered if one.scope == scope)
    cli.show(approved, f"Approved {approved.id}{effect}.")
    _remark_if_stopped(cli, approved.agent_id)


def deny(cli: Cli, ask: AskId, reason: str | None = option("What the agent is told.")) -> None:
    """Refuse a call, and the work goes on without it. Or refuse to raise a budget.

    Work at a budget is kept, and tries again at midnight. `holon work-item cancel` ends it.
    """
    denied = cli.call(ops.inbox.deny(id=ask, reason=reason and shared.read_text(reason)))
    cli.show(denied, f"Denied {denied.id}.")


def _upload(file: Path) -> Any:
    with file.open("rb") as opened:
        data = opened.read(25 * 2**20 + 1)
    if len(data) > 25 * 2**20:
        raise CommandError("too_large", f"{file} is over the limit of 25 MB.")
    name = file.name.encode(errors="replace").decode()
    return {"name": name, "data_base64": base64.b64encode(data).decode()}


def _show_sent(cli: Cli, queued: "records.Queued", answers: str | None = None) -> None:
    agent = queued.agent_id
    tail = "holon tail -f" + ("" if agent == MAIN else f" --agent {agent}")
    to = f"{agent}, as the answer to {answers}" if answers else agent
    cli.show(queued, f"Sent {queued.message_id} to {to}. See what comes of it with `{tail}`.")
    _remark_if_stopped(cli, agent)


def _remark_if_stopped(cli: Cli, agent: str) -> None:
    with contextlib.suppress(CommandError):  # The command itself has succeeded.
        if not cli.as_json and cli.call(ops.agents.status(agent_id=agent)).status == "stopped":
            cli.remark(f"{agent} is stopped, so nothing runs until `holon agent start {agent}`.")


def _ask(ask: "records.Ask") -> str:
    about = (ask.id, ask.kind, ask.agent_id, ask.work_item_id)
    head = "  ".join(filter(None, (*about, relative(ask.created_at))))
    text = full_text(json_of(ask))
    if ask.approval:
        text += f"\n{table(approval_choices.commands(json_of(ask)))}"
    return f"{head}\n  {hanging(text, 2)}"
