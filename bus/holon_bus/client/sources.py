"""Sources."""

from holon_bus.client.sender import Sender


class Sources:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
