"""Standing subscriptions, and the events that have come."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from holon.subscriptions import Subscription
from holon_bus.client.events import EventView
from holon_gateways.http.bodies import Name, Strict
from holon_gateways.http.gateway import AGENT, CONTROL, Cursor, Holon, Limit

router = APIRouter(tags=["events"])


class NewSubscription(Strict):
    resource: str
    type: Name = "*"
    match: dict[str, Any] | None = None
    open_work_item: str | None = None
    workspace: Name | None = None
    backfill: bool = False


@router.get("/api/subscriptions")
async def all_subscriptions(
    holon: Holon, limit: Limit = 100, cursor: Cursor = None
) -> list[Subscription]:
    return await holon.subscriptions.list(limit=limit, cursor=cursor)


@router.get(AGENT + "/subscriptions")
async def subscriptions(
    holon: Holon, agent_id: str, limit: Limit = 100, cursor: Cursor = None
) -> list[Subscription]:
    return await holon.subscriptions.list(agent_id, limit=limit, cursor=cursor)


@router.post(CONTROL + "/subscriptions")
async def subscribe(holon: Holon, agent_id: str, body: NewSubscription) -> Subscription:
    return await holon.subscriptions.add(agent_id, **dict(body))


@router.post("/api/subscriptions/{subscription_id}/remove")
async def unsubscribe(holon: Holon, subscription_id: str, body: Strict) -> Subscription:
    return await holon.subscriptions.remove(subscription_id)


@router.get("/api/events")
async def outside_events(
    holon: Holon,
    resource: str | None = None,
    source: str | None = None,
    limit: Limit = 50,
    cursor: Annotated[int | None, Query(ge=1, lt=2**62)] = None,
) -> list[EventView]:
    """Outside events, newest first, each with where it went. The cursor is a `seq`."""
    return await holon.events.list(resource=resource, source=source, limit=limit, cursor=cursor)


@router.get("/api/events/{seq:int}")
async def outside_event(holon: Holon, seq: int) -> EventView:
    return await holon.events.get(seq)
