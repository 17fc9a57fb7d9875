"""What interactive clients need beyond the records: their changes, and help with composing."""

import contextlib
from collections.abc import AsyncIterable
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from holon.records import HolonError
from holon_bus.client.changes import KINDS, changes
from holon_bus.client.composing import Composing, ModelChoice
from holon_bus.client.sender import Queued
from holon_gateways.http.bodies import Strict
from holon_gateways.http.gateway import AGENT, CONTROL, Holon, This, Who

router = APIRouter(tags=["screens"])

_NAMES = {kind: name for name, kind in KINDS.items()}


class Words(Strict):
    text: str


async def _composing(request: Request, holon: Holon, caller: Who) -> Composing:
    return Composing(holon.bus, caller.name, getattr(request.state, "idempotency_key", None))


Composer = Annotated[Composing, Depends(_composing)]


@router.get("/api/changes/stream", response_class=EventSourceResponse)
async def stream(holon: Holon, gateway: This) -> AsyncIterable[ServerSentEvent]:
    """Each `agent`, `work_item`, `task`, `timer`, `ask`, `brief` or `setup` as it is written.

    The first event is a `setup`. Read the lists after it, and again after each reconnection.
    """
    with contextlib.suppress(HolonError):
        async with contextlib.aclosing(changes(holon.bus, gateway.stop)) as records:
            async for record in records:
                yield ServerSentEvent(event=_NAMES[type(record)], raw_data=record.model_dump_json())


@router.get("/api/models")
async def models(composer: Composer) -> list[ModelChoice]:
    """Those in use or in the settings, then the other known ones of their providers."""
    return await composer.models()


@router.get(AGENT + "/folder")
async def folder(composer: Composer, agent_id: str, path: str = "") -> list[str]:
    """The names in a folder on the agent's host, from its active workspace."""
    return await composer.folder(agent_id, path)


@router.post(CONTROL + "/general/prompt")
async def tell_general(composer: Composer, agent_id: str, body: Words) -> Queued:
    """A prompt for the general conversation, even while an item has a question open."""
    return await composer.tell_general(agent_id, body.text)
