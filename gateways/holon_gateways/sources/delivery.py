"""What a source is given. Its `receive(source, delivery)` returns events, or raises."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Delivery:
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes


class BadSignatureError(Exception):
    """Answered with 401."""
