"""Metrics and traces. Both are read off the bus by a gateway, so workers do nothing for them."""
