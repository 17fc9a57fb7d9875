"""Three real nats-servers on loopback, as one JetStream cluster."""

import asyncio
import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from holon.domain.records import HolonError
from holon_bus.server.embedded_config import HOST, free_port
from holon_bus.transport.connection import Connection
from support.bus import OutsideBus
from support.needs import require


class Node(OutsideBus):
    """Has `start`, `kill` and `stop`, and keeps its ports and store across them."""

    def __init__(self, folder: Path, port: int, route: int, routes: list[int], binary) -> None:
        super().__init__(folder, binary=binary)
        self.name, self.port, self.url = folder.name, port, f"nats://{HOST}:{port}"
        self._server = type(self._server)(self._server.command, port, self.url)
        settings = {
            "server_name": self.name,
            "listen": f"{HOST}:{port}",
            "jetstream": {"store_dir": str(folder), "sync_interval": "always"},
            "cluster": {
                "name": "holon",
                "listen": f"{HOST}:{route}",
                "routes": [f"nats://{HOST}:{other}" for other in routes if other != route],
            },
        }
        self._config.write_text(json.dumps(settings, indent=1))

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None


async def form(servers, url: str, folders) -> None:
    """On a busy machine, a new 2.10 cluster now and then never finds all three of its peers."""
    for _ in range(4):
        connection, give_up = Connection(), time.monotonic() + 25
        await connection.dial(url, None, 30)
        try:
            while time.monotonic() < give_up:
                with contextlib.suppress(HolonError):
                    await connection.api("STREAM.CREATE.PROBE", name="PROBE", num_replicas=3)
                    await connection.api("STREAM.DELETE.PROBE")
                    return
                await asyncio.sleep(0.1)
        finally:
            await connection.close()
        for server in servers:
            server.kill()
        for store in [store for folder in folders for store in folder.rglob("jetstream")]:
            shutil.rmtree(store)
        for server in servers:
            server.start()
    raise TimeoutError("The cluster did not form.")


class Cluster:
    """Entering it starts the servers, and waits for their first election."""

    def __init__(self, folder: Path, binary: Path | None = None) -> None:
        if binary is None:
            require("current-nats")  # Holon refuses a cluster of older ones.
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, free = folder, set()
        while len(free) < 6:
            free.add(free_port(HOST))
        ports, routes = list(free)[:3], list(free)[3:]
        self.nodes = [Node(folder / f"n{i}", ports[i], routes[i], routes, binary) for i in range(3)]
        self.url = ",".join(node.url for node in self.nodes)

    def __enter__(self):
        try:
            for node in self.nodes:
                node.start()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, form(self.nodes, self.url, [self._folder])).result()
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
