"""Stores the API's credentials: teammates' tokens, browser sign-ins and callback URLs' tokens."""

import builtins
import hashlib
import hmac
import re
import secrets
from datetime import datetime, timedelta
from typing import Literal

from holon.domain.records import HolonError, Record
from holon_bus.bus import Bus, now
from holon_bus.client.base import Cursor, Limit, Name, NamedRecords, Sender
from holon_bus.transport import layout

Role = Literal["operator", "viewer"]
PREFIX = "holon_"
GENERATED_SECRET = re.compile(rb"(?<![0-9a-f])[0-9a-f]{48}(?![0-9a-f])")
"""Matches a secret that `new_secret` made."""


def new_secret() -> str:
    """Return random hex digits, which are safe in a URL and valid base64 for webhook signing."""
    return secrets.token_hex(24)


class TokenView(Record):
    name: str
    role: Role
    created_at: datetime
    created_by: str


class NewToken(TokenView):
    token: str


class StoredToken(Record):
    view: TokenView
    digest: str  # The token itself is never stored.


class TokenStore(NamedRecords[StoredToken]):
    def __init__(self, bus: Bus) -> None:
        super().__init__(bus, "tokens", StoredToken, "token", "token")

    async def of(self, token: str) -> TokenView | None:
        """Return the name and role that a token has, or None if it is unknown or revoked."""
        if not token.startswith(PREFIX):
            return None
        digest = _digest(token)
        return next((one.view for one in await self.all() if one.digest == digest), None)


class AccessTokens:
    def __init__(self, sender: Sender) -> None:
        self._author = sender.operator.name or "operator"
        self._store = TokenStore(sender.bus)

    async def list(self, *, limit: Limit = 1000, cursor: Cursor = None) -> builtins.list[TokenView]:
        """List who holds a token, by name. The cursor is the last name of the previous page."""
        return [one.view for one in (await self._store.all(cursor))[:limit]]

    async def create(self, name: Name, role: Role) -> NewToken:
        """Create a token. It is in this reply, and is never shown again."""
        name, token = self._store.valid(name), PREFIX + new_secret()
        if name == "operator":
            text = "The name operator stands for the home's own token."
            raise HolonError("invalid", text, "Use the name of whoever will hold it.")
        view = TokenView(name=name, role=role, created_at=now(), created_by=self._author)
        new = StoredToken(view=view, digest=_digest(token))
        await self._store.bucket.change(name, lambda old: old or new)
        if await self._store.bucket.get(name) != new:
            hint = f"To replace it, first `holon token revoke {name}`."
            raise HolonError("conflict", f"There is a token {name} already.", hint)
        return NewToken(**dict(view), token=token)

    async def revoke(self, name: str) -> TokenView:
        """Refuse a token from now on. Its open streams end within a second."""
        return (await self._store.remove(name)).view


def _digest(token: str) -> str:
    # A token is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


KEY, CODE = "browser_", "link_"
CODE_LIFE = timedelta(minutes=5)
IDLE_LIFE = timedelta(days=7)
_RENEW_AFTER = timedelta(hours=1)


class SignIn(Record):
    name: str
    """The token's holder. It is empty for the home's own token."""
    role: Role
    proof: str
    """Identifies the token that signed in, so that revoking or replacing it ends this too."""
    at: datetime


class SignIns:
    """Stores the digests of signed-in browsers' keys, and of the one-time codes for them."""

    def __init__(self, bus: Bus, tokens: TokenStore, own_token: str) -> None:
        self._bucket = bus.bucket("signins", SignIn)
        self._tokens, self._own = tokens, own_token

    async def grant(self, prefix: str, name: str, role: Role) -> str:
        """Return a new browser key or one-time code, as `prefix` is `KEY` or `CODE`."""
        secret = prefix + new_secret()
        proof = await self._proof(secret, name)
        sign_in = SignIn(name=name, role=role, proof=proof, at=now())
        await self._bucket.put(_sign_in_key(secret), sign_in)
        return secret

    async def holder(self, key: str) -> SignIn | None:
        found = await self._bucket.get(_sign_in_key(key)) if key.startswith(KEY) else None
        if found is None or not await self._is_valid(key, found, IDLE_LIFE):
            return None
        if now() - found.at > _RENEW_AFTER:
            await self._bucket.change(_sign_in_key(key), lambda old: old and old.but(at=now()))
        return found

    async def redeem(self, code: str) -> SignIn | None:
        """Use up a one-time code. If several callers bring it at once, only one gets it."""
        found = await self.end(code) if code.startswith(CODE) else None
        return found if found and await self._is_valid(code, found, CODE_LIFE) else None

    async def end(self, secret: str) -> SignIn | None:
        seen: list[SignIn | None] = []
        await self._bucket.change(_sign_in_key(secret), seen.append)
        return seen[-1]

    async def _is_valid(self, secret: str, found: SignIn, life: timedelta) -> bool:
        proof = await self._proof(secret, found.name)
        return bool(proof) and proof == found.proof and now() - found.at < life

    async def _proof(self, secret: str, name: str) -> str:
        if not name:
            return hmac.new(secret.encode(), self._own.encode(), "sha256").hexdigest()
        token = await self._tokens.bucket.get(name)
        return token.view.created_at.isoformat() if token else ""


def _sign_in_key(secret: str) -> str:
    return f"sign-in.{layout.token(secret)}"


class StoredCallback(Record):
    token: str
    born: datetime
    """When its agent was created, so that a later one of that name does not inherit it."""


class CallbackTokens:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._bucket = sender.bus.bucket("callbacks", StoredCallback)

    async def token(self, agent_id: str, *, reset: bool = False) -> str:
        agent = (await self._sender.agent(agent_id)).identity
        key = f"agent.{agent.agent_id}"
        new = StoredCallback(token=f"{agent.agent_id}.{new_secret()}", born=agent.created_at)
        await self._bucket.change(
            key, lambda old: old if old and old.born == new.born and not reset else new
        )
        return (await self._bucket.get(key) or new).token

    async def owner(self, token: str) -> str:
        """Return the id of the agent that has this token, or raise if no existing agent does."""
        try:
            agent = (await self._sender.agent(token.partition(".")[0])).identity
        except HolonError as error:
            if error.code == "unavailable":
                raise
        else:
            stored = await self._bucket.get(f"agent.{agent.agent_id}")
            valid = stored.token if stored and stored.born == agent.created_at else ""
            if hmac.compare_digest(valid.encode(), token.encode(errors="replace")):
                return agent.agent_id
        hint = "It may have been reset, or its agent deleted."
        raise HolonError("forbidden", "This callback URL is not valid.", hint)
