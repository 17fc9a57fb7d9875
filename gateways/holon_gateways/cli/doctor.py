"""`holon doctor`: everything that could keep Holon from working here, with what to do about it."""

import asyncio
import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from holon.records import HolonError
from holon_bus.config_files import load_settings
from holon_bus.home import Home
from holon_bus.server.binary import look_for_server, server_version
from holon_gateways.checkup import Finding, check_all
from holon_gateways.cli.api import Api
from holon_gateways.cli.flags import AsJson
from holon_gateways.cli.output import CommandError, show, table
from holon_gateways.cli.progress import waiting
from holon_gateways.daemon import control
from holon_gateways.daemon.children import ROLES
from holon_gateways.daemon.endpoint import local_endpoint

_NO_SANDBOX = "`guarded` commands run with no sandbox, and stricter modes refuse them."


def doctor(
    call: Annotated[bool, typer.Option(help="Really ask the model and GitHub.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check the bus, the model, the sandbox, git, GitHub and the disk. Exits 1 on a failure.

    A running daemon does the checks, with its own PATH and keys. Otherwise this shell's count.

    Example: holon doctor --no-call
    """
    home = Home.from_env()
    with waiting("Checking") if sys.stderr.isatty() else contextlib.nullcontext():
        checks = [_run(name, check, home) for name, check in CHECKS.items()]
        checks += _as_the_daemon_sees_it(home, call)
    ok = all(check["status"] != "fail" for check in checks)
    rows = [[check["status"], check["name"], check["detail"]] for check in checks]
    show(as_json, {"ok": ok, "checks": checks}, table(rows))
    raise typer.Exit(0 if ok else 1)


def _as_the_daemon_sees_it(home: Home, call: bool) -> list[dict[str, str]]:
    checks: list[dict[str, str]] = []
    try:
        return list(Api().post("/api/control/doctor", call=call))
    except CommandError as error:
        if local_endpoint(home):
            detail = f"The daemon could not check, so what follows is this shell's view. {error}"
            checks.append({"name": "view", "status": "warn", "detail": detail})
    return checks + asyncio.run(check_all(home, None, call=call))


def _run(name: str, check: Callable[[Home], Finding], home: Home) -> dict[str, str]:
    try:
        status, detail = check(home)
    except (HolonError, CommandError, OSError) as error:
        status, detail = "fail", str(error)
    return {"name": name, "status": status, "detail": detail}


def _home(home: Home) -> Finding:
    nearest = next(path for path in (home.path, *home.path.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return "fail", f"{nearest} is not a folder that you can write to. Set HOLON_HOME to one."
    if nearest == home.path and nearest.stat().st_mode & 0o077:
        return "warn", f"Others may look into it. Run `chmod 700 {home.path}`."
    return "ok", str(home.path)


def _server(home: Home) -> Finding:
    if os.environ.get("HOLON_BUS_URL"):
        return "ok", "Not needed: HOLON_BUS_URL names a server."
    remarks: list[str] = []
    path = look_for_server(load_settings(home).bus.server_binary, remarks.append)
    if path is None:
        return "warn", " ".join([*remarks, "None is here yet. `holon daemon start` obtains one."])
    version = ".".join(map(str, server_version(path) or ()))
    return "ok", " ".join([f"{version} at {path}", *remarks])


def _daemon(home: Home) -> Finding:
    status = control.status(home)
    if not status.running:
        return "warn", "It is not running. Start it with `holon daemon start`."
    alive = {process.role for process in status.processes}
    if down := [role for role in ROLES if role not in alive]:
        return "fail", f"Down: {', '.join(down)}. See `holon daemon logs`."
    Api().get("/healthz")
    if problem := Api().get("/api/handshake")["runtime"]["config_error"]:
        return "warn", f"It keeps the last good settings. {problem}"
    return "ok", f"Running at {status.url}"


def _sandbox(home: Home) -> Finding:
    """Only a host's worker can tell whether its sandbox works."""
    if not control.status(home).running:
        if path := shutil.which("sandbox-exec" if sys.platform == "darwin" else "bwrap"):
            return "ok", f"{path}, which is tried once the daemon runs."
        return "warn", f"{_NO_SANDBOX} Install bubblewrap."
    api, findings = Api(), []
    for host in sorted({agent["identity"]["host"] for agent in api.get("/api/agents/list")}):
        try:
            state = api.get(f"/api/hosts/{host}/sandbox")
        except CommandError as error:
            findings.append((False, f"{host}: {error}"))
            continue
        works = state["guarded"] and state["strict"]
        said = "`workspace` and `read-only` refuse commands:" if state["guarded"] else _NO_SANDBOX
        said = f"{state['tool']}." if works else said
        findings.append((works, f"{host}: {said} {state['detail']}".strip()))
    status = "ok" if all(works for works, _ in findings) else "warn"
    return status, " ".join(text for _, text in findings)


def _library(home: Home) -> Finding:
    if not control.status(home).running:
        return "ok", "Skills and templates are checked while the daemon runs."
    if not (problems := Api().get("/api/library/problems")):
        return "ok", "No skill or template is broken."
    more = f" {len(problems) - 10} more are at /api/library/problems." * (len(problems) > 10)
    return "warn", " ".join(f"{one['host']}: {one['text']}" for one in problems[:10]) + more


CHECKS = {
    "home": _home,
    "nats-server": _server,
    "daemon": _daemon,
    "sandbox": _sandbox,
    "library": _library,
}
