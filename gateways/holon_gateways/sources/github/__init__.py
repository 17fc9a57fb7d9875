"""GitHub, by webhooks and by polling."""
