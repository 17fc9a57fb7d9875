"""Checks that a server is suitable, and creates or updates Holon's streams and buckets.

Every process does this when it connects, so each step is safe to run concurrently.
"""

import asyncio
import contextlib
import json
import logging
import os
import time
from typing import Any, Literal, NamedTuple

from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from holon.domain.records import HolonError
from holon_bus.store.codec import SPILL_BYTES
from holon_bus.store.record_format import FORMAT, FORMAT_MARK
from holon_bus.transport import layout
from holon_bus.transport.connection import Connection, Unreachable
from holon_bus.transport.sequence_repair import refuse_faulty_cluster
from holon_bus.transport.server_versions import OLDEST, dotted

log = logging.getLogger(__name__)

SMALLEST_PAYLOAD = 2 * SPILL_BYTES
REPLICAS = "HOLON_BUS_REPLICAS"
ELECTION_SECONDS = 45
"""How long a cluster is given to find its leaders and peers, and a stalled server to answer."""
_NO_JETSTREAM, _NOT_CLUSTERED, _NO_PEERS = (10039, 10076), 10074, (10005, 10023)
_TRANSIENT = (10004, 10008, 10058, 10059, 10118, *_NO_PEERS)
"""Error codes of an election, a server that is down, or a concurrent creation of a stream."""

Config = dict[str, Any]
SYNC_VARIABLE = "HOLON_BUS_SYNC"
VARZ = "$SYS.REQ.SERVER.PING.VARZ"
FIRST_ANSWER_SECONDS, NEXT_ANSWER_SECONDS = 1.0, 0.2
_RISK = "a power cut can lose up to two minutes of accepted input, and finished work may run again"
_SETTING = "`sync_interval: always` in the `jetstream` block"


async def set_up(connection: Connection) -> None:
    _check_server(connection)
    await refuse_faulty_cluster(connection)
    give_up, logged = time.monotonic() + ELECTION_SECONDS, False
    while True:
        try:
            return await _bring_up_to_date(connection)
        except HolonError as error:
            if not _may_pass(error, connection.in_cluster) or time.monotonic() > give_up:
                raise _explained(error, connection.in_cluster) from None
            if not logged:
                what = "cluster" if connection.in_cluster else "bus"
                log.warning("Waiting for the %s. %s", what, error.error)
            logged = True
        await asyncio.sleep(0.25)


def replicas(connection: Connection) -> int:
    given = os.environ.get(REPLICAS, "").strip()
    if given not in ("", "1", "2", "3", "4", "5"):
        raise HolonError("invalid", f"{REPLICAS} is not a number from 1 to 5.")
    return int(given or (3 if connection.in_cluster else 1))


async def create_stream(connection: Connection, config: Config) -> None:
    endpoint = f"STREAM.CREATE.{config['name']}"
    try:
        await connection.api(endpoint, **config, num_replicas=replicas(connection))
    except HolonError as error:
        # A single server with leaf nodes calls itself a cluster too.
        if _number(error) != _NOT_CLUSTERED or os.environ.get(REPLICAS):
            raise
        await connection.api(endpoint, **config)


async def update_stream(connection: Connection, found: Config, wanted: Config) -> None:
    """Apply the wanted settings, keeping all others and any replicas that an operator added."""
    endpoint, config = f"STREAM.UPDATE.{found['name']}", _merged(found, wanted)
    if config != found:
        await connection.api(endpoint, **config)
    if (count := replicas(connection)) > found["num_replicas"]:
        try:
            await connection.api(endpoint, **config | {"num_replicas": count})
        except HolonError as error:
            # Work can go on meanwhile, and the next process to connect tries again.
            if _number(error) != _NOT_CLUSTERED:
                log.warning("%s has fewer than %d replicas. %s", found["name"], count, error.error)


def stream_configs() -> dict[str, Config]:
    """Return every stream's configuration. Buckets and the object store are streams too."""
    # Direct gets are answered by any replica, also by one that has not seen the last write.
    store = {"discard": "new", "allow_rollup_hdrs": True, "allow_direct": False}
    configs = dict(layout.STREAMS)
    for bucket, seconds in layout.BUCKETS.items():
        configs[f"KV_{bucket}"] = store | {
            "subjects": [f"$KV.{bucket}.>"],
            "max_msgs_per_subject": 1,
            "deny_delete": True,
            **({"max_age": int(seconds * layout.NANOSECONDS)} if seconds else {}),
        }
    blobs = [f"$O.{layout.BLOBS}.{part}.>" for part in "CM"]
    configs[f"OBJ_{layout.BLOBS}"] = store | {"subjects": blobs}
    mark = {"metadata": {FORMAT_MARK: str(FORMAT)}}
    return {name: _merged(config, mark) | {"name": name} for name, config in configs.items()}


async def _bring_up_to_date(connection: Connection) -> None:
    wanted, (found, leaderless) = stream_configs(), await _present(connection)
    # A leaderless stream is listed without its configuration, so the others must tell the format.
    if leaderless & wanted.keys() and not found.keys() & wanted.keys():
        raise Unreachable(f"The stream {min(leaderless & wanted.keys())}")
    for name in wanted.keys() & found.keys():
        _check_stream(name, found[name])
    for name, config in wanted.items():
        if name in found:
            if name == layout.EVENTS:  # Retention adjusts this.
                config["duplicate_window"] = found[name]["duplicate_window"]
            await update_stream(connection, found[name], config)
        elif name not in leaderless:
            await create_stream(connection, config)


