"""Teammates' tokens. Only their digests are kept."""

import builtins
import hashlib
import re
import secrets
from datetime import datetime
from typing import Literal

from holon.agents import valid_name
from holon.records import HolonError, Record
from holon_bus.buckets import Bucket
from holon_bus.bus import now
from holon_bus.client.sender import Sender

Role = Literal["operator", "viewer"]
PREFIX = "holon_"
GENERATED = re.compile(rb"(?<![0-9a-f])[0-9a-f]{48}(?![0-9a-f])")
"""What `new_secret` makes."""


def new_secret() -> str:
    """Hex digits need no quoting in a URL, and are also the base64 that Standard Webhooks wants."""
    return secrets.token_hex(24)


class TokenView(Record):
    name: str
    role: Role
    created_at: datetime
    created_by: str


class NewToken(TokenView):
    token: str


class _Kept(Record):
    view: TokenView
    digest: str


class Tokens:
    def __init__(self, sender: Sender) -> None:
        self._author = sender.operator.name or "operator"
        self._bucket = Bucket(sender.bus.connection, sender.bus.codec, "tokens", _Kept)

    async def list(self, limit: int = 1000, cursor: str | None = None) -> builtins.list[TokenView]:
        """By name. The cursor is the last name of the page before."""
        kept = await self._bucket.all()
        return [kept[name].view for name in sorted(kept) if name > (cursor or "")][:limit]

    async def create(self, name: str, role: Role) -> NewToken:
        name, token = valid_name(name, "token name"), PREFIX + new_secret()
        if name == "operator":
            text = "The name operator stands for the home's own token."
            raise HolonError("invalid", text, "Use the name of whoever will hold it.")
        view = TokenView(name=name, role=role, created_at=now(), created_by=self._author)
        new = _Kept(view=view, digest=_digest(token))
        await self._bucket.change(name, lambda old: old or new)
        if await self._bucket.get(name) != new:
            hint = f"To replace it, first `holon token revoke {name}`."
            raise HolonError("conflict", f"There is a token {name} already.", hint)
        return NewToken(**dict(view), token=token)

    async def revoke(self, name: str) -> TokenView:
        if (kept := await self._bucket.get(valid_name(name, "token name"))) is None:
            raise HolonError("not_found", f"There is no token {name}.", "See `holon token list`.")
        await self._bucket.change(kept.view.name, lambda _: None)
        return kept.view

    async def holder(self, token: str) -> TokenView | None:
        """Whose it is, as of now."""
        if not token.startswith(PREFIX):
            return None
        digest, kept = _digest(token), (await self._bucket.all()).values()
        return next((one.view for one in kept if one.digest == digest), None)


def _digest(token: str) -> str:
    # A token is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
