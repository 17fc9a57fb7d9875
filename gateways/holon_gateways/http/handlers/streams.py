"""Streams long replies: the journal and changed records as server-sent events, and downloads."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Any

from fastapi import Header, Query
from pydantic import BeforeValidator
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from holon.display.transcript import JournalEvent
from holon.domain.agents import valid_name
from holon.domain.records import HolonError, Record
from holon_bus.backup.create import Backup
from holon_bus.client.base import EventNumber
from holon_bus.client.internal.change_feed import KINDS, changes
from holon_gateways.admin.history_export import MEDIA_TYPES, Format, document
from holon_gateways.http.gateway_state import Method, RequestContext, route_options

KEEP_ALIVE_SECONDS = 10
_EVENT_STREAM = "text/event-stream"
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_RECORD_NAMES: dict[type[Record], str] = {kind: name for name, kind in KINDS.items()}
_LastEventId = Annotated[
    int | None, Header(ge=0, lt=2**62), BeforeValidator(lambda given: given or None)
]


class _ClosingResponse(StreamingResponse):
    """Closes its generator. Starlette abandons it if the client leaves during a write."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert isinstance(self.body_iterator, AsyncGenerator)
        async with contextlib.aclosing(self.body_iterator):
            await super().__call__(scope, receive, send)


def _streams(*media_types: str) -> Callable[[Method], Method]:
    # A response class with a media type would give it to the documented errors too.
    content: dict[str, Any] = {media_type: {} for media_type in media_types}
    return route_options(response_class=StreamingResponse, responses={200: {"content": content}})


class StreamHandlers(RequestContext):
    @_streams(_EVENT_STREAM)
    async def stream_journal(
        self,
        agent_id: str | None = None,
        after_seq: EventNumber = None,
        last_event_id: _LastEventId = None,
        live: bool = False,
    ) -> StreamingResponse:
        """Stream events from now, or from where to resume. `live` adds unstored text with no id."""
        if agent_id is not None:  # Checked now, while the reply can still be an error.
            agent_id = await self.client.internal.known_agent(agent_id)
        # The header wins, because a browser that reconnects repeats its first URL.
        after, opening = after_seq if last_event_id is None else last_event_id, ": open\n"
        if after is None:
            after = await self.client.history.position()
            # A client that is cut off before its first event needs a place to resume from too.
            opening += f"id: {after}\n"
        return self._event_stream(opening, self.client.history.follow(agent_id, after, live=live))

    @_streams(_EVENT_STREAM)
    async def stream_changes(self) -> StreamingResponse:
        """Stream each `agent`, `work_item`, `task`, `timer`, `ask`, `brief` or `setup` as written.

        The first event is a `setup`. Read the lists after it, and again after each reconnection.
        """
        return self._event_stream("", changes(self.gateway.bus))

    @_streams("application/zip")
    async def backup(
        self,
        keys: bool = False,
        without_hosts: Annotated[str, Query(description="Names, with commas between.")] = "",
    ) -> StreamingResponse:
        """Download a backup. One that fails on the way ends as a broken response."""
        left_out = [valid_name(name, "host name") for name in without_hosts.split(",") if name]
        backup = Backup(self.gateway.bus, self.gateway.home, keys=keys, without_hosts=left_out)
        await backup.check()
        return _ClosingResponse(backup.chunks(), headers=_UNBUFFERED, media_type="application/zip")

    @_streams(*MEDIA_TYPES.values())
    async def export(
        self, agent_id: str, format: Format = "jsonl", work_item_id: str | None = None
    ) -> StreamingResponse:
        """Download what the journal still holds of an agent or of one WorkItem, oldest first."""
        agent_id = await self.client.internal.known_agent(agent_id)
        if work_item_id is not None:
            work_item_id = (await self.client.work.get(work_item_id, agent_id)).id
        parts = document(self.client, agent_id, work_item_id, format)
        return _ClosingResponse(parts, media_type=MEDIA_TYPES[format])

    def _event_stream(self, opening: str, records: AsyncGenerator[Record]) -> StreamingResponse:
        frames = _frames(opening, records, self.gateway.stop)
        return _ClosingResponse(frames, headers=_UNBUFFERED, media_type=_EVENT_STREAM)


async def _frames(
    opening: str, records: AsyncGenerator[Record], stop: asyncio.Event
) -> AsyncGenerator[str]:
    stopping, coming = asyncio.create_task(stop.wait()), asyncio.ensure_future(anext(records))
    try:
        if opening:
            yield f"{opening}\n"
        # If the bus is lost the stream ends, and the client resumes it.
        with contextlib.suppress(HolonError):
            while not stop.is_set():
                await asyncio.wait(
                    (stopping, coming), timeout=KEEP_ALIVE_SECONDS, return_when="FIRST_COMPLETED"
                )
                if coming.done():
                    record, coming = coming.result(), asyncio.ensure_future(anext(records))
                    yield f"{_frame_head(record)}\ndata: {record.model_dump_json()}\n\n"
                else:
                    yield ": keep-alive\n\n"
    finally:
        stopping.cancel()
        coming.cancel()
        # Starlette cancels every await of a response whose client has left.
        await asyncio.shield(_close(records, coming))


async def _close(records: AsyncGenerator[Record], last_read: asyncio.Future[Record]) -> None:
    await asyncio.gather(last_read, return_exceptions=True)
    await records.aclose()


def _frame_head(record: Record) -> str:
    if isinstance(record, JournalEvent):
        return f"id: {record.event_seq}\nevent: {record.type}"
    return f"event: {_RECORD_NAMES.get(type(record), 'live')}"