async def _present(connection: Connection) -> tuple[dict[str, Config], set[str]]:
    found, leaderless = dict[str, Config](), set[str]()
    while True:
        page = await connection.api("STREAM.LIST", offset=len(found) + len(leaderless))
        streams = page["streams"] or ()
        found |= {stream["config"]["name"]: stream["config"] for stream in streams}
        leaderless.update(page.get("missing") or ())
        if not streams or len(found) + len(leaderless) >= page["total"]:
            return found, leaderless


def _check_server(connection: Connection) -> None:
    if (version := connection.server_version) < OLDEST:
        text = f"The bus is nats-server {dotted(version)}; Holon needs {dotted(OLDEST)} or later."
        hint = "Older servers can let two workers win the same commit."
        raise HolonError("unavailable", text, hint)
    if (payload := connection.nats.max_payload) < SMALLEST_PAYLOAD:
        text = f"The bus has a max_payload of {payload} bytes; Holon needs {SMALLEST_PAYLOAD}."
        hint = "Raise it in the configuration of the server, or of the account."
        raise HolonError("unavailable", text, hint)


def _check_stream(name: str, config: Config) -> None:
    """Refuse a stream of a newer format, or a lossy one, since that cannot be reconfigured."""
    mark = (config.get("metadata") or {}).get(FORMAT_MARK, "0")
    if not mark.isdecimal() or int(mark) > FORMAT:
        text = f"The data on the bus has format {mark!r}, and this Holon reads up to {FORMAT}."
        hint = "A newer Holon wrote it. Upgrade this one. Nothing was changed."
        raise HolonError("conflict", text, hint)
    for key, lossy in (("storage", "memory"), ("persist_mode", "async")):
        if config.get(key) == lossy:
            text = f"The stream {name} has `{key}: {lossy}`, so a crash would lose writes."
            hint = "Delete it if it is empty, and Holon makes it again."
            raise HolonError("conflict", text, hint)


def _may_pass(error: HolonError, in_cluster: bool) -> bool:
    if in_cluster:
        return isinstance(error, Unreachable) or _number(error) in _TRANSIENT
    return isinstance(error, Unreachable) and not _has_no_responders(error)


def _has_no_responders(error: HolonError) -> bool:
    return isinstance(error.__cause__, NoRespondersError)


def _explained(error: HolonError, in_cluster: bool) -> HolonError:
    if _number(error) in _NO_JETSTREAM or (_has_no_responders(error) and not in_cluster):
        hint = "Start the server with -js, and enable JetStream for this account."
        return HolonError("unavailable", "JetStream does not answer.", hint)
    if _number(error) in _NO_PEERS and in_cluster:
        hint = f"New streams need three servers with JetStream and room. Or set {REPLICAS}."
        return HolonError("unavailable", error.error, hint)
    if in_cluster and _may_pass(error, in_cluster):
        hint = "Check that most of its servers are up, and that they run JetStream."
        return HolonError("unavailable", f"The cluster is not ready. {error.error}", hint)
    return error


def _merged(base: Config, over: Config) -> Config:
    return base | {
        key: (base.get(key) or {}) | value if isinstance(value, dict) else value
        for key, value in over.items()
    }


def _number(error: HolonError) -> int | None:
    return getattr(error, "number", None)


class Durability(NamedTuple):
    status: Literal["ok", "warn", "fail"]
    text: str


async def check_fsync(connection: Connection) -> Durability:
    """Check whether an external server syncs each write to disk before it acknowledges it.

    A server tells that only to its system account, in the answer to VARZ. Holon's account sees the
    answer if it imports that one service. No JetStream request reveals it.
    """
    declared = os.environ.get(SYNC_VARIABLE, "").strip().lower()
    if declared not in ("", "always", "optional"):
        return Durability("fail", f"{SYNC_VARIABLE} must be `always` or `optional`.")
    if declared == "optional":
        text = f"{SYNC_VARIABLE}=optional accepts a bus that does not sync each write."
        return Durability("ok", text)
    servers = await _ask_servers(connection)
    if lax := sorted(name for name, syncs in servers.items() if not syncs):
        text = f"The bus does not sync each write to disk ({', '.join(lax)}), so {_RISK}."
        hint = f"Put {_SETTING}, or set {SYNC_VARIABLE}=optional to risk it."
        return Durability("fail", f"{text} {hint}")
    if servers:
        return Durability("ok", "It syncs each write.")
    if declared:
        return Durability("ok", f"It syncs each write, according to {SYNC_VARIABLE}.")
    return Durability(
        "warn",
        f"Holon cannot see whether the bus syncs each write to disk. By default nats-server does "
        f"not, and then {_RISK}. Put {_SETTING} of each server. Then let Holon's account import "
        f"{VARZ} (see docs/operate/deployment.md), or set {SYNC_VARIABLE}=always.",
    )


async def require_fsync(connection: Connection) -> str | None:
    """Raise if the bus is known not to sync. Return a warning if that cannot be known."""
    found = await check_fsync(connection)
    if found.status == "fail":
        raise HolonError("unavailable", found.text)
    if found.status == "ok":
        return None
    log.warning("%s", found.text)
    return found.text


async def _ask_servers(connection: Connection) -> dict[str, bool]:
    """Return whether each JetStream server syncs, by name. Empty if VARZ is not allowed."""
    answers, inbox = asyncio.Queue[Msg](), connection.nats.new_inbox()
    servers, seconds = {}, FIRST_ANSWER_SECONDS
    async with connection.listen(inbox, answers.put):
        await connection.announce(VARZ, b"", inbox)
        with contextlib.suppress(TimeoutError):
            # An empty message is the server's "no responders" status.
            while data := (await asyncio.wait_for(answers.get(), seconds)).data:
                seconds = NEXT_ANSWER_SECONDS
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    answer = json.loads(data)
                    config = answer["data"]["jetstream"]["config"]
                    servers[answer["server"]["name"]] = bool(config.get("sync_always"))
    return servers
