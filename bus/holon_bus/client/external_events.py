"""Publishes and lists outside events, and manages their sources and the subscriptions to them."""

import asyncio
import base64
import builtins
import contextlib
import json
import re
import secrets
import uuid
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from holon.display.event_search import SEARCHED_EVENTS
from holon.domain import external_events
from holon.domain.agents import valid_name
from holon.domain.external_events import ExternalEvent, Fate, Source, Subscription, canonical
from holon.domain.forges import FORGES, SELF_HOSTED, forge_pattern, forge_resource
from holon.domain.records import HolonError, Record, derive_id
from holon.domain.text import glob_match, headline, size
from holon_bus.bus import Bus, now
from holon_bus.client.access_tokens_and_sign_ins import new_secret
from holon_bus.client.base import ClientPart, Cursor, Limit, Name, NamedRecords, Sender
from holon_bus.local import plugins
from holon_bus.routing.event_routes import RoutedEvent
from holon_bus.store.codec import NewerFormat, Undecodable
from holon_bus.transport import layout

MAX_EVENT_BYTES = 25 * 2**20
MAX_SECRET = 1024
BUILT_IN_SOURCES = ("api", "callback")
BACKFILLED_EVENTS = 10_000
MAX_OBJECTIVE = 10_000
_SMALL_EVENT = 50_000


class Published(Record):
    ok: bool = True
    id: str
    seq: int
    resource: str
    duplicate: bool


class EventView(Record):
    seq: int
    id: str
    source: str
    resource: str
    also: tuple[str, ...]
    type: str
    summary: str
    received_at: datetime
    fates: tuple[Fate, ...]
    went: str
    """Where the event went, in words, or why it went nowhere."""
    data: Any = None
    """The event's payload. It is None in a list of events."""


class OutsideEvents(ClientPart):
    async def publish(
        self,
        resource: str,
        *,
        type: str = "",
        id: str | None = None,
        data: Any = None,
        source: str = "api",
    ) -> Published:
        """Store an event. One with the same source and id within a week is a duplicate.

        It raises `busy` while 10,000 of the source's events wait to be routed.
        """
        id = id or self._sender.key
        event = ExternalEvent(
            id=id or uuid.uuid4().hex,
            source=source,
            resource=await _resource(self._bus, resource),
            type=type.strip(),
            data=json.dumps(data, ensure_ascii=False),
            received_at=now(),
        )
        return (await EventLog(self._bus).store_all([event], can_repeat=bool(id)))[0]

    async def list(
        self,
        *,
        resource: str | None = None,
        source: str | None = None,
        limit: Limit = 50,
        cursor: Annotated[int | None, Field(ge=1, lt=2**62)] = None,
    ) -> builtins.list[EventView]:
        """List outside events, newest first, each with where it went. The cursor is a `seq`.

        In `resource`, `*` is any text. Such a pattern is tried on 5,000 events below the cursor.
        """
        below = min(cursor or 2**62, await self._bus.events_end() + 1)
        gone = await self._last_dropped_seq()
        seqs = [*range(below - 1, max(below - 1 - SEARCHED_EVENTS, gone), -1)]
        source = source and source.strip().lower()
        pattern = await _resource(self._bus, resource) if resource else "*"
        if "*" not in pattern:
            positions, pattern = await self._bus.routes.positions(pattern), "*"
            seqs = [seq for seq in reversed(positions) if gone < seq < below]
        found, routed = [], await EventLog(self._bus).routed()
        for seq in seqs:
            with contextlib.suppress(Undecodable, NewerFormat):
                event = await self._bus.routes.event(seq)
                fits = event and any(glob_match(pattern, one) for one in event.resources)
                if event and fits and source in (None, event.source):
                    found.append(await self._view(event, seq, routed))
            if len(found) == limit:
                break
        return found

    async def get(self, seq: int) -> EventView:
        """Return one event with its payload."""
        if not 0 < seq < 2**62 or (event := await self._bus.routes.event(seq)) is None:
            if 0 < seq <= await self._last_dropped_seq():
                text = f"Event {seq} was dropped: it was past the limits in the storage settings."
                raise HolonError("not_found", text, "`holon doctor` shows them.")
            raise HolonError("not_found", f"There is no event {seq}.", "See `holon event list`.")
        view = await self._view(event, seq, await EventLog(self._bus).routed())
        return view.but(data=json.loads(event.data))

    async def _last_dropped_seq(self) -> int:
        return max((await self._bus.connection.state(layout.EVENTS))["first_seq"] - 1, 0)

    async def _view(self, event: ExternalEvent, seq: int, routed: int) -> EventView:
        fates = await self._bus.routes.fates(seq)
        # An event that opens an item is then delivered to it. Show that as one delivery.
        noted = [fate.but(note="") for fate in fates if fate.note]
        fates = [fate for fate in fates if fate not in noted]
        nowhere = "nowhere: no work followed it, and no subscription covers it"
        went = "; ".join(dict.fromkeys(map(_describe, fates)))
        went = went or ("not routed yet" if seq > routed else nowhere)
        fields = event.model_dump(include=set(EventView.model_fields) - {"data", "summary"})
        summary = headline(event.summary or ("" if event.data == "null" else event.data), 300)
        return EventView(**fields, seq=seq, summary=summary, fates=tuple(fates), went=went)


