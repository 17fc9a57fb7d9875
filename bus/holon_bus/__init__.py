"""Holon on NATS JetStream: subjects, the journal, stores, the client and the server."""
