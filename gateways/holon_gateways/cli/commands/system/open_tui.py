"""The `holon tui` command, and a bare `holon`, which first sets up what is missing."""

import contextlib
import functools
import hashlib
import logging
import os
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import typer

import holon
from holon.domain.records import HolonError
from holon_bus.local import model_providers
from holon_bus.local.atomic_writes_and_locks import write_private
from holon_bus.local.config_files import load_settings
from holon_bus.local.daemon_endpoint import is_locked, local_endpoint
from holon_bus.local.home import Home
from holon_bus.server.embedded_config import bus_url
from holon_gateways.cli.api_client import ApiClient
from holon_gateways.cli.command_group import option
from holon_gateways.cli.commands.system.onboard import (
    DAEMON_STEPS,
    MODEL_STEPS,
    USUAL_STEPS,
    interview,
    offer_engines,
    offer_package_hosts,
    start_daemon,
)
from holon_gateways.cli.output import CommandError, can_ask, note, say, table
from holon_gateways.cli.shared_options import MAIN, Api, agent_ids
from holon_gateways.daemon.processes import read_pid_file
from holon_gateways.http import operations as ops


def tui(
    api: Api, agent: str | None = option("Default: the one you left.", autocompletion=agent_ids)
) -> None:
    """Open the terminal workbench. The agents go on when you leave it.

    \b
    Examples:
      holon tui --agent reviewer
      holon tui --connect https://holon.example:7878 --token-file ~/holon-token
    """
    if not _has_screen():
        hint = "Without one, use `holon prompt`, `holon tail -f` and `holon inbox`."
        raise CommandError("invalid", "The workbench needs a terminal.", hint)
    home = Home.from_env()
    if api.url:
        # Report a wrong address or token here, since the TUI would retry.
        api.call(ops.service.handshake())
    elif local_endpoint(home) is None and not os.environ.get("HOLON_BUS_URL"):
        start_daemon(home)
    if agent is not None and (api.url or local_endpoint(home)):
        api.call(ops.agents.status(agent_id=agent))
    _open_tui(api, home, agent and agent.lower())


def first_steps() -> None:
    """Set up whatever is missing of a daemon, a model and a workspace, and open the TUI."""
    home, api = Home.from_env(), ApiClient()
    problem = model_providers.setup_problem(
        home, load_settings(home), os.environ.get("HOLON_MODEL")
    )
    was_running = local_endpoint(home) is not None
    if not _has_screen():
        steps = (MODEL_STEPS if problem else {}) | ({} if was_running else DAEMON_STEPS)
        say("`holon` opens a workbench, which needs a terminal. Without one:\n")
        say(table((steps | USUAL_STEPS).items()))
        return
    if not was_running:
        start_daemon(home)
    # A daemon that was running may have a key that this shell does not.
    has_model = api.call(ops.service.handshake())["runtime"]["default_model"]
    lacks_model = not has_model or (problem and not was_running)
    if lacks_model and not (_has_engine(api) or offer_engines(home)):
        note(
            "\nHolon needs a model."
            if problem in (None, model_providers.NO_MODEL)
            else f"\n{problem}"
        )
        interview(home, daemon_sees_this_shell=not was_running)
    offer_package_hosts(home)
    is_attached = _offer_repository(api, home)
    link = f"In a browser: {api.call(ops.tokens.sign_in_link()).url}"
    note(f"\n{link}")
    _open_tui(api, home, MAIN if is_attached else None, link)


def _has_screen() -> bool:
    return can_ask() and os.isatty(1) and os.environ.get("TERM") != "dumb"


def _has_engine(api: ApiClient) -> bool:
    return any(engine.agents for engine in api.call(ops.engines.list()))


def _offer_repository(api: ApiClient, home: Home) -> bool:
    """Offer to attach the current git repository, unless it was declined before."""
    try:
        command = ["git", "rev-parse", "--show-toplevel"]
        root = subprocess.run(command, capture_output=True, check=True).stdout.decode()[:-1]
    except (OSError, UnicodeError, subprocess.CalledProcessError):
        return False
    if Path(root) == Path(holon.__file__).resolve().parents[1]:
        return False  # Holon runs from this checkout, so the sandbox keeps all of it read-only.
    declined = home.folder("tui", "declined") / _digest(root)
    if declined.exists() or api.call(ops.agents.status(agent_id=MAIN)).active_workspace == root:
        return False
    note(f"\nThis is the repository {root}.")
    if typer.confirm(f"Let the agent {MAIN} work in it?", default=True, err=True):
        api.call(ops.workspaces.attach(agent_id=MAIN, path=root))
        return True
    write_private(declined, root.encode())
    note("`/workspace .` attaches it later.")
    return False


def _open_tui(api: ApiClient, home: Home, agent_id: str | None, greeting: str = "") -> None:
    from holon_gateways.tui.app import WorkbenchApp
    from holon_gateways.tui.connection import BusLink, Dial, GatewayLink
    from holon_gateways.tui.typed_ahead import typed_ahead
    from holon_gateways.tui.widgets.message_input import guard_pastes

    dial: Dial = functools.partial(BusLink.dial, functools.partial(_bus_url, home))
    if api.url:
        dial = functools.partial(GatewayLink.dial, api.url, api.token or "", api.ca_file)
    # What libraries log would land in the middle of the screen.
    logging.getLogger().addHandler(logging.NullHandler())
    guard_pastes()
    with typed_ahead() as typed:
        app = WorkbenchApp(
            dial,
            urlsplit(api.url).netloc if api.url else "bus",
            home.path / "tui" / f"{_digest(api.url) if api.url else 'local'}.json",
            agent_id=agent_id,
            path_on_host=functools.partial(_path_on_host, api),
            greeting=greeting,
            typed=typed,
        )
        app.run()
    if app.fault:
        raise app.fault
    again = f"holon tui --connect {api.url}" if api.url else "holon"
    note(f"The agents go on. `{again}` brings you back.")


def _bus_url(home: Home) -> str:
    if os.environ.get("HOLON_BUS_URL"):
        return bus_url(home)
    if not is_locked(home):
        raise HolonError("unavailable", "Holon is not running: `holon daemon start` starts it.")
    pid_file = read_pid_file(home)
    return (pid_file and pid_file.options.outside_bus) or bus_url(home)


def _path_on_host(api: ApiClient, path: str) -> str:
    with contextlib.suppress(CommandError):
        return api.path_on_host(path) or path
    return path


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
