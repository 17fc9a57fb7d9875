"""Notifications."""

from holon_bus.client.sender import Sender


class Notifications:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
