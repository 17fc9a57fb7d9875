"""What a source is given. Its `receive(source, delivery)` returns events, or raises."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Delivery:
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes
    url_secret: str = ""
    """What followed the source's name in the URL."""

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def id(self) -> str:
        """What the sender calls this delivery, and will call it again if it retries."""
        names = ("webhook-id", "svix-id", "idempotency-key")
        return next(filter(None, map(self.headers.get, names)), "")

    def holds(self, secret: str) -> bool:
        """Whether the secret itself came with it, in the URL or as a bearer token."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        given = self.url_secret or (token.strip() if scheme.lower() == "bearer" else "")
        return bool(given) and hmac.compare_digest(given.encode(errors="replace"), secret.encode())


class BadSignatureError(Exception):
    """Answered with 401."""
