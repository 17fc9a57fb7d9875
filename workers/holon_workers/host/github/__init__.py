"""The host's GitHub calls."""

import contextlib
from collections.abc import AsyncIterator

from holon_bus.bus import Bus
from holon_bus.home import Home
from holon_workers.host.handlers import Handlers


@contextlib.asynccontextmanager
async def serve(bus: Bus, home: Home, host: str) -> AsyncIterator[Handlers]:
    yield Handlers()
