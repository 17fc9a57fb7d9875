"""Moved to `internal`."""

from holon_bus.client.internal.stretches import Stretches as Stretches
