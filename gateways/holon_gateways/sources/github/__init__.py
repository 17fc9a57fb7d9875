"""GitHub, by webhooks and by polling."""

from holon_gateways.sources.github.webhooks import receive

__all__ = ["receive"]
