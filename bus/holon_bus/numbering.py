"""Keeping the sequences of the queues rising, which their consumers and the cursors rely on.

When a queue's last file empties, nats-server 2.10 deletes it before it notes its last sequence.
Killed in between, it gives out old sequences again, and such a message would pass for done. So
after each connection, nothing is stored until the queues are past what they have delivered.
"""

import asyncio
import logging

from holon_bus import layout
from holon_bus.connection import Connection

log = logging.getLogger(__name__)

MARGIN = 1000
"""The server writes down its deliveries a moment late."""


class Numbering:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._checking = connection, asyncio.Lock()
        self._checked: int | None = None

    async def assure(self) -> None:
        """The message must be sent straight after, with nothing awaited in between."""
        while self._checked != await self._connection.generation():
            async with self._checking:
                generation = await self._connection.generation()
                # A cluster has its log to go by, and there a consumer may be ahead of a replica.
                if self._checked != generation and not self._connection.in_cluster:
                    for stream in filter(layout.is_queue, layout.STREAMS):
                        await self._mend(stream)
                self._checked = generation

    async def _mend(self, stream: str) -> None:
        connection = self._connection
        # In this order, so that all who find the fault at once have the same goal.
        consumers = (await connection.api(f"CONSUMER.LIST.{stream}"))["consumers"] or ()
        delivered = max((one["delivered"]["stream_seq"] for one in consumers), default=0)
        state = await connection.state(stream)
        if (seq := state["last_seq"]) >= delivered:
            return
        log.warning("%s fell back from %d to %d, and is moved on.", stream, delivered, seq)
        goal, gap = delivered + MARGIN, layout.GAPS[stream]
        if not state["messages"]:  # Only an empty stream can jump.
            await connection.api(f"STREAM.PURGE.{stream}", seq=goal)
        while seq < goal:
            seq, _ = await connection.append(gap, b"")
            if seq >= goal or seq % MARGIN == 0:
                await connection.purge(stream, gap, seq + 1)
