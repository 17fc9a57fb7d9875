"""Requests that outlive the death of whoever took them.

Nothing tells a caller that its request died with a host or with the bus. So it is sent again now
and then under the same id, and whoever is still working on that id lets the repeat pass.
"""

import uuid

from holon_bus.connection import Connection
from holon_bus.side_by_side import repeated

REQUEST_ID = "Holon-Request-Id"
REPEAT_SECONDS = 2.0


async def insist(connection: Connection, subject: str, data: bytes, timeout: float) -> bytes:
    """The first answer, or the first failure. Only for requests that change nothing."""
    headers = {REQUEST_ID: uuid.uuid4().hex}
    return await repeated(
        lambda: connection.request(subject, data, timeout, headers), REPEAT_SECONDS
    )
