"""One read for all who ask at the same moment."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedRead(Generic[T]):
    """The read begins after each of them has asked, so it is as fresh as their own would be."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._next: asyncio.Task[T] | None = None

    def __call__(self) -> Awaitable[T]:
        if self._next is None:
            self._next = asyncio.create_task(self._begin())
            # Its callers may all have gone by the time that it fails.
            self._next.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(self._next)

    async def _begin(self) -> T:
        self._next = None
        return await self._read()
