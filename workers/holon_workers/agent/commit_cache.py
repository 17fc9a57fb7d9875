"""A worker's cache of commits and blobs, neither of which ever changes. It is bounded in bytes."""

import asyncio
import contextlib
from collections.abc import Iterable
from functools import partial

from cachetools import LRUCache

from holon.domain.records import HolonError
from holon.engine.events import Commit
from holon_bus.bus import Bus
from holon_bus.store.codec import pack
from holon_bus.store.journal import LoadedAgent
from holon_bus.transport.concurrency import map_concurrently
from holon_bus.transport.connection import Unreachable

CACHED_COMMIT_BYTES = 64 * 2**20
CACHED_BLOB_BYTES = 32 * 2**20
_EVENT_BYTES = 3000
"""The memory of an event's Python objects, beside its text."""


class MissingCommit(HolonError):
    def __init__(self, address: int) -> None:
        super().__init__("not_found", f"The journal lacks the commit after {address}.")
        self.address = address


class CommitCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._commits = LRUCache[tuple[str, int], Commit](CACHED_COMMIT_BYTES, _memory)
        self._blobs: LRUCache[str, bytes] = LRUCache(CACHED_BLOB_BYTES, getsizeof=len)

    def remember(self, loaded: LoadedAgent) -> None:
        if loaded.head:
            self._cache_commit(loaded.head)

    async def commits(self, agent_id: str, addresses: Iterable[int]) -> dict[int, Commit]:
        cached = {address: self._commits.get((agent_id, address)) for address in addresses}
        found = {address: commit for address, commit in cached.items() if commit}
        missing = [address for address in cached if address not in found]
        read = await map_concurrently(partial(self._read, agent_id), missing)
        return found | dict(zip(missing, read, strict=True))

    async def _read(self, agent_id: str, address: int) -> Commit:
        if (commit := await self._bus.journal.at_address(agent_id, address)) is None:
            raise MissingCommit(address)
        self._cache_commit(commit)
        return commit

    async def put(self, data: bytes) -> str:
        """Store a blob even if it is cached, since the bus collects unused blobs."""
        self._cache_blob(name := await self._bus.codec.put_blob(data), data)
        return name

    async def renew(self, *names: str | None) -> None:
        """Store blobs again, waiting out a bus outage, since the caller holds a paid-for reply."""
        while True:
            try:
                for name in filter(None, names):
                    await self.put(await self.get(name))
                return
            except Unreachable:
                await asyncio.sleep(0.2)

    async def get(self, name: str) -> bytes:
        if (data := self._blobs.get(name)) is None:
            self._cache_blob(name, data := await self._bus.codec.get_blob(name))
        return data

    def _cache_commit(self, commit: Commit) -> None:
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._commits[commit.agent_id, commit.prev] = commit

    def _cache_blob(self, name: str, data: bytes) -> None:
        if len(data) <= CACHED_BLOB_BYTES:
            self._blobs[name] = data


def _memory(commit: Commit) -> int:
    return len(pack(commit.model_dump())) + _EVENT_BYTES * len(commit.events)
