"""Ask a gateway whether it is ready."""

import contextlib
import http.client
from urllib.parse import urlsplit


def is_healthy(url: str) -> bool:
    # http.client, because it never sends a request for this machine through the user's proxy.
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=2)
    try:
        with contextlib.closing(connection):
            connection.request("GET", "/healthz")
            with connection.getresponse() as reply:
                return reply.status == 200
    except (OSError, http.client.HTTPException):
        return False
