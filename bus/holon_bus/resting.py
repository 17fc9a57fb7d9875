"""Lets a loop that looks at buckets sleep while it has nothing to do and they do not change."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from holon_bus.connection import Connection

IDLE_SECONDS = 10
"""Word of a change is not stored, so it can be lost."""
ALERT_SECONDS = 2
"""The word comes before the change is stored, so one look after it would not do."""


class Rest:
    def __init__(self) -> None:
        self._stirred, self._stirred_at = asyncio.Event(), time.monotonic()

    def stir(self) -> None:
        self._stirred_at = time.monotonic()
        self._stirred.set()

    async def __call__(self, seconds: float, *, busy: bool) -> None:
        """Sleeps for so long if the loop is busy or was lately stirred, and else until it is."""
        if not busy and time.monotonic() > self._stirred_at + ALERT_SECONDS:
            self._stirred.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._stirred.wait()
        await asyncio.sleep(seconds)


@contextlib.asynccontextmanager
async def resting(connection: Connection, *buckets: str) -> AsyncIterator[Rest]:
    async def heard(_: object) -> None:
        rest.stir()

    rest = Rest()
    async with contextlib.AsyncExitStack() as stack:
        connection.on_reconnect.add(stir := rest.stir)
        stack.callback(connection.on_reconnect.discard, stir)
        for bucket in buckets:
            await stack.enter_async_context(connection.listen(f"$KV.{bucket}.>", heard))
        yield rest
