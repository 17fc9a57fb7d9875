"""Three real nats-servers on loopback, as one JetStream cluster."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from holon.records import HolonError
from holon_bus.connection import Connection
from holon_bus.server.embedded import HOST
from holon_bus.server.ports import free_port
from support.bus import OutsideBus


class Node(OutsideBus):
    """Has `start`, `kill` and `stop`, and keeps its ports and store across them."""

    def __init__(self, folder: Path, port: int, route: int, routes: list[int]) -> None:
        super().__init__(folder)
        self.name, self.port, self.url = folder.name, port, f"nats://{HOST}:{port}"
        self._server = type(self._server)(self._server.command, port, self.url)
        settings = {
            "server_name": self.name,
            "listen": f"{HOST}:{port}",
            "jetstream": {"store_dir": str(folder), "sync_interval": "always"},
            "cluster": {
                "name": "holon",
                "pool_size": -1,  # As in compose.yaml.
                "listen": f"{HOST}:{route}",
                "routes": [f"nats://{HOST}:{other}" for other in routes if other != route],
            },
        }
        self._config.write_text(json.dumps(settings, indent=1))

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None


class Cluster:
    """Entering it starts the servers, and does not wait for their election."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        free = set()
        while len(free) < 6:
            free.add(free_port(HOST))
        ports, routes = list(free)[:3], list(free)[3:]
        self.nodes = [Node(folder / f"n{i}", ports[i], routes[i], routes) for i in range(3)]
        self.url = ",".join(node.url for node in self.nodes)

    def __enter__(self):
        try:
            for node in self.nodes:
                node.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()

    def leader(self, stream: str, consumer: str = "") -> Node:
        """The running node that leads a stream or its consumer, once there is one. It blocks."""
        endpoint = f"CONSUMER.INFO.{stream}.{consumer}" if consumer else f"STREAM.INFO.{stream}"
        with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
            return thread.submit(asyncio.run, self._leader(endpoint)).result()

    async def _leader(self, endpoint: str) -> Node:
        connection, deadline = Connection(), time.monotonic() + 90
        await connection.dial(",".join(node.url for node in self.nodes if node.pid), None, 30)
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(HolonError):
                    name = (await connection.api(endpoint)).get("cluster", {}).get("leader")
                    for node in self.nodes:
                        if node.name == name and node.pid:
                            return node
                await asyncio.sleep(0.1)
        finally:
            await connection.close()
        raise TimeoutError(f"No leader answers {endpoint}")
