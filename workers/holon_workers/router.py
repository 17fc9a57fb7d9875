"""The router: sends each outside event to the work that follows its resource."""

import asyncio
import logging
from weakref import WeakValueDictionary

from holon.outside import OutsideEvent
from holon_bus import layout
from holon_bus.bus import Bus
from holon_bus.codec import Undecodable
from holon_bus.connection import Stored
from holon_bus.queues import Consumer
from holon_bus.routes import Routed

log = logging.getLogger(__name__)


async def route_events(bus: Bus) -> None:
    in_order: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def route(stored: Stored) -> None:
        try:
            event = await bus.codec.decode(OutsideEvent, stored.data)
        except Undecodable as error:
            log.warning("Passed over event %d on %r. %s", stored.seq, stored.subject, error)
            return
        async with in_order.setdefault(event.resource, asyncio.Lock()):
            await bus.unheld_world()
            routed = Routed(event, stored.seq, stored.seq, await bus.deeds.author(event, wait=True))
            for link in event.links:
                await bus.routes.link(link, stored.seq)
            await bus.standing.offer(
                routed, {} if event.only_for else await bus.routes.route(routed)
            )

    await Consumer(bus.connection, layout.ROUTER, route, limit=128).run()
