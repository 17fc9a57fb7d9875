"""`holon open`."""

import os
import sys
import webbrowser
from typing import Annotated

import typer

from holon_bus.home import Home
from holon_gateways.cli.api import Api, connected
from holon_gateways.cli.flags import AsJson
from holon_gateways.cli.onboard import start_daemon
from holon_gateways.cli.output import note, show
from holon_gateways.daemon.endpoint import local_endpoint


@connected
def open_gui(
    api: Api,
    browser: Annotated[bool, typer.Option(help="Start a browser, or only print the link.")] = True,
    as_json: AsJson = False,
) -> None:
    """Open the web workbench, signed in. The daemon is started if need be.

    Example: holon open --no-browser
    """
    if api.url is None and local_endpoint(home := Home.from_env()) is None:
        start_daemon(home)
    link = api.post("/api/sign-in-links")
    show(as_json, link, link["url"])
    if not as_json:
        opened = browser and _has_screen() and webbrowser.open(link["url"])
        how = "Opened in your browser." if opened else "Open this in a browser."
        note(f"{how} The link works once, for five minutes.")


def _has_screen() -> bool:
    """Without one, Python would start a text browser, which cannot run the pages."""
    named = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "darwin" or any(os.environ.get(name) for name in named)
