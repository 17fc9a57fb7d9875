"""Starts the bus, the workers and the gateway, and keeps them running."""
