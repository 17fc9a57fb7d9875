"""`holon event`: events from outside. The agents' own are under `holon events`."""

from typing import Annotated

import typer

from holon_gateways.cli.api import Api, connected
from holon_gateways.cli.flags import AsJson, read_json
from holon_gateways.cli.output import show

app = typer.Typer(help="Tell Holon that something happened outside.", no_args_is_help=True)


@app.command()
@connected
def publish(
    api: Api,
    resource: Annotated[str, typer.Option(help="What it is about, such as deploy:staging.")],
    type: Annotated[str | None, typer.Option(help="What happened.")] = None,
    id: Annotated[str | None, typer.Option(help="A repeat with this id is dropped.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON", help="The payload, or - to read it from stdin.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Who sends it. Default: api.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wake the WorkItems that follow a resource.

    Example: holon event publish --resource deploy:staging --type finished --data '{"ok": true}'
    """
    payload = None if data is None else read_json(data, "--data")
    event = api.post(
        "/api/events", resource=resource, type=type, id=id, data=payload, source=source
    )
    done = "Already had" if event["duplicate"] else "Published"
    show(as_json, event, f"{done} {event['id']} for {event['resource']}.")
