"""Restores a backup onto an empty bus, so that no job that was in progress runs again.

When the backup was taken, every job was in its agent's latest commit, in its host's queue, or
answered. Jobs in the first two places are removed, and get an "unknown" result that is queued
behind any real one. The rules then act as after a host's crash, and ignore a second result.
"""

import asyncio
import contextlib
import itertools
import json
import uuid
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any

from holon.config.settings import SharedConfig
from holon.display.notifications import TargetView
from holon.domain.agents import MAIN, valid_name
from holon.domain.channels import ChannelSettings
from holon.domain.external_events import SourceView
from holon.domain.messages import RUNTIME
from holon.domain.records import HolonError, Record
from holon.engine.events import Commit, SendJob
from holon.engine.inputs import Body, Input, JobDone, Notice, Restored
from holon.protocol.guidance import MirrorPlan, RetireHome, SaveConversation
from holon.protocol.jobs import Ending, Job, Outcome, Output, RunCommand, SaveBlob
from holon_bus.backup import host_files
from holon_bus.backup.archive import Archive, ArchivedMessage, refusing_damage, settings_of
from holon_bus.backup.restore_pause import KEY, NOTICE, RestoreMarker
from holon_bus.bus import Bus, now
from holon_bus.store import blobs
from holon_bus.store.buckets import Bookmark
from holon_bus.store.codec import Undecodable, unpack, validate
from holon_bus.store.queue_consumer import Consumer
from holon_bus.store.stream_setup import stream_configs
from holon_bus.transport import layout
from holon_bus.transport.connection import BATCH_MESSAGES, Connection

ALL, HOME_TOKEN = "all", "token:operator"
_CREDENTIAL_KINDS = {
    "KV_tokens": "token",
    "KV_callbacks": "callback",
    "KV_sources": "source",
    "KV_notify": "notify",
    "KV_channels": "channel",
}
_CREDENTIAL_STREAMS = (*_CREDENTIAL_KINDS, "KV_signins")
_NUMBERED = (layout.INBOX, layout.JOURNAL, layout.EVENTS, layout.INDEX)
GAP_SUBJECTS = {name: layout.GAPS[name] for name in _NUMBERED}
"""The filler subjects of the streams whose sequences must be kept, as records refer to them."""
_BULK_BYTES = 4 * 2**20
UNKNOWN = (
    "Its outcome is unknown: Holon was restored from a backup that was made before it had a "
    "result, and it was not run again. Check whether it took effect, wholly or in part, before "
    "you repeat it."
)
WARNING = (
    "Anything that was done after the backup may be done again: commands, messages, pushes. "
    "Make sure that the original Holon is stopped, then run `holon resume`."
)
_CONFIG, _MARKER = "$KV.settings.current", f"$KV.settings.{KEY}"
_OWNERS = "$KV.settings.owner-of-"
"""The ownership records, which are dropped since the old homes own nothing on the new bus."""


class BackedUpCredential(Record):
    name: str
    """The name that `--keep` takes, such as `token:alice`."""
    renewal: str
    """Instructions for creating a replacement."""


class CredentialSelection:
    """The tokens, callbacks, sources, targets and channels that the operator names to keep.

    The rest are left out: any may have been revoked since, and a new home cannot know which.
    """

    def __init__(self, archive: Archive, keep: Collection[str] = ()) -> None:
        found = _credentials_in(archive)
        names, keep = [one.name for one in found.values()], {k.strip().lower() for k in keep}
        if unknown := keep - {ALL, *names, *(name.partition(":")[0] for name in names)}:
            text = f"The backup holds no {min(unknown)[:80]!r} to keep."
            raise HolonError("not_found", text, f"It holds: {', '.join(names) or 'none'}.")
        wanted = {name for name in names if keep & {ALL, name, name.partition(":")[0]}}
        self._kept = {location for location, one in found.items() if one.name in wanted}
        self.left_out = tuple(one for location, one in found.items() if location not in self._kept)

    def keeps(self, location: str) -> bool:
        """Return whether to restore this KV subject, or "token" for the home's file."""
        return location in self._kept


