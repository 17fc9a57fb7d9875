"""`holon source`."""

from typing import Annotated, Literal

import typer

from holon_gateways.cli.api import Api, connected, segment
from holon_gateways.cli.flags import AsJson, Cursor, Limit, read_text, show_page
from holon_gateways.cli.output import fields, show

app = typer.Typer(help="Set up ways in for events.", no_args_is_help=True)


@app.command()
@connected
def add(
    api: Api,
    name: str,
    kind: Annotated[Literal["github", "webhook", "agentinbox", "nats"], typer.Option()],
    secret_stdin: Annotated[
        bool, typer.Option("--secret-stdin", help="Read the secret. Default: generate one.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add a source, and say where it delivers."""
    secret = read_text("-").strip() if secret_stdin else None
    added = api.post("/api/sources", name=name, kind=kind, secret=secret)
    show(as_json, added, fields({"URL": added["url"], "Secret": added["secret"]}))


@app.command("list")
@connected
def list_sources(
    api: Api, limit: Limit = 100, cursor: Cursor = None, as_json: AsJson = False
) -> None:
    """List the sources, without their secrets."""
    found = api.get("/api/sources", limit=limit, cursor=cursor)
    columns = {"NAME": lambda one: one["name"], "KIND": lambda one: one["kind"]}
    show_page(as_json, found, limit, columns, "None. `holon source add` makes one.")


@app.command()
@connected
def remove(api: Api, name: str, as_json: AsJson = False) -> None:
    """Refuse a source's deliveries from now on. Its events stay."""
    removed = api.post(f"/api/sources/{segment(name)}/remove")
    show(as_json, removed, f"Removed {removed['name']}.")
