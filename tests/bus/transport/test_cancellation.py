"""A task that is cancelled inside nats-py ends, though nats-py swallows the cancellation."""

import asyncio
import contextlib

import pytest

from holon_bus.transport.connection import Connection


@pytest.mark.parametrize("step", ["connect", "close"])
async def test_a_swallowed_cancellation_is_raised(monkeypatch, step):
    async def swallow(*_, **__):
        inside.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    async def nothing():
        pass

    connection, inside = Connection(), asyncio.Event()
    monkeypatch.setattr(connection.nats, "close", nothing)
    monkeypatch.setattr(connection.nats, step, swallow)
    work = (
        connection.close() if step == "close" else connection.dial("nats://127.0.0.1:1", None, 60)
    )
    task = asyncio.create_task(work)
    await inside.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
