"""What all deliveries over HTTP share: the source's own reading, the limits, and storing."""

from collections.abc import Callable

from holon.outside import OutsideEvent
from holon.records import Record
from holon.sources import Kind, Source
from holon_bus.client import Client
from holon_bus.client.events import Published, checked
from holon_gateways.sources.delivery import Delivery
from holon_gateways.sources.github import webhooks as github

RECEIVERS: dict[Kind, Callable[[Source, Delivery], list[OutsideEvent]]] = {
    "github": github.receive,
}


class Accepted(Record):
    ok: bool = True
    duplicate: bool
    """Whether all of its events had come before."""
    events: tuple[Published, ...]


async def store(holon: Client, events: list[OutsideEvent]) -> Accepted:
    stored = [await holon.events.store(event) for event in [*map(checked, events)]]
    return Accepted(
        duplicate=all(e.duplicate for e in stored) and bool(stored), events=tuple(stored)
    )
