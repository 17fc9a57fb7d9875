"""Keeps a restored system from reaching anything external until the first `holon resume`.

An ordinary pause stops only models and their tool calls. Jobs, polling, acks and notifications go
on, and after a restore they could repeat or disturb what the original system does.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from holon.domain.agents import MAIN
from holon.domain.records import HolonError, Record
from holon.engine.inputs import Input, Notice
from holon_bus.bus import Bus
from holon_bus.client.base import send_as_runtime

KEY = "restore"
NOTICE = "restored"
"""The topic of the notice that asks the operator to resume."""


class RestoreMarker(Record):
    stage: Literal["unfinished", "finished"]
    owed: tuple[tuple[str, Input], ...] = ()
    """Input that the restore could not yet send, since those agents' inboxes were full."""


async def once_resumed(bus: Bus, loop: Callable[[], Awaitable[None]]) -> None:
    """Run the loop, but on a freshly restored system only after the operator has resumed it."""
    markers = bus.bucket("settings", RestoreMarker)
    while True:
        with contextlib.suppress(HolonError):  # The bus is down, or an inbox is still full.
            if (marker := await markers.get(KEY)) is None:
                break
            for agent_id, given in marker.owed:
                await bus.send(agent_id, given)
                await markers.change(KEY, partial(_without, given))
            if marker.stage == "finished" and not (await bus.shared_config()).paused:
                await _remove_notice(bus)
                await markers.change(KEY, lambda _: None)
                break
        await asyncio.sleep(0.2)
    await loop()


async def _remove_notice(bus: Bus) -> None:
    with contextlib.suppress(HolonError):  # A full inbox must not hold up the resumption.
        if await bus.agents.get(MAIN):
            await send_as_runtime(bus, MAIN, Notice(topic=NOTICE, text=None))


def _without(sent: Input, marker: RestoreMarker | None) -> RestoreMarker | None:
    return marker and marker.but(owed=tuple(one for one in marker.owed if one[1].id != sent.id))
