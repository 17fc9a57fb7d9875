"""Sources: the ways in for outside events that an operator has set up."""

from datetime import datetime
from typing import Literal

from holon.records import Record

Kind = Literal["github", "webhook", "agentinbox", "nats"]


class Source(Record):
    name: str
    kind: Kind
    secret: str = ""
    created_at: datetime
