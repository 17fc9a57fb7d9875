"""The processes of a daemon, as data: what each one runs, and with what environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from holon_bus.home import Home
from holon_gateways.daemon.options import Options

ROLES = ("agent", "host", "router", "gateway")

# -P keeps the working directory, which agents can write to, off the import path.
ROLE_COMMAND = (sys.executable, "-P", "-m", "holon_gateways.daemon.roles")


@dataclass(frozen=True)
class ChildSpec:
    role: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)


def role_spec(
    home: Home,
    role: str,
    bus_url: str,
    options: Options,
    *,
    host_name: str | None = None,
    role_command: Sequence[str] = ROLE_COMMAND,
) -> ChildSpec:
    command = [*role_command, role]
    if host_name:
        command += ["--host-name", host_name]
    # Secrets travel in the environment, since any user can read a command line.
    environment = os.environ | {
        "HOLON_HOME": str(home.path.absolute()),
        "HOLON_BUS_URL": bus_url,
        "PWD": str(home.path.absolute()),
    }
    environment.pop("HOLON_CONTROL_TOKEN", None)
    if role == "gateway":
        command += ["--host", options.listen_host, "--port", str(options.port)]
        command += ["--access", options.access]
        for flag, path in (("--tls-cert", options.tls_cert), ("--tls-key", options.tls_key)):
            command += [flag, str(path)] if path else []
        if options.token:
            environment["HOLON_CONTROL_TOKEN"] = options.token
    return ChildSpec(role, command, environment)
