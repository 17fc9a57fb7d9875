"""A loop of the gateway."""

from holon_bus.bus import Bus
from holon_bus.home import Home


async def run(bus: Bus, home: Home) -> None:
    return
