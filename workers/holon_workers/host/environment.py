"""The environment of every program that runs for an agent."""

import os
import re
from pathlib import Path

from holon.records import HolonError
from holon_bus.config_files import load_profiles
from holon_workers.host.paths import Place
from holon_workers.host.sandbox.bounds import Bounds

UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GH_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PYTHONUNBUFFERED": "1",
}
_HOLONS = re.compile(r"HOLON_(HOME|BUS_\w+|\w+_FILE)")
_NOT_WHEN_STRICT = re.compile(
    r"(?i)(.*_)?(TOKENS?|SECRETS?|KEY|APIKEY|PASSPHRASE|CREDENTIALS?|PAT)(_FILE|_ID|_BASE)?"
    r"|.*(PASSWORD|PASSWD|AUTHTOKEN)|SSH_\w+|TMUX\w*|DBUS_\w+|DOCKER_HOST|GPG_AGENT_INFO"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR"
)
_CACHES = {
    "XDG_CACHE_HOME": "",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "npm_config_cache": "npm",
    "YARN_CACHE_FOLDER": "yarn",
    "YARN_GLOBAL_FOLDER": "yarn-global",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "CARGO_HOME": "cargo",
    "GOCACHE": "go-build",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg/mod",
    "GRADLE_USER_HOME": "gradle",
}


def environment(place: Place) -> dict[str, str]:
    """The host worker's own, with no secret but those that the policy grants."""
    inherited = place.secrets.without({k: v for k, v in os.environ.items() if not _HOLONS.match(k)})
    if place.bounds.temp:
        moved = _moved(place.bounds, place.bounds.temp)
        # npm reads its variables in either case.
        kept = (k for k in inherited if not (_NOT_WHEN_STRICT.fullmatch(k) or k.lower() in moved))
        inherited = {name: inherited[name] for name in kept} | moved
    return inherited | UNATTENDED | _granted(place)


def _moved(bounds: Bounds, temp: Path) -> dict[str, str]:
    """A shared cache would carry one agent's code into others' builds, so each has its own."""
    moved = {name: str(temp.parent / "cache" / folder) for name, folder in _CACHES.items()}
    # A version manager's folder may be a link in /run.
    entries = [
        entry
        if entry[:1] != "/" or bounds.access(Path(entry)) == "read"
        else os.path.realpath(entry)
        for entry in os.get_exec_path()
    ]
    # A socket's path must be short.
    short = "/tmp" if bounds.rules.get(Path("/tmp")) == "temp" else str(temp)
    return moved | {"TMPDIR": short, "PATH": os.pathsep.join(entries)}


def _granted(place: Place) -> dict[str, str]:
    wanted = place.confinement.secrets if place.confinement else {}
    profiles = load_profiles(place.home) if wanted else {}
    for variable, name in wanted.items():
        if name not in profiles:
            text = (
                f"The policy gives {variable} the credential profile {name}, which this host lacks."
            )
            hint = f"The operator can store it with `holon config credentials set {name} --stdin`."
            raise HolonError("not_found", text, hint)
    return {variable: profiles[name].material for variable, name in wanted.items()}
