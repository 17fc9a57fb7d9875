"""Checking that a server will do, and making the streams and buckets that it lacks."""

from holon.records import HolonError
from holon_bus import layout
from holon_bus.connection import Connection

OLDEST_SERVER = (2, 10, 27)


async def set_up(connection: Connection) -> None:
    version = connection.nats.connected_server_version
    if (version.major, version.minor, version.patch) < OLDEST_SERVER:
        found = f"{version.major}.{version.minor}.{version.patch}"
        raise HolonError(
            "unavailable",
            f"The bus is nats-server {found}; Holon needs 2.10.27 or later.",
            "Older servers can let two workers win the same commit.",
        )
    try:
        present = set((await connection.api("STREAM.NAMES"))["streams"] or ())
    except HolonError as error:
        hint = "Start it with -js, and enable JetStream for this account."
        raise HolonError("unavailable", "JetStream does not answer.", hint) from error
    for name, config in layout.STREAMS.items():
        if name not in present:
            await connection.api(f"STREAM.CREATE.{name}", name=name, **config)
    jetstream = connection.nats.jetstream()
    for bucket, ttl in layout.BUCKETS.items():
        if f"KV_{bucket}" not in present:
            await jetstream.create_key_value(bucket=bucket, ttl=ttl)
    if f"OBJ_{layout.BLOBS}" not in present:
        await jetstream.create_object_store(layout.BLOBS)
