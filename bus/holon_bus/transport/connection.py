"""The connection to NATS, with appends, reads and purges of JetStream's streams.

Stored messages are read from the stream's leader, never from a replica.
"""

import asyncio
import base64
import contextlib
import json
import logging
import math
import ssl
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import nats.errors
from nats.aio.msg import Msg

from holon.domain.records import Code, HolonError
from holon_bus.local.url_and_header_helpers import without_login
from holon_bus.transport import layout, nats_client
from holon_bus.transport.concurrency import hedged, keeping_cancellation
from holon_bus.transport.nats_client import NatsClient
from holon_bus.transport.server_versions import Version

log = logging.getLogger(__name__)

TIMEOUT = 5.0
_NO_MESSAGE, _WRONG_SEQUENCE, _STORE_REFUSED = 10037, (10071, 10164), 10077
_UNDECIDED = (10008, 10009, 10118, 10158)
"""Error codes: there is no leader, or the message repeats one that is not yet replicated."""
_SINGLE_READS = 4
_PAGE = 2000
BATCH_MESSAGES = 500
"""The most messages to pass to `append_batch`."""
_BATCH_TIMEOUT = 120
APPENDS = 16
"""The most appends to one stream that a connection has under way."""
_LOGIN_TRIES = 3
"""How often a login is tried, since a server that is reloading refuses logins for a moment."""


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
class StoredMessage:
    subject: str
    seq: int
    data: bytes
    headers: bytes = b""
    time: str = ""
    """Empty, like `headers`, for a message that a queue consumer delivered."""
    deliveries: int = 0
    """How often a queue consumer has delivered it."""
    previous: int | None = None
    """The sequence of the message before it on its subject, if a queue consumer knows it."""


Page = list[StoredMessage]
Headers = dict[str, str]
Outgoing = tuple[str, bytes, Headers]