class EventLog:
    """Appends to the stream of outside events. Sources and retention use it."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def store(self, event: ExternalEvent) -> Published:
        """Check and append an event. Its `key` also finds duplicates from other sources."""
        return (await self.store_all([event]))[0]

    async def store_all(
        self, events: Sequence[ExternalEvent], *, can_repeat: bool = True
    ) -> list[Published]:
        """Append events in order, unless one is invalid, or the disk or the backlog is full."""
        events, stored = [*map(checked, events)], list[Published]()
        await self._bus.disk_guard.require(sum(len(event.data) for event in events))
        # Small events stay in order when sent together. A large one first goes to the object store.
        step = 100 if all(len(event.data) < _SMALL_EVENT for event in events) else 1
        async with self._bus.event_backlog.admitting(events):
            for start in range(0, len(events), step):
                batch = events[start : start + step]
                # All are looked up first, so that the appends go out in order.
                finding = map(self._bus.event_receipts.find, batch)
                earlier = await asyncio.gather(*finding) if can_repeat else [None] * len(batch)
                append = partial(self._append, can_repeat=can_repeat)
                stored += await asyncio.gather(*map(append, batch, earlier))
        return stored

    async def _append(
        self, event: ExternalEvent, earlier: int | None, *, can_repeat: bool
    ) -> Published:
        if earlier:
            return Published(id=event.id, seq=earlier, resource=event.resource, duplicate=True)
        subject, data = layout.events(event.source), await self._bus.codec.encode(event)
        seq, duplicate = await self._bus.connection.append(
            subject, data, id=event.key or event.id, any_subject=bool(event.key)
        )
        if can_repeat:
            await self._bus.event_receipts.write(event, seq)
        return Published(id=event.id, seq=seq, resource=event.resource, duplicate=duplicate)

    async def routed(self) -> int:
        """Return the sequence number up to which the router has handled the events."""
        with contextlib.suppress(HolonError):  # No router has run yet.
            name = f"{layout.ROUTER.stream}.{layout.ROUTER.name}"
            info = await self._bus.connection.api(f"CONSUMER.INFO.{name}")
            return int(info["ack_floor"]["stream_seq"])
        return 0


def checked(event: ExternalEvent) -> ExternalEvent:
    """Return the event with its names in canonical form, or raise if it is over a limit."""
    if size(event.data) > MAX_EVENT_BYTES:
        raise HolonError("too_large", "The event is over the limit of 25 MB.")
    if max(len(event.id), len(event.type)) > 512:
        raise HolonError("invalid", "An event's id and type have at most 512 characters.")
    links = (x.but(alias=canonical(x.alias), resource=canonical(x.resource)) for x in event.links)
    return event.but(
        source=valid_name(event.source, "source name"),
        resource=canonical(event.resource),
        also=tuple(map(canonical, event.also)),
        links=tuple(links),
    )


async def _resource(bus: Bus, given: str) -> str:
    return canonical(given, (await bus.shared_config()).forge_urls if "://" in given else None)


def _describe(fate: Fate) -> str:
    where = " ".join(filter(None, (fate.agent_id, fate.work_item_id)))
    note = f" ({fate.note})" if fate.note else ""
    return f"{'to' if fate.delivered else 'not to'} {where}{note}"


def source_registry(bus: Bus) -> NamedRecords[Source]:
    return NamedRecords(bus, "sources", Source, "source", "source")


class Sources:
    def __init__(self, sender: Sender) -> None:
        self._bus, self._sources = sender.bus, source_registry(sender.bus)

    async def list(
        self, *, limit: Limit = 1000, cursor: Cursor = None
    ) -> builtins.list[external_events.SourceView]:
        """List the sources in name order, without their secrets. The cursor is a `name`."""
        return [source.view for source in (await self._sources.all(cursor))[:limit]]

    async def add(
        self,
        name: str,
        kind: str,
        secret: str | None = None,
        *,
        resource: str = "",
        type: str = "",
        event_id: str = "",
        address: str = "",
        url: str = "",
    ) -> Source:
        """Add a source. If no secret is given, one is generated. `url` is a GitLab's or Gitea's."""
        source = Source(
            name=self._sources.valid(name),
            kind=kind,
            secret=generated_secret(kind) if secret is None else secret,
            resource=resource,
            type=type,
            event_id=event_id,
            address=address.rstrip("/") or address,
            forge_url=server_url(kind, url),
            created_at=now(),
        )
        check_source(source)
        for other in await self._sources.all():
            is_rival = other.kind == kind and other.name != source.name
            if is_rival and other.forge_url != source.forge_url:
                text = f"The source {other.name} has another {kind} server, {other.forge_url}."
                hint = f"A resource names no host, so first `holon source remove {other.name}`."
                raise HolonError("conflict", text, hint)

        def added(old: Source | None) -> Source:
            if old:
                hint = f"To change it, first `holon source remove {old.name}`."
                raise HolonError("conflict", f"There is a source {old.name} already.", hint)
            return source

        await self._sources.bucket.change(source.name, added)
        await share_sources(self._bus)
        return source

    async def remove(self, name: str) -> external_events.SourceView:
        """Refuse a source's deliveries from now on. Its events stay."""
        source = await self._sources.remove(name)
        await share_sources(self._bus)
        return source.view


