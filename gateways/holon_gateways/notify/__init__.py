"""Notifications out. One gateway at a time reads the journal, and runs a courier per target."""

import asyncio
import contextlib
from datetime import datetime

from holon_bus.bus import Bus
from holon_bus.client import Client
from holon_bus.connection import Unreachable
from holon_bus.home import Home
from holon_bus.lease import Lease
from holon_bus.news import News
from holon_bus.resting import resting
from holon_gateways.notify.courier import Courier

LOOK_SECONDS = 0.25


async def run(bus: Bus, home: Home) -> None:
    holon, news, lease = Client(bus), News(bus), Lease(bus, "notifier")
    couriers: dict[tuple[str, datetime], tuple[Courier, asyncio.Task[None]]] = {}
    async with (
        resting(bus.connection, "notify") as rest,
        lease.standing_by(),
        asyncio.TaskGroup() as group,
    ):
        while True:
            busy = True
            with contextlib.suppress(Unreachable):
                targets = {(t.name, t.created_at): t for t in await holon.internal.targets.all()}
                busy = bool(targets)
                if targets and not await lease.hold():
                    targets = {}
                for gone in couriers.keys() - targets.keys():
                    couriers.pop(gone)[1].cancel()
                for new in targets.keys() - couriers.keys():
                    courier = Courier(holon, home, news, targets[new])
                    couriers[new] = courier, group.create_task(courier.run())
                if targets:
                    async for _ in news.gather(min(t.after_commit for t in targets.values())):
                        for courier, _task in couriers.values():
                            courier.bell.set()
            await rest(LOOK_SECONDS, busy=busy)