def _credentials_in(archive: Archive) -> dict[str, BackedUpCredential]:
    found = {}
    if "token" in archive.manifest.sha256:
        renewal = "the home has its own, in `token`"
        found["token"] = BackedUpCredential(name=HOME_TOKEN, renewal=renewal)
    for stream, kind in _CREDENTIAL_KINDS.items():
        latest = {message.subject: message.data for message in archive.messages(stream)}
        for subject, data in sorted(latest.items()):
            if data:  # An empty message marks a deletion.
                name = subject.rpartition(".")[2]
                renewal = _renewal(kind, name, unpack(data))
                found[subject] = BackedUpCredential(name=f"{kind}:{name}", renewal=renewal)
    return found


def _renewal(kind: str, name: str, fields: dict[str, Any]) -> str:
    if kind == "token":
        return f"`holon token create {name} --role {fields['view']['role']}`"
    if kind == "callback":
        return f"`holon agent callback {name}`"
    if "spilled" in fields:
        return f"`holon {kind} add`"
    if kind == "channel":
        settings = validate(ChannelSettings, fields).model_dump_json(exclude_defaults=True)
        return f"`holon channel add`, with {settings}, then `holon channel pair {name}`"
    view = validate(SourceView, fields) if kind == "source" else validate(TargetView, fields)
    return f"`holon {kind} add`, with {settings_of(view)}"


class Replay:
    """Writes archived messages to an empty stream, skipping the sequences that are missing."""

    def __init__(self, connection: Connection, stream: str, last: int) -> None:
        self._connection, self._stream, self._gap = connection, stream, GAP_SUBJECTS.get(stream)
        self._batch: list[ArchivedMessage] = []
        self._size, self._last = 0, last

    async def add(self, message: ArchivedMessage) -> None:
        if self._gap:
            await self.skip_to(message.seq - 1)
        await self._queue(message._replace(seq=self._last + 1))

    async def skip_to(self, seq: int) -> None:
        """Make the next message come after this sequence, by a jump or by filler messages."""
        if self._last == 0 and seq > 0:
            await self._connection.jump_to(self._stream, seq)
            self._last = await self._connection.end(self._stream)
        while self._gap and self._last < seq:
            await self._queue(ArchivedMessage(self._last + 1, self._gap, {}, b""))

    async def flush(self) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        messages = [(one.subject, one.data, one.headers) for one in batch]
        acks = await self._connection.append_batch(self._stream, messages)
        for message, answer in zip(batch, acks, strict=True):
            if (ack := json.loads(answer)).get("seq") != message.seq or ack.get("duplicate"):
                cause = ack.get("error", {}).get("description", "something else writes to it")
                raise HolonError("unavailable", f"The bus did not take {self._stream}: {cause}.")

    async def _queue(self, message: ArchivedMessage) -> None:
        self._batch.append(message)
        self._last, self._size = message.seq, self._size + len(message.data)
        if len(self._batch) >= BATCH_MESSAGES or self._size >= _BULK_BYTES:
            await self.flush()


class InterruptedJob(Record):
    agent_id: str
    job_id: str
    op: str


def check(archive: Archive) -> None:
    """Read and validate the whole backup, so that a restore does not fail half way."""
    manifest = archive.manifest
    with refusing_damage():
        for name in (*manifest.agents, *manifest.hosts):
            valid_name(name)
        if not manifest.streams.keys() >= GAP_SUBJECTS.keys():
            raise ValueError("its manifest lacks a stream")
        if strange := manifest.streams.keys() - stream_configs().keys():
            text = f"The backup holds the stream {min(strange)!r}, which this Holon does not know."
            raise HolonError("conflict", text, "Restore it with the release that made it.")
        for stream in manifest.streams:
            kind, _, name = stream.partition("_")
            own = {"KV": f"$KV.{name}.", "OBJ": f"$O.{name}."}.get(kind)
            own = own or layout.STREAMS[stream]["subjects"][0].partition("*")[0]
            if not all(message.subject.startswith(own) for message in archive.messages(stream)):
                raise ValueError(f"{stream} holds a message of another stream")
        for host in manifest.hosts.values():
            for _ in host_files.entries(archive, host):
                pass


