"""Keeping an AgentInbox delivering, where its address is known.

It holds further news back until an activation is acked. So what is owed goes on the bus before
the delivery is answered, and a loop fetches the items that were left out, stores them, and acks.
It also gives up on a target that keeps failing, as Holon's do while it is down, and tells nobody.
"""

import asyncio
import contextlib
import logging
import time
from urllib.parse import unquote

from cachetools import TTLCache

from holon.outside import OutsideEvent
from holon.records import HolonError, Record
from holon.sources import Source
from holon.text import headline
from holon_bus import layout
from holon_bus.buckets import Bucket
from holon_bus.bus import Bus
from holon_bus.client import Client
from holon_bus.home import Home
from holon_bus.lease import one_at_a_time
from holon_bus.resting import resting
from holon_gateways.sources import intake
from holon_gateways.sources.agentinbox.activations import KIND, Activation, fallback_resource
from holon_gateways.sources.agentinbox.api import FAILURES, Api, Target, connect

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
RESUME_SECONDS = 120
LONGEST_PAUSE = 60
FAILURES_BEFORE_NOTICE = 3


class Debt(Record):
    source: str
    inbox: str
    """AgentInbox's own id for the agent."""
    agent_id: str
    """Ours, if the activation came to a callback URL."""
    through: str | None
    hints: tuple[OutsideEvent, ...]
    """They stand in for the items that were left out, if those cannot be fetched."""
    failures: int = 0
    due: float = 0

    @property
    def key(self) -> str:
        return "owed." + layout.token(f"{self.source} {self.agent_id} {self.inbox}")


async def owe(bus: Bus, source: Source, activation: Activation, agent_id: str = "") -> None:
    """Call it once the activation's events are stored. It covers all earlier ones of its inbox."""
    if source.address:
        debt = Debt(
            source=source.name,
            inbox=activation.agentId,
            agent_id=agent_id,
            through=activation.latestEntryId,
            hints=tuple(activation.hints(source.name, agent_id)),
        )

        def joined(old: Debt | None) -> Debt:
            old = old or debt
            return debt.but(failures=old.failures, through=debt.through or old.through)

        await _debts(bus).change(debt.key, joined)


async def run(bus: Bus, home: Home) -> None:
    async with resting(bus.connection, "sources") as rest:
        while True:
            with contextlib.suppress(HolonError):
                if any(source.address for source in await Client(bus).internal.sources.all()):
                    break
            await rest(LOOK_SECONDS, busy=False)
    await one_at_a_time(bus, "agentinbox", _settle_debts, _resume_targets)


async def _settle_debts(bus: Bus) -> None:
    holon = Client(bus)
    while True:
        try:
            sources = {s.name: s for s in await holon.internal.sources.all() if s.address}
            for debt in await _debts(bus).under("owed") if sources else ():
                if debt.due <= time.time():
                    await _attempt(holon, debt, sources.get(debt.source))
        except HolonError as error:
            log.debug("AgentInbox's acks wait: %s", error.error)
        await asyncio.sleep(LOOK_SECONDS)


async def _attempt(holon: Client, debt: Debt, source: Source | None) -> None:
    left, topic = None, f"agentinbox {debt.source}"
    try:
        if source:
            async with connect(source.address) as api:
                await _settle(holon, api, source, debt)
    except FAILURES as error:
        await intake.store(holon, debt.hints, debt.agent_id)
        pause = min(2 ** min(debt.failures, 10) / 2, LONGEST_PAUSE)
        left = debt.but(failures=debt.failures + 1, due=time.time() + pause)
        if source and left.failures == FAILURES_BEFORE_NOTICE:
            why = headline(str(error).partition("\n")[0] or type(error).__name__, 200)
            text = f"AgentInbox at {source.address} cannot be read or acked, so its news is late"
            await holon.internal.notices.post(topic, f"{text}: {why}\nHolon keeps trying.")
    else:
        if debt.failures >= FAILURES_BEFORE_NOTICE:
            await holon.internal.notices.post(topic, None)
    await _debts(holon.bus).change(debt.key, lambda now: left if now == debt else now)


async def _settle(holon: Client, api: Api, source: Source, debt: Debt) -> None:
    # A callback URL lets its holder wake one agent, not have any inbox read out and emptied.
    if debt.agent_id:
        owners = [await _owner(holon, source, one) for one in await api.targets(debt.inbox)]
        if debt.agent_id not in owners:
            log.warning("The inbox %r has no callback URL of %s", debt.inbox, debt.agent_id)
            await intake.store(holon, debt.hints, debt.agent_id)
            return
    if debt.hints:
        unread = await api.unread(debt.inbox)
        events = unread.item_events(debt.source, fallback_resource(debt.inbox, debt.agent_id))
        # Older versions list entries, among which a digest is all there is of its items.
        digests = any(entry.kind != "item" for entry in unread.entries or ())
        await intake.store(holon, [*events, *(debt.hints if digests else ())], debt.agent_id)
    if debt.through:
        await api.ack(debt.inbox, debt.through)


async def _resume_targets(bus: Bus) -> None:
    holon = Client(bus)
    asked: TTLCache[Source, bool] = TTLCache(1000, RESUME_SECONDS)
    while True:
        try:
            for source in await holon.internal.sources.all():
                if source.address and source not in asked:
                    asked[source] = True
                    async with connect(source.address) as api:
                        await _resume(holon, api, source)
        except FAILURES as error:
            log.info("AgentInbox's targets will be checked later: %r", error)
        await asyncio.sleep(LOOK_SECONDS)


async def _resume(holon: Client, api: Api, source: Source) -> None:
    for inbox in await api.stalled():
        for target in await api.targets(inbox):
            agent_id = await _owner(holon, source, target)
            if target.is_offline and agent_id is not None:
                # It does not tell of what came meanwhile until something more comes.
                summary = "AgentInbox had stopped delivering. There may be unread items."
                missed = Activation(kind=KIND, agentId=inbox, summary=summary)
                await owe(holon.bus, source, missed, agent_id)
                await api.resume(inbox, target)
                log.info("Resumed the deliveries of the inbox %r", inbox)


async def _owner(holon: Client, source: Source, target: Target) -> str | None:
    """The agent whose callback URL it is; nothing for the source's hook; None if it is neither."""
    path = unquote(target.url.partition("?")[0]).rstrip("/")
    if path.endswith(f"/{source.name}/{source.secret}"):
        return ""
    try:
        return await holon.internal.callbacks.owner(path.rpartition("/")[2])
    except HolonError as error:
        if error.code != "forbidden":
            raise
        return None


def _debts(bus: Bus) -> Bucket[Debt]:
    return Bucket(bus.connection, bus.codec, "callbacks", Debt)
