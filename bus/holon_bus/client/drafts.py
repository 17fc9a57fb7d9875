"""Moved to `internal`."""

from holon_bus.client.internal.drafts import Drafts as Drafts
