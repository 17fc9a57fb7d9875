"""The ways in: the HTTP API, the CLI and the daemon.

Internal: programs import `holon_bus.api`.
"""
