"""Holon on NATS JetStream: subjects, the journal, stores, the client and the server.

Only `holon_bus.api` is public.
"""
