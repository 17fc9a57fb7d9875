"""Refusing new input while the bus's disk is nearly full, so that accepted work can still end."""

import errno
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from holon.records import HolonError
from holon.settings import Settings, StorageSettings
from holon.storage import MB, in_units

SETTINGS_SECONDS = 2
HINT = "Make room: `holon doctor` shows what uses it. Work then goes on by itself."


class DiskFull(HolonError):
    def __init__(self, text: str) -> None:
        super().__init__("unavailable", text, HINT)


def floor(path: Path, settings: StorageSettings) -> int:
    """The free bytes below which input is refused. A small disk must stay usable."""
    return int(min(settings.min_free_mb * MB, shutil.disk_usage(path).total / 10))


def is_no_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class Room:
    def __init__(self, settings: Callable[[], Awaitable[Settings]]) -> None:
        self.store: Path | None = None
        """The embedded server's folder. An outside server's disk cannot be seen from here."""
        self._settings = settings
        self._known, self._read_at = StorageSettings(), -math.inf

    def shortage(self, size: int = 0) -> str | None:
        """In words, if there is one. It asks nothing of the bus, which may be down from it."""
        if self.store is None:
            return None
        free, least = shutil.disk_usage(self.store).free, floor(self.store, self._known)
        if free - size >= least:
            return None
        return (
            f"The disk is full: {in_units(free)} is free, and Holon keeps {in_units(least)} "
            "for work under way."
        )

    async def require(self, size: int = 0) -> None:
        """Call it before any part of new input is stored."""
        if self.store and time.monotonic() > self._read_at + SETTINGS_SECONDS:
            self._read_at = time.monotonic()
            self._known = (await self._settings()).storage
        if text := self.shortage(size):
            raise DiskFull(f"{text} Nothing was stored.")
