"""`holon agent policy`, `holon pause` and `holon resume`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from holon_bus.home import decode
from holon_gateways.cli.api import Api, Json, agent_path, connected, control_path
from holon_gateways.cli.flags import AsJson, FlaggedAgent, NamedAgent, one_agent
from holon_gateways.cli.output import CommandError, show

app = typer.Typer(help="What an agent may do and spend.", no_args_is_help=True)
OneAgent = Annotated[str | None, typer.Option("--agent", hidden=True)]
"""Taken only to say which command does that."""


@app.command()
@connected
def get(
    api: Api, named: NamedAgent = None, agent: FlaggedAgent = None, as_json: AsJson = False
) -> None:
    """Print the policy as TOML, ready to be edited and set."""
    policy = api.get(agent_path(one_agent(named, agent), "policy"))
    show(as_json, policy, _text(policy))


@app.command("set")
@connected
def set_policy(
    api: Api,
    file: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, allow_dash=True, help="TOML; - for stdin.")
    ],
    named: NamedAgent = None,
    agent: FlaggedAgent = None,
    as_json: AsJson = False,
) -> None:
    """Replace the policy. It applies from the next call on, to the agents that it made too.

    Example: holon agent policy set reviewer --file policy.toml
    """
    try:
        text = decode(sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes())
    except (OSError, UnicodeError) as error:
        raise CommandError("invalid", f"{file} cannot be read as text: {error}.") from None
    if not text.strip():
        hint = 'For the default policy, write sandbox = "guarded".'
        raise CommandError("invalid", f"{file} is empty, so the old policy stays.", hint)
    policy = api.post(control_path(one_agent(named, agent), "policy"), policy=text)
    show(as_json, policy, _text(policy))


@connected
def pause(api: Api, agent: OneAgent = None, as_json: AsJson = False) -> None:
    """Stop all agents from calling models and tools. Input is kept, and commands run on."""
    _for_all(agent, "stop")
    show(as_json, api.post("/api/control/pause"), "Paused. `holon resume` lets work go on.")


@connected
def resume(api: Api, agent: OneAgent = None, as_json: AsJson = False) -> None:
    """Let all agents go on after a pause."""
    _for_all(agent, "start")
    show(as_json, api.post("/api/control/resume"), "Resumed.")


def _for_all(agent: str | None, verb: str) -> None:
    if agent is not None:
        raise typer.BadParameter(
            f"This is for all agents. For one, use `holon agent {verb} AGENT`."
        )


def _text(policy: Json) -> str:
    makers, toml = ", ".join(policy["bounded_by"]), str(policy["toml"]).rstrip()
    return f"# The policies of {makers} bind it too.\n{toml}" if makers else toml
