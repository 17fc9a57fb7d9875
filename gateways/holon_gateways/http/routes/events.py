"""Events from outside."""

from typing import Any

from fastapi import APIRouter
from pydantic import StrictInt

from holon_bus.client.events import Published
from holon_gateways.http.bodies import Strict
from holon_gateways.http.gateway import Holon

router = APIRouter(tags=["events"])


class NewEvent(Strict):
    resource: str
    type: str | None = None
    id: str | StrictInt | None = None
    source: str | None = None
    data: Any = None


@router.post("/api/events", status_code=202)
async def publish(holon: Holon, body: NewEvent) -> Published:
    """Wakes the WorkItems that follow the resource. The same source and id is a duplicate."""
    return await holon.events.publish(
        body.resource,
        type=body.type or "",
        id=None if body.id is None else str(body.id),
        data=body.data,
        source=body.source or "api",
    )
