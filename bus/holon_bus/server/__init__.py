"""The embedded nats-server: where its binary comes from, and how it is run for one home."""
