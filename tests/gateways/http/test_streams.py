"""An event stream lets go of its source when the client leaves, with no help from the collector."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from holon.domain.records import Record
from holon_gateways.http.handlers.streams import StreamHandlers


@pytest.mark.parametrize("is_writing", [True, False])
async def test_the_source_is_closed_when_the_client_leaves(is_writing):
    left, closed, writes = asyncio.Event(), asyncio.Event(), itertools.count(1)

    async def source():
        try:
            for _ in range(100 if is_writing else 1):
                yield Record()
            await asyncio.Event().wait()
        finally:
            closed.set()

    async def send(message):
        if next(writes) == 2:  # The first record, after the headers.
            asyncio.get_running_loop().call_later(0.01, left.set)
            if is_writing:  # The client has stopped reading.
                await asyncio.Event().wait()

    async def receive():
        await left.wait()
        return {"type": "http.disconnect"}

    handlers, records = SimpleNamespace(gateway=SimpleNamespace(stop=asyncio.Event())), source()
    response = StreamHandlers._event_stream(handlers, "", records)
    await response({"type": "http"}, receive, send)
    await asyncio.wait_for(closed.wait(), 30)
