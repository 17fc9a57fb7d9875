"""What holds for all agents at once. Every step reads it, so it is one record."""

from datetime import datetime

from holon.records import Record
from holon.settings import Settings


class World(Record):
    settings: Settings = Settings()
    paused: bool = False
    present: tuple[str, ...] = ()
    """What is set up outside the settings: "github" for a token, "sources" for other sources."""
    held_until: datetime | None = None
    """Commits, routing and retention wait for a backup, which renews this while it lives."""
    copied_until: datetime | None = None
    """Likewise, but for all of the backup's length. Hosts move and drop no files meanwhile."""
