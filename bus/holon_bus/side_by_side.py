"""Requests that need not wait for one another, since each round trip is slow on a busy bus."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

A = TypeVar("A")
T = TypeVar("T")

AT_ONCE = 16


async def in_groups(do: Callable[[A], Awaitable[T]], things: Sequence[A]) -> list[T]:
    """They begin in order. A failure is raised once its group has ended, and none follows."""
    results: list[T] = []
    for start in range(0, len(things), AT_ONCE):
        group = map(do, things[start : start + AT_ONCE])
        for result in await asyncio.gather(*group, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def repeated(attempt: Callable[[], Coroutine[Any, Any, T]], seconds: float | None) -> T:
    """The first answer, or the first failure, of tries that begin so many seconds apart."""
    tries: list[asyncio.Task[T]] = []
    try:
        while not (ended := [one for one in tries if one.done()]):
            tries.append(asyncio.create_task(attempt()))
            await asyncio.wait(tries, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return min(ended, key=lambda one: one.exception() is not None).result()
    finally:
        for one in tries:
            one.cancel()
