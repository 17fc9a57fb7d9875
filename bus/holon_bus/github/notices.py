"""Faults in reaching GitHub. Each is put in the inbox once, also if the operator dismisses it."""

from holon.records import Record
from holon.settings import GitHubSettings
from holon_bus import layout
from holon_bus.buckets import Bucket
from holon_bus.bus import Bus
from holon_bus.client import Client
from holon_bus.github.token import Token, how_to_set

TOKEN = "github-token"


class Told(Record):
    text: str


async def tell(bus: Bus, topic: str, text: str | None) -> None:
    """None says that the fault is over."""
    bucket = Bucket(bus.connection, bus.codec, "polling", Told)
    key, told = f"told.{layout.token(topic)}", Told(text=text) if text else None
    if await bucket.get(key) != told:
        await Client(bus).internal.notices.post(topic, text)
        await bucket.change(key, lambda _: told)


def token_refused(token: Token, settings: GitHubSettings) -> str:
    return (
        f"GitHub refuses the token from {token.origin}: it has expired or was revoked. "
        f"Polling and agents' GitHub calls fail until it is replaced. {how_to_set(settings)}"
    )