async def require_empty_bus(bus: Bus) -> None:
    """Raise if the bus has been used. The streams of an unfinished restore are deleted."""
    connection = bus.connection
    if await bus.bucket("settings", RestoreMarker).get(KEY) == RestoreMarker(stage="unfinished"):
        # The marker goes last, so that this too may be interrupted.
        for stream in sorted(stream_configs(), key="KV_settings".__eq__):
            await connection.api(f"STREAM.DELETE.{stream}")
        return
    for stream in stream_configs():
        state = await connection.state(stream)
        # That bucket holds only positions, and even a client that only reads stores one.
        if (state["last_seq"] and stream != "KV_retention") or state["consumer_count"]:
            text = f"The bus is not empty: Holon has used its stream {stream}."
            hint = "Restore to a new server or account, before any worker joins it."
            raise HolonError("conflict", text, hint)


class Restorer:
    """Writes a backup to the bus in two steps, `load` and then `finish`."""

    def __init__(
        self, bus: Bus, archive: Archive, selection: CredentialSelection | None = None
    ) -> None:
        self._credentials = selection or CredentialSelection(archive)
        self._bus, self._archive, self._manifest = bus, archive, archive.manifest
        self._markers = bus.bucket("settings", RestoreMarker)
        self._jobs: dict[str, Job] = {}
        self._config = SharedConfig()
        self._owed: list[tuple[str, Input]] = []

    async def load(self, new_homes: dict[str, str]) -> list[InterruptedJob]:
        """Load the streams, given each host's new home. No agent takes a step before `finish`."""
        bus = self._bus
        await self._markers.put(KEY, RestoreMarker(stage="unfinished"))
        await bus.change_shared_config(paused=True, held_until=now() + timedelta(days=36_500))
        # Blobs are first, since a commit or a job may be in one.
        for stream in sorted(self._manifest.streams, key=blobs.STREAM.__ne__):
            await self._load(stream)
        bookmarks = bus.bucket("notifier", Bookmark)
        await bookmarks.put("journal", Bookmark(seq=await bus.journal.end()))
        await self._notify_agents(new_homes)
        return [
            InterruptedJob(agent_id=job.agent_id, job_id=job.id, op=job.action.op)
            for job in self._jobs.values()
        ]

    async def finish(self) -> None:
        await self._bus.change_shared_config(**dict(self._config.but(paused=True, held_until=None)))
        await self._markers.put(KEY, RestoreMarker(stage="finished", owed=tuple(self._owed)))

    async def _load(self, stream: str) -> None:
        connection, last = self._bus.connection, self._manifest.streams[stream].last_seq
        replay = Replay(connection, stream, await connection.end(stream))
        messages = self._archive.messages(stream)
        if stream not in GAP_SUBJECTS:
            # Messages get new sequences, above any that a bookmark or a tick's id may name.
            await replay.skip_to(last)
        if stream == layout.JOURNAL:
            await self._load_journal(replay)
        elif stream == layout.EVENTS:
            await self._load_events(replay, messages)
        else:
            for message in messages:
                if await self._should_restore(stream, message):
                    await replay.add(message)
        await replay.skip_to(last)
        await replay.flush()

    async def _should_restore(self, stream: str, message: ArchivedMessage) -> bool:
        if stream in _CREDENTIAL_STREAMS:
            return self._credentials.keeps(message.subject)
        if stream == layout.JOBS:
            with contextlib.suppress(Undecodable):  # A host would drop it too.
                return not self._withdraw(await self._bus.codec.decode(Job, message.data))
            return False
        if message.subject == _CONFIG:
            self._config = await self._bus.codec.decode(SharedConfig, message.data)
        if message.subject == _MARKER:  # The original was itself restored.
            marker = message.data and await self._bus.codec.decode(RestoreMarker, message.data)
            self._owed = list(marker.owed) if marker else []
        return not (message.subject in (_CONFIG, _MARKER) or message.subject.startswith(_OWNERS))

    def _withdraw(self, job: Job) -> bool:
        """Withdraw a job and return True, unless it only syncs an AgentHome with the journal."""
        upkeep = SaveBlob | SaveConversation | MirrorPlan | RetireHome
        if isinstance(job.action, upkeep) and not job.answered:
            return False
        self._jobs[job.id] = job
        return True

    async def _load_journal(self, replay: Replay) -> None:
        heads = {m.subject: m.seq for m in self._archive.messages(layout.JOURNAL)}
        # Any other agent's journal was purged while it was being copied.
        whole = set(map(layout.journal, self._manifest.agents))
        for message in self._archive.messages(layout.JOURNAL):
            if message.subject in whole:
                is_head = message.seq == heads[message.subject]
                await replay.add(await self._without_jobs_or_claim(message) if is_head else message)

    async def _without_jobs_or_claim(self, head: ArchivedMessage) -> ArchivedMessage:
        """Strip the last commit's jobs, which would run, and its claim, which implies a crash."""
        try:
            commit = await self._bus.codec.decode(Commit, head.data)
        except Undecodable:  # No worker can perform it either, and the other agents are whole.
            return head
        kept = (e for e in commit.effects if not (isinstance(e, SendJob) and self._withdraw(e.job)))
        new = commit.but(effects=tuple(kept), claim=commit.claim and commit.claim.but(worker=""))
        return head if new == commit else head._replace(data=await self._bus.codec.encode(new))

    async def _load_events(self, replay: Replay, events: Iterator[ArchivedMessage]) -> None:
        for event in events:
            if event.seq > self._manifest.routed:
                events = itertools.chain([event], events)
                break
            await replay.add(event)
        await self._mark_routed(replay)
        for event in events:
            await replay.add(event)

    async def _mark_routed(self, replay: Replay) -> None:
        """Ack all stored events as the router, since a consumer's position cannot be set."""

        async def ack(_: object) -> None:
            began.set()

        await replay.flush()
        connection, router, began = self._bus.connection, layout.ROUTER, asyncio.Event()
        if await connection.next(router.stream, router.subject, 0) is None:
            return
        acking = asyncio.create_task(Consumer(connection, router, ack).run())
        try:
            await asyncio.wait_for(began.wait(), 60)
            await self._await_router("num_pending", "num_ack_pending")
        finally:
            acking.cancel()
            await asyncio.wait([acking])
        # Its last pull would otherwise be sent the events that come next.
        await self._await_router("num_waiting")

    async def _await_router(self, *counters: str) -> None:
        """Wait until these counters of the router's consumer are all zero."""
        while any(map((await self._bus.connection.consumer_info(layout.ROUTER)).get, counters)):
            await asyncio.sleep(0.02)

    async def _notify_agents(self, new_homes: dict[str, str]) -> None:
        """Send every agent input, so that a worker loads it and performs its remaining effects."""
        manifest, views = self._manifest, await self._bus.agents.all()
        for agent_id in manifest.agents:
            host = views[agent_id].identity.host if agent_id in views else ""
            restored = Restored(cut_at=manifest.cut_at)
            if host in new_homes:
                old, new = manifest.hosts[host].home, new_homes[host]
                restored = restored.but(old_home=old, new_home=new)
            await self._send(agent_id, restored)
        interrupted = Ending(status="interrupted", detail=UNKNOWN)
        for job in self._jobs.values():
            outcome = Outcome(ok=False, text=UNKNOWN)
            if isinstance(job.action, RunCommand):
                outcome = Outcome(output=Output(ending=interrupted))
            if job.answered:
                await self._send(job.agent_id, JobDone(job_id=job.id, outcome=outcome))
        if MAIN in manifest.agents:
            text = f"Holon was restored from a backup of {manifest.cut_at:%F %T} UTC. {WARNING}"
            await self._send(MAIN, Notice(topic=NOTICE, text=text))
            if names := ", ".join(one.name for one in self._credentials.left_out):
                text = f"The restore left these out, since they may have been revoked: {names}."
                await self._send(MAIN, Notice(topic="left-out-of-restore", text=text))

    async def _send(self, agent_id: str, body: Body) -> None:
        seq = self._manifest.streams[layout.EVENTS].last_seq
        id = uuid.uuid4().hex
        given = Input(id=id, created_at=now(), origin=RUNTIME, events_seq=seq, body=body)
        try:
            await self._bus.send(agent_id, given)
        except HolonError as error:
            if error.code != "busy":
                raise
            self._owed.append((agent_id, given))
