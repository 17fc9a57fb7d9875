"""The parts of repositories that the token may not read. Unlike a 304, each 403 costs a request."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from holon.text import fits
from holon_bus.bus import Bus
from holon_bus.github import notices
from holon_bus.github.api import Refused

T = TypeVar("T")

AGAIN_SECONDS = 900
CHECKS = "checks"
_ADVICE = {CHECKS: "A fine-grained token never may: use a classic one, or add a webhook."}


class Denials:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._denied_at: dict[tuple[str, str], float | None] = {}
        """By repository and part. None once it was read."""

    async def attempt(
        self, repository: str, part: str, read: Callable[[], Awaitable[T]]
    ) -> T | None:
        """None if it is denied, or lately was."""
        key = repository, part
        if (at := self._denied_at.get(key)) and time.monotonic() < at + AGAIN_SECONDS:
            return None
        try:
            found = await read()
        except Refused as refusal:
            if refusal.status != 403:
                raise
            text = f"Polling {repository} misses some events: the token may not read its {part}."
            await self._tell(key, f"{text} {_ADVICE.get(part, 'Check its permissions.')}")
            self._denied_at[key] = time.monotonic()
            return None
        if at or key not in self._denied_at:  # An earlier run or token may have left a notice.
            await self._tell(key, None)
            self._denied_at[key] = None
        return found

    async def keep_only(self, repositories: Sequence[str]) -> None:
        """Each of these may be a pattern."""
        for key, at in list(self._denied_at.items()):
            if not any(fits(pattern, key[0]) for pattern in repositories):
                if at:
                    await self._tell(key, None)
                del self._denied_at[key]

    async def _tell(self, key: tuple[str, str], text: str | None) -> None:
        await notices.tell(self._bus, "github:{} {}".format(*key), text)
