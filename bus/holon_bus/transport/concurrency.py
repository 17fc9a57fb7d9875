"""Asyncio helpers that overlap or share slow requests, and run loops until a shutdown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Generic, TypeVar

A = TypeVar("A")
T = TypeVar("T")
Loop = Coroutine[Any, Any, None]

BATCH_SIZE = 16


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait until the event is set or the time is up, and return whether it was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


@contextlib.contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raise a cancellation that the block swallowed, as nats-py does in connecting and closing."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def map_concurrently(do: Callable[[A], Awaitable[T]], things: Sequence[A]) -> list[T]:
    """Await `do` on each thing, in concurrent batches. A failure is raised after its batch."""
    results: list[T] = []
    for start in range(0, len(things), BATCH_SIZE):
        group = map(do, things[start : start + BATCH_SIZE])
        for result in await asyncio.gather(*group, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def hedged(attempt: Callable[[], Coroutine[Any, Any, T]], seconds: float | None) -> T:
    """Start a new attempt every `seconds` until one ends, and return or raise its outcome."""
    tries: list[asyncio.Task[T]] = []
    try:
        while not (ended := [one for one in tries if one.done()]):
            tries.append(asyncio.create_task(attempt()))
            await asyncio.wait(tries, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return min(ended, key=lambda one: one.exception() is not None).result()
    finally:
        for one in tries:
            one.cancel()


class SharedRead(Generic[T]):
    """Serves simultaneous callers with one read, which starts after all of them have asked."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._next: asyncio.Task[T] | None = None

    def __call__(self) -> Awaitable[T]:
        if self._next is None:
            self._next = asyncio.create_task(self._begin())
            # Retrieve any exception, since all the callers may have gone by then.
            self._next.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(self._next)

    async def _begin(self) -> T:
        self._next = None
        return await self._read()


@contextlib.asynccontextmanager
async def run_until(stop: asyncio.Event, *loops: Loop) -> AsyncIterator[None]:
    """Run the loops, and once `stop` is set run the block and cancel them. One failure ends all."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop) for loop in loops]
        await stop.wait()
        yield
        for task in tasks:
            task.cancel()
