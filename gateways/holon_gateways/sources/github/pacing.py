"""The API as the poller uses it: it waits out rate limits, and leaves agents a share."""

import asyncio
import time
from dataclasses import dataclass

from holon_bus.github import notices
from holon_bus.github.api import (
    Api,
    RateLimited,
    Refused,
    Reply,
    header_number,
    server_time,
    until_reset,
)
from holon_bus.github.token import how_to_set
from holon_gateways.sources.github.denials import Denials

AGENTS_SHARE = 0.1
AFTER_REFUSAL_SECONDS = 300
"""GitHub locks out those who keep trying a bad token. A new token gets a new `PacedApi`."""
_SAME_CLOCK_SECONDS = 5


@dataclass
class PacedApi(Api):
    ahead: float = 0
    """How far GitHub's clock is ahead of ours."""
    _not_before: float = 0

    def __post_init__(self) -> None:
        self.denials = Denials(self.bus)

    async def send(
        self, method: str, target: str, body: str | None = None, etag: str | None = None
    ) -> Reply:
        tries = 0
        while True:
            while (pause := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                return self._noted(await super().send(method, target, body, etag))
            except RateLimited as limit:
                self._pause(min(limit.seconds * 2 ** min(tries, 6), 3600))
                tries += 1
                if self.token is None:
                    text = "Without a token GitHub allows 60 requests an hour, so polling is slow."
                    await notices.tell(
                        self.bus, notices.TOKEN, f"{text} {how_to_set(self.settings)}"
                    )
            except Refused:
                self._pause(AFTER_REFUSAL_SECONDS)
                raise

    def is_since(self, stamp: float, since: float) -> bool:
        """`stamp` is by GitHub's clock, in whole seconds, and `since` by ours."""
        return stamp >= int(since + self.ahead)

    def _noted(self, reply: Reply) -> Reply:
        ahead = server_time(reply) - time.time()
        self.ahead = ahead if abs(ahead) > _SAME_CLOCK_SECONDS else 0
        left, limit = (header_number(reply, f"x-ratelimit-{n}") for n in ("remaining", "limit"))
        if self.token and left is not None and left <= (limit or 0) * AGENTS_SHARE:
            self._pause(until_reset(reply))
        return reply

    def _pause(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + seconds)
