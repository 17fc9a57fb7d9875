"""Letting one suspect agent have the worker to itself, so that a crash points at it alone."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable


class Gate:
    def __init__(self) -> None:
        self._sharing = self._waiting = self._kept_out = 0
        self._alone: object | None = None
        self._changed = asyncio.Event()

    @property
    def is_taken(self) -> bool:
        return self._alone is not None

    def keeps_others_out(self, who: object) -> bool:
        return self._alone is who and self._waiting > 0

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        self._kept_out += 1
        try:
            await self._until(lambda: self._alone is None)
        finally:
            self._kept_out -= 1
            self._changed.set()
        self._sharing += 1
        try:
            yield
        finally:
            self._sharing -= 1
            self._changed.set()

    async def enter_alone(self, who: object) -> None:
        """Those that a suspect has kept out come before the next suspect."""
        await self._until(lambda: self._alone is who or not (self._alone or self._kept_out))
        self._alone = who
        await self._until(lambda: self._sharing == 0)

    def leave(self, who: object) -> None:
        if self._alone is who:
            self._alone = None
            self._changed.set()

    async def _until(self, holds: Callable[[], bool]) -> None:
        self._waiting += 1
        try:
            while not holds():
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._waiting -= 1
