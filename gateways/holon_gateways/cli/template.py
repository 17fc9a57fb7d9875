"""`holon template`."""

from typing import Annotated

import typer

from holon_gateways.cli import library
from holon_gateways.cli.api import Api, connected, segment
from holon_gateways.cli.flags import AsJson, completing
from holon_gateways.cli.output import fields, show, table

app = typer.Typer(
    help="List and install the roles that agents start from.\n\n"
    "Example: holon template info holon-reviewer",
    no_args_is_help=True,
)

Id = Annotated[
    str, typer.Argument(metavar="TEMPLATE", autocompletion=completing("/api/templates", "name"))
]


@app.command("list")
@connected
def list_templates(api: Api, host: library.Host = None, as_json: AsJson = False) -> None:
    """List the templates. Use one with `holon agent create ID --template TEMPLATE`."""
    templates = api.get("/api/templates", host=host)
    rows = [[t["id"], "built in" if t["builtin"] else "installed", t["summary"]] for t in templates]
    show(as_json, templates, table(rows, ["ID", "KIND", "SUMMARY"]))
    library.note_problems(api, host=host or "local")


@app.command()
@connected
def info(api: Api, id: Id, host: library.Host = None, as_json: AsJson = False) -> None:
    """Show a template's role, skills and proposed policy."""
    template = api.get(f"/api/templates/{segment(id)}", host=host)
    facts = {key.capitalize(): template[key] for key in ("id", "name", "summary", "path")}
    facts |= {"Skills": ", ".join(template["skills"]), "Proposed policy": template["policy"]}
    show(as_json, template, f"{fields(facts)}\n\n{template['role'].rstrip()}")


@app.command()
@connected
def install(
    api: Api,
    source: library.Source,
    ref: library.Ref = None,
    path: library.Inside = None,
    names: library.Only = None,
    force: library.Force = False,
    host: library.Host = None,
    as_json: AsJson = False,
) -> None:
    """Install the templates in a folder or a git repository.

    Example: holon template install git@example.com:team/roles.git --name triage
    """
    where = {"source": library.located(api, source, host), "ref": ref, "path": path, "host": host}
    reply = api.post("/api/control/templates/install", names=names, force=force, **where)
    library.show_changes(as_json, reply)


@app.command()
@connected
def remove(api: Api, id: Id, host: library.Host = None, as_json: AsJson = False) -> None:
    """Move an installed template to the trash. Agents made from it keep their files."""
    library.show_changes(as_json, api.post("/api/control/templates/remove", id=id, host=host))
