"""Publishing outside events."""

import json
import uuid
from typing import Any

from holon.agents import valid_name
from holon.outside import OutsideEvent
from holon.records import HolonError, Record
from holon.resources import canonical
from holon.text import size
from holon_bus import layout
from holon_bus.bus import now
from holon_bus.client.sender import Sender

MAX_EVENT_BYTES = 25 * 2**20


class Published(Record):
    ok: bool = True
    id: str
    seq: int
    resource: str
    duplicate: bool


class Events:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def publish(
        self,
        resource: str,
        *,
        type: str = "",
        id: str | None = None,
        data: Any = None,
        source: str = "api",
    ) -> Published:
        """Returns once it is stored. The same source and id within a week is a duplicate."""
        event = OutsideEvent(
            id=id or self._sender.key or uuid.uuid4().hex,
            source=valid_name(source, "source name"),
            resource=canonical(resource),
            type=type,
            data=json.dumps(data, ensure_ascii=False),
            received_at=now(),
        )
        if size(event.data) > MAX_EVENT_BYTES:
            raise HolonError("too_large", "The event is over the limit of 25 MB.")
        if max(len(event.id), len(event.type)) > 512:
            raise HolonError("invalid", "An event's id and type have at most 512 characters.")
        seq, duplicate = await self._sender.bus.store(layout.events(event.source), event, event.id)
        return Published(id=event.id, seq=seq, resource=event.resource, duplicate=duplicate)
