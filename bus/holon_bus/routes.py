"""From an event's resource to the threads that follow it.

The router indexes an event and then reads the routes; a follower writes its route and then reads
the index. Whichever way they interleave, one of them sees the other, and the agent drops repeats.
"""

from typing import TYPE_CHECKING

from holon.effects import AddRoute, DropRoute
from holon.inputs import Input, Signal
from holon.messages import Origin
from holon.outside import OutsideEvent, digest
from holon.records import Record
from holon_bus import layout
from holon_bus.buckets import Bucket

if TYPE_CHECKING:
    from holon_bus.bus import Bus


class Route(Record):
    follow_id: str
    agent_id: str
    thread: str
    after_seq: int


class Followers(Record):
    routes: tuple[Route, ...]


class Routes:
    def __init__(self, bus: "Bus") -> None:
        self._bus = bus
        self._followers = Bucket(bus.connection, bus.codec, "routes", Followers)

    async def route(self, event: OutsideEvent, seq: int) -> list[Route]:
        """Returns where the event went."""
        await self._bus.connection.append(layout.index(event.resource), b"%d" % seq, id=str(seq))
        followers = await self._followers.get(layout.token(event.resource))
        routes = [r for r in followers.routes if seq > r.after_seq] if followers else []
        for route in routes:
            await self._send(route, event, seq)
        return routes

    async def add(self, agent_id: str, effect: AddRoute) -> None:
        route = Route(
            follow_id=effect.follow_id,
            agent_id=agent_id,
            thread=effect.thread,
            after_seq=effect.after_seq,
        )

        def with_route(old: Followers | None) -> Followers:
            return Followers(routes=tuple(dict.fromkeys((*(old.routes if old else ()), route))))

        await self._followers.change(layout.token(effect.resource), with_route)
        connection = self._bus.connection
        indexed = await connection.scan(layout.INDEX, layout.index(effect.resource))
        for seq in sorted({int(entry.data) for entry in indexed}):
            if seq > route.after_seq and (stored := await connection.at(layout.EVENTS, seq)):
                event = await self._bus.codec.decode(OutsideEvent, stored.data)
                await self._send(route, event, seq)

    async def drop(self, effect: DropRoute) -> None:
        def without_route(old: Followers | None) -> Followers | None:
            routes = tuple(r for r in old.routes if r.follow_id != effect.follow_id) if old else ()
            return Followers(routes=routes) if routes else None

        await self._followers.change(layout.token(effect.resource), without_route)

    async def _send(self, route: Route, event: OutsideEvent, seq: int) -> None:
        signal = Signal(
            thread=route.thread,
            follow_id=route.follow_id,
            resource=event.resource,
            text=digest(event),
        )
        given = Input(
            id=f"msg_{seq}-{route.thread.removeprefix('work_')}",
            created_at=event.received_at,
            origin=Origin(kind="event", name=event.source),
            events_seq=seq,
            body=signal,
        )
        await self._bus.send(route.agent_id, given)