def generated_secret(kind: str) -> str:
    if kind == "gitlab":  # It serves as a secret token, and has the form of a signing token.
        return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    return ("whsec_" if kind == "webhook" else "") + new_secret()


async def share_sources(bus: Bus) -> None:
    """Copy what every step needs to know of the sources into the shared config."""
    while True:  # Read again after writing, in case another change came in between.
        sources, config = await source_registry(bus).all(), await bus.shared_config()
        present = any(one.kind not in FORGES for one in sources)
        urls = {one.kind: one.forge_url for one in sources if one.forge_url}
        if present != ("sources" in config.present):
            await bus.set_present("sources", present)
        elif urls != config.forge_urls:
            await bus.change_shared_config(forge_urls=urls)
        else:
            return


def server_url(kind: str, given: str) -> str:
    """Return the stored form of a source's `url`, or raise if it does not suit the kind."""
    if kind not in SELF_HOSTED:
        if given:
            hint = "GitHub's address is the setting github.api_url." if kind == "github" else ""
            raise HolonError("invalid", "Only a gitlab or gitea source has a URL.", hint)
        return ""
    host, path = r"(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", r"(?:/[\w~-][\w.~-]*)*?"
    pattern = rf"(https?://{host})({path})(?:/api/v[14])?/*"
    found = re.fullmatch(pattern, given.strip(), re.ASCII | re.IGNORECASE)
    if not found or not 0 < int(found[2] or 1) < 2**16:
        text = f"A {kind} source needs the URL of its server, with no user, password or query."
        raise HolonError("invalid", text, f"For example --url https://{kind}.example.com.")
    origin = found[1].lower()
    return origin.removesuffix(":443" if origin.startswith("https") else ":80") + found[3]


def check_source(source: Source) -> None:
    if source.kind not in (kinds := plugins.names(external_events.PLUGIN_GROUP)):
        text = f"There is no kind of source named {source.kind[:80]!r}."
        raise HolonError("invalid", text, f"Choose from: {', '.join(kinds)}.")
    if not (0 < len(source.secret) <= MAX_SECRET and source.secret.isprintable()):
        raise HolonError("invalid", f"A secret is one line of 1 to {MAX_SECRET} characters.")
    if source.name in BUILT_IN_SOURCES:
        raise HolonError("invalid", f"Holon has a source {source.name} of its own.", "Rename it.")
    templates = {"resource": source.resource, "type": source.type, "id": source.event_id}
    for name, template in templates.items():
        if template and source.kind != "webhook":
            raise HolonError("invalid", f"Only a webhook source is told its events' {name}.")
        # An id with no field would make every event a duplicate of the first.
        fixed_id = name == "id" and template and not external_events.FIELD.search(template)
        if fixed_id or re.search(r"[{}]", external_events.FIELD.sub("", template)):
            hint = "Name each field in braces, as in 'deploy:{deployment.environment}'."
            raise HolonError("invalid", f"The {name} {template[:80]!r} cannot be filled in.", hint)
    if source.resource:
        canonical(source.resource)
    if source.address and source.kind != "agentinbox":
        raise HolonError("invalid", "Only an agentinbox source has an address.")
    url = r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./~-]*)?"
    if not re.fullmatch(rf"|/[^\0]+|{url}", source.address, re.ASCII):
        hint = "Give a URL such as http://127.0.0.1:4747, or the absolute path of its socket."
        raise HolonError("invalid", "That is not an address of AgentInbox.", hint)


