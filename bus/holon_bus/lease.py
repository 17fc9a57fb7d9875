"""A duty that one process has at a time. Like an agent's claim, it lasts while its holder answers.

So an idle holder writes nothing, a dead one is replaced at once, and no clocks are compared.
"""

import contextlib
import uuid
from collections.abc import AsyncIterator

from holon.records import Record
from holon_bus.buckets import Bucket
from holon_bus.bus import Bus
from holon_bus.connection import Unreachable

PATIENCE_SECONDS = 5


class Holder(Record):
    id: str

    @property
    def subject(self) -> str:
        return f"holon.leases.{self.id}"


class Lease:
    def __init__(self, bus: Bus, bucket: str) -> None:
        self._bus, self._me = bus, Holder(id=uuid.uuid4().hex)
        self._holders = Bucket(bus.connection, bus.codec, bucket, Holder)

    @contextlib.asynccontextmanager
    async def standing_by(self) -> AsyncIterator[None]:
        async def answer(holder: Holder) -> Holder:
            return holder

        async with self._bus.answering(self._me.subject, Holder, answer):
            yield

    async def hold(self) -> bool:
        """Whether the duty is ours. Ask again and again: a frozen holder loses it."""
        holder = await self._holders.get("lease")
        if holder == self._me:
            return True
        if holder is not None:
            with contextlib.suppress(Unreachable):
                await self._bus.ask(holder.subject, holder, Holder, PATIENCE_SECONDS)
                return False
        await self._holders.change("lease", lambda now: self._me if now == holder else now)
        return await self._holders.get("lease") == self._me
