"""Requests that outlive the death of whoever took them.

Nothing tells a caller that its request died with a host or with the bus. So it is sent again now
and then under the same id, and whoever is still working on that id lets the repeat pass.
"""

import asyncio
import uuid

from holon_bus.connection import Connection

REQUEST_ID = "Holon-Request-Id"
REPEAT_SECONDS = 2.0


async def insist(connection: Connection, subject: str, data: bytes, timeout: float) -> bytes:
    """The first answer, or the first failure. Only for requests that change nothing."""
    headers = {REQUEST_ID: uuid.uuid4().hex}
    tries: list[asyncio.Task[bytes]] = []
    try:
        while not (ended := [one for one in tries if one.done()]):
            tries.append(asyncio.create_task(connection.request(subject, data, timeout, headers)))
            await asyncio.wait(tries, timeout=REPEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return min(ended, key=lambda one: one.exception() is not None).result()
    finally:
        for one in tries:
            one.cancel()
