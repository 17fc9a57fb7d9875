"""What holds for all agents at once. Every step reads it, so it is one record."""

from holon.records import Record
from holon.settings import Settings


class World(Record):
    settings: Settings = Settings()
    paused: bool = False
    present: tuple[str, ...] = ()
    """What is set up outside the settings: "github" for a token, "sources" for other sources."""
