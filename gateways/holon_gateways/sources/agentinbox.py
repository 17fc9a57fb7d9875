"""AgentInbox: taking its activations in, and, where its address is known, settling them.

It holds further news back until an activation is acked. So what is owed goes on the bus before
the delivery is answered, and a loop fetches the items that were left out, stores them, and acks.
"""

import asyncio
import contextlib
import logging
import time
from urllib.parse import quote

import httpx
from pydantic import ValidationError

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
from holon_gateways.http.bodies import read_json
from holon_gateways.sources import activations, intake
from holon_gateways.sources.activations import Activation, Inbox
from holon_gateways.sources.delivery import BadSignatureError, Delivery

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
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


def receive(source: Source, delivery: Delivery) -> list[OutsideEvent]:
    if not delivery.holds(source.secret):
        raise BadSignatureError("The URL does not end in this source's secret.")
    return events_of(source, activations.read(read_json(delivery.body)))


def events_of(source: Source, activation: Activation, agent_id: str = "") -> list[OutsideEvent]:
    names = source.name, _fallback(activation.agentId, agent_id)
    return activation.item_events(*names) + ([] if source.address else activation.hints(*names))


async def owe(bus: Bus, source: Source, activation: Activation, agent_id: str = "") -> None:
    """Call it once the activation's events are stored. It covers all earlier ones of its inbox."""
    if source.address:
        debt = Debt(
            source=source.name,
            inbox=activation.agentId,
            agent_id=agent_id,
            through=activation.latestEntryId,
            hints=tuple(activation.hints(source.name, _fallback(activation.agentId, agent_id))),
        )
        await _debts(bus).change(
            debt.key, lambda old: debt.but(failures=old.failures if old else 0)
        )


async def run(bus: Bus, home: Home) -> None:
    async with resting(bus.connection, "sources") as rest:
        while True:
            with contextlib.suppress(HolonError):
                if any(source.address for source in await Client(bus).sources.all()):
                    break
            await rest(LOOK_SECONDS, busy=False)
    await one_at_a_time(bus, "agentinbox", _settle_debts)


async def _settle_debts(bus: Bus) -> None:
    holon = Client(bus)
    while True:
        try:
            addresses = {s.name: s.address for s in await holon.sources.all() if s.address}
            for debt in await _debts(bus).under("owed") if addresses else ():
                if debt.due <= time.time():
                    await _attempt(holon, debt, addresses.get(debt.source))
        except HolonError as error:
            log.debug("AgentInbox's acks wait: %s", error.error)
        await asyncio.sleep(LOOK_SECONDS)


async def _attempt(holon: Client, debt: Debt, address: str | None) -> None:
    left, topic = None, f"agentinbox {debt.source}"
    try:
        if address:
            await _settle(holon, debt, address)
    except (httpx.HTTPError, httpx.InvalidURL, HolonError, ValidationError) as error:
        await intake.store(holon, debt.hints, debt.agent_id)
        pause = min(2 ** min(debt.failures, 10) / 2, LONGEST_PAUSE)
        left = debt.but(failures=debt.failures + 1, due=time.time() + pause)
        if left.failures == FAILURES_BEFORE_NOTICE:
            why = headline(str(error).partition("\n")[0] or type(error).__name__, 200)
            text = f"AgentInbox at {address} cannot be read or acked, so its news is late: {why}"
            await holon.asks.notice(topic, f"{text}\nHolon keeps trying.")
    else:
        if debt.failures >= FAILURES_BEFORE_NOTICE:
            await holon.asks.notice(topic, None)
    await _debts(holon.bus).change(debt.key, lambda now: left if now == debt else now)


async def _settle(holon: Client, debt: Debt, address: str) -> None:
    socket = address if address.startswith("/") else None
    inbox = f"{'http://localhost' if socket else address}/agents/{quote(debt.inbox, safe='')}/inbox"
    transport = await asyncio.to_thread(httpx.AsyncHTTPTransport, uds=socket)  # It loads CAs.
    async with httpx.AsyncClient(transport=transport, timeout=10, trust_env=False) as http:
        if debt.hints:
            reply = (await http.get(f"{inbox}/items")).raise_for_status()
            unread = Inbox.model_validate(read_json(reply.content))
            if unread.items is None and unread.entries is None:
                raise HolonError("invalid", "Its answer lists no items.")
            events = unread.item_events(debt.source, _fallback(debt.inbox, debt.agent_id))
            # Older versions list entries, among which a digest is all there is of its items.
            digests = any(entry.kind != "item" for entry in unread.entries or ())
            await intake.store(holon, [*events, *(debt.hints if digests else ())], debt.agent_id)
        if debt.through:
            reply = await http.post(f"{inbox}/ack", json={"throughEntryId": debt.through})
            if reply.status_code != 404:  # It has dropped that entry, or the whole inbox.
                reply.raise_for_status()


def _fallback(inbox: str, agent_id: str) -> str:
    return intake.agent_resource(agent_id) if agent_id else f"agentinbox:{inbox}"


def _debts(bus: Bus) -> Bucket[Debt]:
    return Bucket(bus.connection, bus.codec, "callbacks", Debt)
