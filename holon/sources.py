"""Sources: the ways in for outside events that an operator has set up."""

from datetime import datetime
from typing import Literal

from holon.records import Record

Kind = Literal["github", "webhook", "agentinbox", "nats"]


class SourceView(Record):
    """All that may be shown of a source."""

    name: str
    kind: Kind
    resource: str = ""
    """A webhook's resource, in which `{dotted.path}` stands for that field of the payload."""
    type: str = ""
    """Its type, in the same form."""
    event_id: str = ""
    """Its id, in the same form."""
    address: str = ""
    """Where an AgentInbox answers: a URL, or the path of its socket."""
    created_at: datetime


class Source(SourceView):
    secret: str = ""

    @property
    def view(self) -> SourceView:
        return SourceView(**self.model_dump(exclude={"secret"}))