class Connection:
    """A NATS connection that moves bytes and knows nothing of Holon's records."""

    def __init__(self) -> None:
        self.nats = NatsClient()
        self.on_reconnect: set[Callable[[], object]] = set()
        self._last_error = ""
        self.before_append: Callable[[str], Awaitable[None]] | None = None
        """Awaited with the first two tokens of the subject, just before an append is sent."""
        self._appending = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(APPENDS))
        self._unanswered_at: dict[str, float] = {}

    @property
    def in_cluster(self) -> bool:
        return bool(self.nats._server_info.get("cluster"))

    @property
    def server_version(self) -> Version:
        version = self.nats.connected_server_version
        return version.major, version.minor, version.patch

    @property
    def server_id(self) -> str:
        """A name that the server takes anew each time it starts."""
        return str(self.nats._server_info["server_id"])

    async def dial(self, url: str, login: str | None, patience: float | None, **more: Any) -> None:
        """Connect, using the variables that start with `login`, and reconnect for ever after.

        An unreachable server is retried for `patience` seconds. One that refuses the login is not.
        """
        servers = [server.strip() for server in url.split(",")]
        credentials = nats_client.login_options(login, url) if login else {}
        options = (nats_client.tls_options(url) if login else {}) | credentials | more
        refusals_left: float = _LOGIN_TRIES * len(servers)

        def failure(cause: str, hint: str) -> HolonError:
            text = f"Cannot connect to the bus at {without_login(url)}: {cause}."
            return HolonError("unavailable", text, hint)

        async def on_error(error: Exception) -> None:
            nonlocal refusals_left
            has_login = bool(credentials) or "@" in url
            refusal = nats_client.explain_refusal(error, login or nats_client.BUS, has_login)
            if refusal and refusals_left > 0:
                certain = isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError)
                refusals_left -= _LOGIN_TRIES if certain else 1
                if refusals_left <= 0:
                    raise failure(*refusal)
            text = refusal[0] if refusal else str(error) or type(error).__name__
            if refusals_left > 0 and text != self._last_error:
                log.warning("bus: %s", text)
                self._last_error = text

        try:
            async with asyncio.timeout(patience):
                with keeping_cancellation():
                    await self.nats.connect(
                        servers,
                        max_reconnect_attempts=-1,
                        reconnect_time_wait=0.25,  # type: ignore[arg-type]
                        ping_interval=10,
                        pending_size=64 * 2**20,
                        error_cb=on_error,
                        reconnected_cb=self._reconnected,
                        **options,
                    )
            refusals_left = math.inf
        except BaseException as error:
            await self.close()
            if not isinstance(error, TimeoutError | nats.errors.Error | OSError | ValueError):
                raise
            cause = self._last_error or str(error) or "no answer"
            raise failure(cause, "Check HOLON_BUS_URL and the server.") from None

    async def generation(self) -> int:
        """Return a number that changes with each reconnect, waiting for one in progress."""
        give_up = time.monotonic() + TIMEOUT
        while self.nats.is_reconnecting or self.nats.is_connecting:
            if time.monotonic() > give_up:
                raise Unreachable
            await asyncio.sleep(0.05)
        return self.nats.generation

    async def close(self) -> None:
        try:
            failures = contextlib.suppress(TimeoutError, nats.errors.Error, OSError)
            with keeping_cancellation(), failures:
                if self.nats.is_connected:
                    await self.nats.flush(1)
        finally:
            try:
                with keeping_cancellation(), contextlib.suppress(nats.errors.Error, OSError):
                    await self.nats.close()
            finally:
                if transport := self.nats._transport:  # A cancelled close leaves the socket open.
                    transport.close()  # type: ignore[no-untyped-call]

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
        """Store a message. With `after`, raise Conflict unless that is the subject's last sequence.

        Returns its sequence, and whether it was dropped as a duplicate. An `id` counts per subject,
        or with `any_subject` across the stream.
        """
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if id:
            headers["Nats-Msg-Id"] = layout.token(f"{'' if any_subject else subject} {id}")
        if after is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(after)
        try:
            ack = read_answer(await self._send_in_turn(subject, data, headers))
        except _Refused as refusal:
            if refusal.number in _WRONG_SEQUENCE:
                raise Conflict(subject) from None
            raise
        if not ack["seq"]:
            # Server 2.10 reports a duplicate of an earlier attempt that may yet be lost.
            raise Unreachable
        return ack["seq"], ack.get("duplicate", False)

    async def append_batch(self, stream: str, messages: Sequence[Outgoing]) -> list[bytes]:
        """Send subjects, bodies and headers in order without waiting, and return the raw acks.

        The server numbers messages itself, so a stream that holds any can skip a sequence only by
        storing a filler on its gap subject. Fillers are purged here.
        """
        sends = (self.request(to, data, _BATCH_TIMEOUT, headers) for to, data, headers in messages)
        acks = await asyncio.gather(*sends)
        if (gap := layout.GAPS.get(stream)) in {subject for subject, _, _ in messages}:
            await self.api(f"STREAM.PURGE.{stream}", filter=gap)
        return acks

    async def delete_key(self, subject: str, revision: int) -> None:
        """Write a KV key's deletion marker. Raises Conflict unless it is at this revision."""
        await self.append(subject, b"", after=revision, KV_Operation="DEL")

    async def jump_to(self, stream: str, seq: int) -> None:
        """Make `seq` the last sequence of an empty stream."""
        await self.api(f"STREAM.PURGE.{stream}", seq=seq + 1)

    async def last(self, stream: str, subject: str) -> StoredMessage | None:
        return await self._get(stream, last_by_subj=subject)

    async def at(self, stream: str, seq: int) -> StoredMessage | None:
        return await self._get(stream, seq=seq)

    async def next(self, stream: str, subject: str, after: int) -> StoredMessage | None:
        return await self._get(stream, next_by_subj=subject, seq=after + 1)

    async def info(self, stream: str) -> dict[str, Any]:
        """Return the stream's configuration and state, as its leader knows them."""
        info = await self.api(f"STREAM.INFO.{stream}")
        # During an election a replica may answer, with what it has seen so far.
        if info["config"]["num_replicas"] > 1 and not info.get("cluster", {}).get("leader"):
            raise Unreachable
        return info

    async def state(self, stream: str) -> dict[str, int]:
        return dict((await self.info(stream))["state"])

    async def end(self, stream: str) -> int:
        """Return the stream's last sequence."""
        return (await self.state(stream))["last_seq"]

    async def subjects(self, stream: str, pattern: str) -> dict[str, int]:
        """Return how many messages each matching subject holds."""
        counts: dict[str, int] = {}
        while True:
            before = len(counts)
            info = await self.api(f"STREAM.INFO.{stream}", subjects_filter=pattern, offset=before)
            counts |= info["state"].get("subjects") or {}
            if len(counts) == before or len(counts) >= info.get("total", 0):
                return counts

    async def scan(self, stream: str, subject: str, after: int = 0) -> list[StoredMessage]:
        return [stored async for page in self.pages(stream, subject, after) for stored in page]

    async def pages(self, stream: str, subject: str, after: int = 0) -> AsyncIterator[Page]:
        """Yield all messages after a sequence: the first few singly, the rest in bulk pulls.

        No end is fixed first, since a KV entry moves when it is written. Single reads might never
        catch up with a busy stream, but a pull does.
        """
        singles, is_all = 0, False
        while not is_all and (stored := await self.next(stream, subject, after)):
            page, singles = [stored], singles + 1
            # A work queue allows no second consumer.
            if singles % _SINGLE_READS == 0 and not layout.is_queue(stream):
                end = await self.end(stream)
                pulled, ran_out = await self._pull(stream, subject, stored.seq)
                page += pulled
                is_all = ran_out and page[-1].seq >= end  # Or a lagging replica answered.
            after = page[-1].seq
            yield page

    async def page(self, stream: str, subject: str, after: int) -> list[StoredMessage]:
        """Return the consecutive messages after a sequence that one bulk pull brings."""
        return (await self._pull(stream, subject, after))[0]

    async def _pull(self, stream: str, subject: str, after: int) -> tuple[Page, bool]:
        """Return one pull's messages, and whether the server that answered had no more."""
        inbox = self.nats.new_inbox()
        name = await self.reader(
            stream,
            filter_subject=subject,
            deliver_policy="by_start_sequence",
            opt_start_seq=after + 1,
            inactive_threshold=10 * layout.NANOSECONDS,
        )
        found: list[StoredMessage] = []
        ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        async def arrived(message: Msg) -> None:
            if ended.done():
                return
            if message.reply and (meta := message.metadata).sequence.consumer == len(found) + 1:
                pairs = (message.headers or {}).items()
                headers = "".join(f"\r\n{name}: {value}" for name, value in pairs).encode()
                seq, at = meta.sequence.stream, meta.timestamp.isoformat()
                found.append(StoredMessage(message.subject, seq, message.data, headers, at))
                if len(found) < _PAGE:
                    return
            status = {} if message.reply else message.headers or {}
            # 2.10 ends with 408 and says how many it did not send. Later servers end with 404.
            sent = _PAGE - int(status.get("Nats-Pending-Messages", _PAGE - len(found)))
            ended.set_result(status.get("Status") in ("404", "408") and sent == len(found))

        async with self.listen(inbox, arrived):
            pull = json.dumps({"batch": _PAGE, "max_bytes": 16 * 2**20, "no_wait": True}).encode()
            await self.announce(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", pull, inbox)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT):
                    await ended
        await self.announce(f"$JS.API.CONSUMER.DELETE.{stream}.{name}", b"", inbox)
        # A replica that has not yet reached the start begins at its own end instead.
        wanted = [stored for stored in found if stored.seq > after]
        return wanted, not ended.cancelled() and ended.result()

    async def reader(self, stream: str, **config: Any) -> str:
        """Create a temporary consumer, and return its name.

        A cluster puts it on a random replica, even one that died minutes ago, so this is hedged.
        """

        async def create() -> str:
            name = uuid.uuid4().hex
            own = {"name": name, "ack_policy": "none", "mem_storage": True, "num_replicas": 1}
            endpoint = f"CONSUMER.CREATE.{stream}.{name}"
            await self.api(endpoint, stream_name=stream, config=config | own)
            return name

        return await hedged(create, 0.5 if self.in_cluster else None)

    async def consumer_info(self, queue: layout.Queue) -> dict[str, Any]:
        return await self.api(f"CONSUMER.INFO.{queue.stream}.{queue.name}")

    async def purge(self, stream: str, subject: str, below: int) -> None:
        await self.api(f"STREAM.PURGE.{stream}", filter=subject, seq=below)

    async def api(self, endpoint: str, /, **body: Any) -> dict[str, Any]:
        data = json.dumps(body).encode() if body else b""
        return read_answer(await self.request(f"$JS.API.{endpoint}", data))

    async def request(
        self, subject: str, data: bytes, timeout: float = TIMEOUT, headers: Headers | None = None
    ) -> bytes:
        # A request made during a reconnect would be sent late, after its caller gave up.
        await self.generation()
        try:
            return (await self.nats.request(subject, data, timeout, headers=headers)).data
        except (TimeoutError, nats.errors.Error) as error:
            raise Unreachable from error

    async def announce(self, subject: str, data: bytes, reply: str = "") -> None:
        """Publish a message with no guarantee that it arrives."""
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

    @contextlib.asynccontextmanager
    async def watching(self, callback: Callable[[], object], *subjects: str) -> AsyncIterator[None]:
        """Call back on each message on these subjects, and after a reconnect may have lost one."""

        async def on_message(_: Msg) -> None:
            callback()

        async with contextlib.AsyncExitStack() as stack:
            self.on_reconnect.add(callback)
            stack.callback(self.on_reconnect.discard, callback)
            for subject in subjects:
                await stack.enter_async_context(self.listen(subject, on_message))
            yield

    async def _send_in_turn(self, subject: str, data: bytes, headers: Headers) -> bytes:
        """Send an append once few enough others are under way to its stream.

        A single server stores all that is queued for a stream, a sync for each, before it acks or
        delivers any of it. With short queues, the streams of a burst work side by side.
        """
        prefix, began = ".".join(subject.split(".", 2)[:2]), time.monotonic()
        async with contextlib.nullcontext() if self.in_cluster else self._appending[prefix]:
            if self._unanswered_at.get(prefix, 0) > began:  # Or each would time out in its turn.
                raise Unreachable
            try:
                # Nothing may be awaited between the check and the request, such as a reconnect.
                if self.before_append:
                    await self.before_append(prefix)
                return await self.request(subject, data, headers=headers or None)
            except Unreachable:
                self._unanswered_at[prefix] = time.monotonic()
                raise

    async def _get(self, stream: str, **query: Any) -> StoredMessage | None:
        try:
            message = (await self.api(f"STREAM.MSG.GET.{stream}", **query))["message"]
        except _Refused as refusal:
            if refusal.number == _NO_MESSAGE:
                return None
            raise
        data, headers = (base64.b64decode(message.get(part, "")) for part in ("data", "hdrs"))
        return StoredMessage(message["subject"], message["seq"], data, headers, message["time"])

    async def _reconnected(self) -> None:
        self._last_error = ""
        for callback in list(self.on_reconnect):
            callback()


def read_answer(data: bytes) -> dict[str, Any]:
    """Parse one of JetStream's answers, and raise if it is an error."""
    answer: dict[str, Any] = json.loads(data)
    if "error" in answer:
        if answer["error"].get("err_code") in _UNDECIDED:
            raise Unreachable
        raise _Refused(answer["error"])
    return answer
