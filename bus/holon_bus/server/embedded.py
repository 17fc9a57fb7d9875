"""How nats-server is run for one home, and where that home's bus is."""

import json
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from holon.records import HolonError
from holon_bus.home import Home, write_private
from holon_bus.server.ports import free_port, is_free

HOST = "127.0.0.1"
USER = "holon"
ACCOUNT = "HOLON"


@dataclass(frozen=True)
class EmbeddedServer:
    command: tuple[str, ...]
    port: int
    url: str = field(repr=False)

    def answers(self) -> bool:
        """Whether it greets a client, which it does only once JetStream has loaded the store."""
        try:
            with socket.create_connection((HOST, self.port), timeout=1) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False


def prepare_server(home: Home, binary: Path) -> EmbeddedServer:
    """Write the server's configuration. The caller sees to it that only one runs on a home."""
    folder = home.folder("bus")
    # Keeping the port lets workers that outlive a restart of the bus reconnect.
    port = _remembered_port(home)
    if port is None or not is_free(HOST, port):
        port = free_port(HOST)
    account = {"jetstream": "enabled", "users": [{"user": USER, "password": _password(home)}]}
    config = {
        "listen": f"{HOST}:{port}",
        "max_payload": 8 * 1024 * 1024,
        # The default syncs every two minutes, so a power cut would lose acknowledged writes.
        "jetstream": {"sync_interval": "always"},
        "accounts": {ACCOUNT: account},
    }
    write_private(folder / "server.conf", json.dumps(config, indent=2).encode())
    write_private(folder / "port", f"{port}\n".encode())
    # Paths go on the command line, where they need no quoting.
    command = (str(binary), "--config", str(folder / "server.conf"), "--store_dir", str(folder))
    return EmbeddedServer(command, port, _url(home, port))


def bus_url(home: Home) -> str:
    """Where to connect, credentials included: HOLON_BUS_URL, else the embedded server."""
    if outside := os.environ.get("HOLON_BUS_URL"):
        return outside
    port = _remembered_port(home)
    if port is None:
        raise HolonError(
            "unavailable",
            f"No bus has been started for {home.path}.",
            "Run `holon daemon start`, or set HOLON_BUS_URL.",
        )
    return _url(home, port)


def without_credentials(url: str) -> str:
    """A bus URL, or a comma-separated list of them, made fit to show."""
    servers = re.split(r",\s*(?=\w+://)", url)
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", server) for server in servers)


def _url(home: Home, port: int) -> str:
    return f"nats://{USER}:{_password(home)}@{HOST}:{port}"


def _password(home: Home) -> str:
    home.folder("bus")
    return home.secret("bus/password")


def _remembered_port(home: Home) -> int | None:
    try:
        port = int((home.path / "bus" / "port").read_text())
    except (FileNotFoundError, ValueError):
        return None
    return port if 0 < port < 65_536 else None