class Subscriptions(ClientPart):
    async def list(
        self, agent_id: str | None = None, *, limit: Limit = 100, cursor: Cursor = None
    ) -> builtins.list[Subscription]:
        """List the subscriptions, newest first."""
        return await self._sender.page(self._bus.subscriptions, agent_id, limit, cursor)

    async def add(
        self,
        agent_id: str,
        resource: str,
        *,
        type: Name = "*",
        match: dict[str, Any] | None = None,
        open_work_item: str | None = None,
        workspace: Name | None = None,
        backfill: bool = False,
    ) -> Subscription:
        """Add a subscription. Adding the same one again changes nothing, but may backfill."""
        agent_id = await self._sender.agent_id(agent_id)
        match = {path.strip(): wanted for path, wanted in (match or {}).items()}
        check_subscription(match, open_work_item, bool(workspace or backfill))
        new = Subscription(
            id=derive_id("sub", self._sender.key or uuid.uuid4()),
            agent_id=agent_id,
            resource=checked_pattern(await _resource(self._bus, resource), type),
            type=type.strip() or "*",
            match=match,
            open_work_item=open_work_item,
            workspace=await self._sender.directory(agent_id, workspace) if workspace else None,
            backfill=backfill,
            after_seq=await self._bus.events_end(),
            created_at=now(),
        )
        for old in await self._sender.records(self._bus.subscriptions, agent_id):
            same = {"id": old.id, "after_seq": old.after_seq, "created_at": old.created_at}
            if new.but(**same, backfill=old.backfill) == old:
                new = new.but(**same, backfill=backfill or old.backfill)
        await self._bus.subscriptions.put(f"{agent_id}.{new.id}", new)
        # For a pattern that names an owner on a forge, the poller does the backfill.
        if backfill and not forge_pattern(new.resource):
            await self._backfill(new)
        return new

    async def remove(self, id: str) -> Subscription:
        """End a subscription. The WorkItems that it opened go on."""
        found = await self._sender.find(self._bus.subscriptions, "subscription", id, None)
        await self._bus.subscriptions.change(f"{found.agent_id}.{found.id}", lambda _: None)
        return found

    async def _backfill(self, subscription: Subscription) -> None:
        """Offer the subscription the latest stored event of each resource that it covers."""
        latest: dict[str, RoutedEvent] = {}
        start = max(subscription.after_seq - BACKFILLED_EVENTS, 0)
        for stored in await self._bus.connection.scan(layout.EVENTS, layout.events("*"), start):
            try:
                event = await self._bus.codec.decode(ExternalEvent, stored.data)
            except (Undecodable, NewerFormat):
                continue
            if not subscription.covers(event):
                continue
            if (at := forge_resource(event.resource)) and at.is_numbered:
                # A comment or a check does not give a PR's state, and a closed PR needs no work.
                if (kind := event.type.partition(".")[0]) not in ("pull_request", "issues"):
                    continue
                if "closed" in external_events.values_at(
                    json.loads(event.data), f"{kind.removesuffix('s')}.state"
                ):
                    latest.pop(event.resource, None)
                    continue
            latest[event.resource] = RoutedEvent(event, stored.seq, stored.seq, None)
        for routed in latest.values():
            await self._bus.matcher.offer_to(subscription, routed, {}, is_backfill=True)


def checked_pattern(resource: str, type: str) -> str:
    """Return a subscription's canonical pattern, or raise if it mixes up `#` and `!`."""
    if re.match(r"gitlab:.*#", resource) and type.strip().startswith("pull_request"):
        hint = f"Write {resource.replace('#', '!')} for merge requests."
        raise HolonError("invalid", "On GitLab, # stands before the number of an issue.", hint)
    if re.match(r"(github|gitea):.*!", resource):
        hint = f"Write {resource.replace('!', '#')}."
        raise HolonError("invalid", "Only GitLab has ! before a number.", hint)
    return resource


def check_subscription(match: dict[str, Any], objective: str | None, needs_objective: bool) -> None:
    for path, wanted in match.items():
        choices = wanted if isinstance(wanted, list) else [wanted]
        large = any(isinstance(choice, int) and abs(choice) >= 2**63 for choice in choices)
        if not path or not choices or large or any(isinstance(c, dict | list) for c in choices):
            hint = 'Give dotted paths and plain values, as in {"pull_request.draft": false}.'
            shown = json.dumps({path: wanted})[:200]
            raise HolonError("invalid", f"The match {shown} can never hold.", hint)
    if objective is not None and not 0 < len(objective.strip()) <= MAX_OBJECTIVE:
        raise HolonError("invalid", f"An objective has 1 to {MAX_OBJECTIVE} characters.")
    if objective is None and needs_objective:
        text = "A workspace or a backfill is for a subscription that opens WorkItems."
        raise HolonError("invalid", text, "Give it an objective (--open-work-item).")
