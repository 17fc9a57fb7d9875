"""Moved to `internal`."""

from holon_bus.client.internal.changes import KINDS as KINDS
from holon_bus.client.internal.changes import Change as Change
from holon_bus.client.internal.changes import Setup as Setup
from holon_bus.client.internal.changes import changes as changes
