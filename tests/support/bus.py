"""A real nats-server for a temporary home."""

import functools
import json
import signal
import subprocess
import time
from pathlib import Path
from typing import Self

from holon_bus.local.home import Home
from holon_bus.server.embedded_config import HOST, EmbeddedServer, free_port, prepare_server
from holon_bus.server.nats_binary import look_for_server
from support.needs import require


@functools.cache
def server_binary() -> Path:
    """The machine's nats-server. Tests never download one."""
    found = look_for_server()
    if found is None:
        raise RuntimeError("There is no nats-server here. Run ./scripts/test, which obtains one.")
    return found


def old_server_binary() -> Path:
    """The oldest server that Holon runs on, which has the sequence fault."""
    return require("oldest-nats")


class BusProcess:
    """Can be started again after `kill` or `stop`, on the same port and store."""

    def __init__(self, home: Home, binary: Path | None = None) -> None:
        self._server = prepare_server(home, binary or server_binary())
        self._log = home.folder("logs") / "bus.log"
        self._process: subprocess.Popen[bytes] | None = None
        self.url = self._server.url

    def start(self) -> Self:
        assert self._process is None, "the bus is already running"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._server.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 30
        while not self._server.answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"nats-server did not start:\n{self._log.read_text()}")
            time.sleep(0.01)
        return self

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def stop(self) -> None:
        self._end(signal.SIGINT)

    def _end(self, how: signal.Signals) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.send_signal(how)
        try:
            process.wait(10)
        finally:
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class OutsideBus(BusProcess):
    """A server as an operator would run it, with these settings or this configuration's text."""

    def __init__(self, folder: Path, text: str = "", binary=None, **settings) -> None:
        folder.mkdir(exist_ok=True)
        self.port, self._config = free_port(HOST), folder / "nats.conf"
        self.url = f"nats://{HOST}:{self.port}"
        self._server = EmbeddedServer(
            (str(binary or server_binary()), "--config", str(self._config)), self.port, self.url
        )
        self._log, self._process = folder / "bus.log", None
        self.configure(text, **settings)

    def configure(self, text: str = "", **settings) -> None:
        settings["listen"] = f"{HOST}:{self.port}"
        settings["jetstream"] = {"store_dir": str(self._config.parent)} | settings.get(
            "jetstream", {}
        )
        self._config.write_text(text + json.dumps(settings, indent=1)[1:-1])
        if self._process:
            self._process.send_signal(signal.SIGHUP)
