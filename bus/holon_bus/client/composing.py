"""Moved to `internal`."""

from holon_bus.client.internal.composing import Composing as Composing
from holon_bus.client.internal.composing import ModelChoice as ModelChoice
