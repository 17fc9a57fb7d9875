"""Events from outside, and the short digest of one that a model is shown."""

from datetime import datetime

from holon.records import Record
from holon.text import clip

DIGEST_BYTES = 2000


class OutsideEvent(Record):
    id: str
    source: str
    resource: str
    type: str = ""
    data: str = "null"
    """The payload as JSON text, which keeps numbers that msgpack cannot."""
    received_at: datetime


def digest(event: OutsideEvent) -> str:
    kind = f" of type {event.type}" if event.type else ""
    data = "" if event.data == "null" else f"\n{clip(event.data, DIGEST_BYTES)}"
    return f"An event{kind} on {event.resource}.{data}"
