"""Adds and removes chat channels, and pairs people in them with Holon tokens."""

import builtins
import secrets
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from holon.domain.agents import MAIN
from holon.domain.channels import (
    CODE_PREFIX,
    Channel,
    ChannelKind,
    ChannelView,
    PendingCode,
    StoredPairing,
    checked_settings,
)
from holon.domain.records import HolonError, Record
from holon_bus.bus import Bus, now
from holon_bus.client.access_tokens_and_sign_ins import AccessTokens, TokenStore
from holon_bus.client.asks import Notices
from holon_bus.client.base import Cursor, Limit, Name, NamedRecords, Sender
from holon_bus.transport import layout

CODE_LIFE = timedelta(minutes=10)


class PairingCode(Record):
    channel: str
    token: str
    """The name of the token whose authority the code gives."""
    code: str
    message: str
    """What to send to the bot, in the chat that is to be paired."""
    expires_at: datetime


class ChannelStore(NamedRecords[Channel]):
    def __init__(self, bus: Bus) -> None:
        super().__init__(bus, "channels", Channel, "channel", "channel")
        self._tokens = TokenStore(bus)

    async def in_force(self, channel: Channel) -> Channel:
        """Return the channel without the pairings whose tokens have been revoked."""
        tokens = (one.view for one in await self._tokens.all())
        valid = {(token.name, token.created_at) for token in tokens if token.role == "operator"}
        pairings = (one for one in channel.pairings if (one.token, one.token_created_at) in valid)
        return channel.but(pairings=tuple(pairings))

    async def update(self, channel: Channel, how: Callable[[Channel], Channel]) -> None:
        """Change a channel, unless it was removed meanwhile."""
        await self.bucket.change(
            channel.name, lambda old: how(old) if old and old.id == channel.id else old
        )

    async def redeem(
        self, channel: Channel, code: str, user_id: str, user_name: str, chat_id: str
    ) -> None:
        """Pair a person and use the code up, in one write. A bad code changes nothing."""

        def paired(old: Channel) -> Channel:
            found = next((one for one in old.codes if one.digest == layout.token(code)), None)
            if found is None or found.expires_at < now():
                return old
            new = StoredPairing(
                token=found.token,
                token_created_at=found.token_created_at,
                code_digest=found.digest,
                user_id=user_id,
                user_name=user_name,
                chat_id=chat_id,
                created_at=now(),
            )
            others = (p for p in old.pairings if (p.user_id, p.chat_id) != (user_id, chat_id))
            codes = tuple(one for one in old.codes if one != found)
            return old.but(pairings=(*others, new), codes=codes)

        await self.update(channel, paired)


class Channels:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bus, self._store = sender, sender.bus, ChannelStore(sender.bus)

    async def add(
        self,
        name: Name,
        kind: ChannelKind,
        *,
        agent: Name = MAIN,
        only: Sequence[Name] = (),
        credential: Name | None = None,
        app_credential: Name | None = None,
        api_url: Name | None = None,
        replace: bool = False,
    ) -> ChannelView:
        """Add a channel, whose tokens are stored keys in a gateway's home.

        The keys are `channel:NAME` and, for Slack's app-level token, `channel:NAME:app`, unless
        others are named. With `replace`, a channel of this name and kind keeps its pairings.
        """
        name = self._store.valid(name)
        settings = checked_settings(name, kind, agent, only, credential, app_credential, api_url)
        for agent_id in (settings.agent, *settings.only):
            await self._sender.agent(agent_id)
        new = Channel(**dict(settings), created_at=now())
        for other in await self._store.all():
            if other.name != name and other.credential == new.credential:
                raise bot_in_use(other.name)

        def added(old: Channel | None) -> Channel:
            if old and old.kind != kind:
                hint = f"First run `holon channel remove {name}`."
                raise HolonError("conflict", f"{name} is a {old.kind} channel.", hint)
            if old and not replace:
                hint = "Choose another name, or replace it (--replace)."
                raise HolonError("conflict", f"There is a channel {name} already.", hint)
            return old.but(**dict(settings), status="starting") if old else new

        await self._store.bucket.change(name, added)
        return await self._view(await self._store.get(name))

    async def list(
        self, *, limit: Limit = 1000, cursor: Cursor = None
    ) -> builtins.list[ChannelView]:
        """List the channels by name, with who is paired. The cursor is a `name`."""
        return [await self._view(one) for one in (await self._store.all(cursor))[:limit]]

    async def pair(self, name: str, token: Name | None = None) -> PairingCode:
        """Make a code that works once, for ten minutes. Whoever sends it acts as `token`.

        That is an operator token's name, by default the caller's. The home's own token has no
        name, so for it the token `chat-NAME` is used, and created if need be.
        """
        channel, tokens = await self._store.get(name), TokenStore(self._bus)
        if not (token := token or self._sender.operator.name):
            token = f"chat-{channel.name}"[:64]
            if await tokens.bucket.get(token) is None:
                await AccessTokens(self._sender).create(token, "operator")
        holder = (await tokens.get(token)).view
        if holder.role != "operator":
            hint = "A viewer needs no pairing to read a group that an operator has paired."
            raise HolonError("forbidden", f"{holder.name} is a viewer, and cannot act.", hint)
        code = CODE_PREFIX + secrets.token_hex(8)
        pending = PendingCode(
            digest=layout.token(code),
            token=holder.name,
            token_created_at=holder.created_at,
            expires_at=now() + CODE_LIFE,
        )

        def with_code(old: Channel) -> Channel:
            return old.but(codes=(*(one for one in old.codes if one.expires_at > now()), pending))

        await self._store.update(channel, with_code)
        # In a Telegram group a bot hears commands. Slack keeps what starts with a slash to itself.
        command = "pair"
        if channel.kind == "telegram":
            command = f"/pair@{channel.bot}" if channel.bot else "/pair"
        return PairingCode(
            channel=channel.name,
            token=holder.name,
            code=code,
            message=f"{command} {code}",
            expires_at=pending.expires_at,
        )

    async def unpair(self, name: str, token: Name) -> ChannelView:
        """End a token's pairings and unused codes in a channel. The token itself stays valid."""
        channel, token = await self._store.get(name), TokenStore(self._bus).valid(token)

        def unpaired(old: Channel) -> Channel:
            pairings = tuple(one for one in old.pairings if one.token != token)
            return old.but(pairings=pairings, codes=tuple(c for c in old.codes if c.token != token))

        if unpaired(channel) == channel:
            text = f"Nobody is paired with {channel.name} as {token}."
            raise HolonError("not_found", text, "See `holon channel list`.")
        await self._store.update(channel, unpaired)
        return await self._view(await self._store.get(name))

    async def remove(self, name: str) -> ChannelView:
        """Remove a channel with its pairings. Messages that it has not sent are dropped."""
        channel, connection = await self._store.remove(name), self._bus.connection
        end = await connection.end("KV_chat")
        await connection.purge("KV_chat", f"$KV.chat.{channel.id}.>", end + 1)
        await Notices(self._bus).post(channel.notice_topic, None)
        return await self._view(channel)

    async def _view(self, channel: Channel) -> ChannelView:
        return ChannelView(**(await self._store.in_force(channel)).model_dump())


def bot_in_use(other: str) -> HolonError:
    hint = "Each would get only some of its messages. One channel can be paired with many chats."
    return HolonError("conflict", f"The channel {other} has this bot already.", hint)
