"""The connection to NATS. Stored messages are read from the stream's leader, never a replica."""

import asyncio
import base64
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg

from holon.records import Code, HolonError
from holon_bus import layout
from holon_bus.server.embedded import without_credentials

log = logging.getLogger(__name__)

TIMEOUT = 5.0
OLDEST_SERVER = (2, 10, 27)
_NO_MESSAGE, _WRONG_SEQUENCE, _STORE_REFUSED = 10037, (10071, 10164), 10077
_SINGLE_READS = 8


class Unreachable(HolonError):
    """No answer came, so a write may or may not have been stored."""

    def __init__(self, what: str = "The bus") -> None:
        super().__init__("unavailable", f"{what} does not answer.", "See `holon daemon status`.")


class Conflict(Exception):
    """Someone else wrote to the subject first."""


class _Refused(HolonError):
    def __init__(self, error: dict[str, Any]) -> None:
        self.number = error.get("err_code")
        code: Code = "busy" if self.number == _STORE_REFUSED else "unavailable"
        super().__init__(code, f"The bus refused: {error.get('description')}.")


@dataclass(frozen=True)
class Stored:
    subject: str
    seq: int
    data: bytes


class Connection:
    def __init__(self) -> None:
        self.nats = Nats()
        self.on_reconnect: set[Callable[[], object]] = set()
        self._last_error = ""

    async def open(self, url: str, *, patience: float | None = 10) -> None:
        """Connect, and set up what is missing. Once open, it reconnects for ever."""
        try:
            async with asyncio.timeout(patience):
                await self.nats.connect(
                    url.split(","),
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]
                    ping_interval=10,
                    pending_size=64 * 2**20,
                    error_cb=self._note_error,
                    reconnected_cb=self._reconnected,
                )
        except (TimeoutError, nats.errors.Error, OSError, ValueError) as error:
            cause = self._last_error or str(error) or "no answer"
            text = f"Cannot connect to the bus at {without_credentials(url)}: {cause}."
            raise HolonError("unavailable", text, "Check HOLON_BUS_URL and the server.") from None
        try:
            await self._set_up()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError, nats.errors.Error, OSError):
            if self.nats.is_connected:
                await self.nats.flush(1)
        with contextlib.suppress(nats.errors.Error, OSError):
            await self.nats.close()

    async def append(
        self,
        subject: str,
        data: bytes,
        *,
        id: str = "",
        any_subject: bool = False,
        after: int | None = None,
        **headers: str,
    ) -> tuple[int, bool]:
        """Store a message, if given only `after` that sequence of the subject.

        Returns its sequence, and whether the stream had its `id` already: on this subject, or
        on `any_subject`.
        """
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if id:
            headers["Nats-Msg-Id"] = layout.token(f"{'' if any_subject else subject} {id}")
        if after is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(after)
        try:
            ack = _answer(await self.request(subject, data, headers=headers or None))
        except _Refused as refusal:
            if refusal.number in _WRONG_SEQUENCE:
                raise Conflict(subject) from None
            raise
        return ack["seq"], ack.get("duplicate", False)

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._get(stream, last_by_subj=subject)

    async def at(self, stream: str, seq: int) -> Stored | None:
        return await self._get(stream, seq=seq)

    async def next(self, stream: str, subject: str, after: int) -> Stored | None:
        return await self._get(stream, next_by_subj=subject, seq=after + 1)

    async def end(self, stream: str) -> int:
        """The stream's last sequence."""
        return int((await self.api(f"STREAM.INFO.{stream}"))["state"]["last_seq"])

    async def scan(self, stream: str, subject: str, after: int = 0) -> list[Stored]:
        """All that is stored after a sequence: a few by single reads, more in bulk."""
        found: list[Stored] = []
        while stored := await self.next(stream, subject, found[-1].seq if found else after):
            found.append(stored)
            if len(found) == _SINGLE_READS:
                found += await self._bulk(stream, subject, stored.seq)
        return found

    async def purge(self, stream: str, subject: str, below: int) -> None:
        await self.api(f"STREAM.PURGE.{stream}", filter=subject, seq=below)

    async def api(self, endpoint: str, /, **body: Any) -> dict[str, Any]:
        data = json.dumps(body).encode() if body else b""
        return _answer(await self.request(f"$JS.API.{endpoint}", data))

    async def request(
        self,
        subject: str,
        data: bytes,
        timeout: float = TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        try:
            # A request made while the bus is away would be sent late, after its caller gave up.
            async with asyncio.timeout(TIMEOUT):
                while self.nats.is_reconnecting:
                    await asyncio.sleep(0.05)
            return (await self.nats.request(subject, data, timeout, headers=headers)).data
        except (TimeoutError, nats.errors.Error) as error:
            raise Unreachable from error

    async def announce(self, subject: str, data: bytes, reply: str = "") -> None:
        """Send with no promise that it arrives."""
        with contextlib.suppress(nats.errors.Error):
            if self.nats.is_connected:
                await self.nats.publish(subject, data, reply)

    @contextlib.asynccontextmanager
    async def listen(
        self, subject: str, on_message: Callable[[Msg], Awaitable[None]], group: str = ""
    ) -> AsyncIterator[None]:
        subscription = await self.nats.subscribe(subject, queue=group, cb=on_message)
        try:
            yield
        finally:
            with contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def _get(self, stream: str, **query: Any) -> Stored | None:
        try:
            message = (await self.api(f"STREAM.MSG.GET.{stream}", **query))["message"]
        except _Refused as refusal:
            if refusal.number == _NO_MESSAGE:
                return None
            raise
        return Stored(message["subject"], message["seq"], base64.b64decode(message.get("data", "")))

    async def _bulk(self, stream: str, subject: str, after: int) -> list[Stored]:
        name, inbox = uuid.uuid4().hex, self.nats.new_inbox()
        config = {
            "name": name,
            "filter_subject": subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": 10 * layout.NANOSECONDS,
        }
        await self.api(f"CONSUMER.CREATE.{stream}.{name}", stream_name=stream, config=config)
        arrivals: asyncio.Queue[Msg] = asyncio.Queue()
        found: list[Stored] = []
        async with self.listen(inbox, arrivals.put):
            pull = json.dumps({"batch": 2000, "max_bytes": 16 * 2**20, "no_wait": True}).encode()
            await self.announce(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", pull, inbox)
            with contextlib.suppress(TimeoutError):
                while len(found) < 2000:
                    message = await asyncio.wait_for(arrivals.get(), TIMEOUT)
                    if not message.reply:
                        break
                    seq = message.metadata.sequence.stream
                    found.append(Stored(message.subject, seq, message.data))
        await self.announce(f"$JS.API.CONSUMER.DELETE.{stream}.{name}", b"", inbox)
        return found + (await self.scan(stream, subject, found[-1].seq) if found else [])

    async def _set_up(self) -> None:
        version = self.nats.connected_server_version
        if (version.major, version.minor, version.patch) < OLDEST_SERVER:
            found = f"{version.major}.{version.minor}.{version.patch}"
            raise HolonError(
                "unavailable",
                f"The bus is nats-server {found}; Holon needs 2.10.27 or later.",
                "Older servers can let two workers win the same commit.",
            )
        try:
            present = set((await self.api("STREAM.NAMES"))["streams"] or ())
        except HolonError as error:
            hint = "Start it with -js, and enable JetStream for this account."
            raise HolonError("unavailable", "JetStream does not answer.", hint) from error
        for name, config in layout.STREAMS.items():
            if name not in present:
                await self.api(f"STREAM.CREATE.{name}", name=name, **config)
        jetstream = self.nats.jetstream()
        for bucket, ttl in layout.BUCKETS.items():
            if f"KV_{bucket}" not in present:
                await jetstream.create_key_value(bucket=bucket, ttl=ttl)
        if f"OBJ_{layout.BLOBS}" not in present:
            await jetstream.create_object_store(layout.BLOBS)

    async def _note_error(self, error: Exception) -> None:
        text = str(error) or type(error).__name__
        if text != self._last_error:
            log.warning("bus: %s", text)
        self._last_error = text

    async def _reconnected(self) -> None:
        self._last_error = ""
        for callback in list(self.on_reconnect):
            callback()


def _answer(data: bytes) -> dict[str, Any]:
    answer: dict[str, Any] = json.loads(data)
    if "error" in answer:
        raise _Refused(answer["error"])
    return answer
