"""The targets that notifications go to."""

import builtins
import itertools
import secrets
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from holon.agents import valid_name
from holon.notifications import TOPIC, Kind, Target, TargetView, Way
from holon.records import HolonError
from holon_bus import layout
from holon_bus.buckets import Bucket
from holon_bus.bus import now
from holon_bus.client.asks import Asks
from holon_bus.client.sender import Sender


class Notifications:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bus = sender, sender.bus
        self._bucket = Bucket(self._bus.connection, self._bus.codec, "notify", Target)

    async def list(self, limit: int = 1000, cursor: str | None = None) -> builtins.list[TargetView]:
        """By name, without their URLs. The cursor is the last name of the page before."""
        return [target.view for target in await self.all() if target.name > (cursor or "")][:limit]

    async def all(self) -> builtins.list[Target]:
        """With their URLs and secrets, for the code that sends."""
        return sorted((await self._bucket.all()).values(), key=lambda target: target.name)

    async def get(self, name: str) -> Target:
        if target := await self._bucket.get(_valid(name)):
            return target
        raise HolonError("not_found", f"There is no target {name}.", "See `holon notify list`.")

    async def add(
        self,
        url: str,
        way: Way,
        *,
        name: str | None = None,
        agents: Sequence[str] = (),
        kinds: Sequence[Kind] = (),
        secret: str | None = None,
        gateway_url: str = "",
    ) -> Target:
        """It gets what happens from now on. A webhook with no secret is given one."""
        label = "webhook" if way == "webhook" else url.partition("://")[0].lower()
        others = {other.name: other for other in await self.all()}
        names = (label if n == 1 else f"{label}-{n}" for n in itertools.count(1))
        target = Target(
            name=next(n for n in names if n not in others) if name is None else _valid(name),
            way=way,
            url=url,
            shown_url=_shown(url),
            # Hex digits are also base64, as Standard Webhooks wants.
            secret=secret or (f"whsec_{secrets.token_hex(24)}" if way == "webhook" else ""),
            agents=tuple(sorted({await self._sender.agent_id(agent) for agent in agents})),
            kinds=tuple(sorted(set(kinds))),
            gateway_url=gateway_url,
            # In this order, so that no news of a later commit is before the cursor.
            cursor=await self._bus.connection.end(layout.NEWS),
            after_commit=await self._bus.journal.end(),
            created_at=now(),
        )

        def added(old: Target | None) -> Target:
            same = (t for t in others.values() if (t.url, t.agents, t.kinds) == wanted)
            if old := old or next(same, None):
                hint = f"To change it, first `holon notify remove {old.name}`."
                raise HolonError("conflict", f"There is such a target already: {old.name}.", hint)
            return target

        wanted = url, target.agents, target.kinds
        await self._bucket.change(target.name, added)
        return target

    async def remove(self, name: str) -> TargetView:
        """What has not reached it yet is dropped."""
        target = await self.get(name)
        await self._bucket.change(target.name, lambda _: None)
        if target.failures:
            await self.mention(target.name, None)
        return target.view

    async def update(self, target: Target, how: Callable[[Target], Target]) -> None:
        """Unless it was removed meanwhile, or another has taken its name."""
        await self._bucket.change(
            target.name, lambda t: how(t) if t and t.created_at == target.created_at else t
        )

    async def mention(self, name: str, text: str | None) -> None:
        """Put word of a target in the inbox, or take it out."""
        await Asks(self._sender).notice(f"{TOPIC}:{name}", text)


def _valid(name: str) -> str:
    if "://" in name:  # The usual refusal would repeat the URL.
        raise HolonError("invalid", "That is a URL, not a name.", "See `holon notify list`.")
    return valid_name(name, "target name")


def _shown(url: str) -> str:
    """An Apprise URL may hold its token anywhere, even where the host would be."""
    scheme = url.partition("://")[0].lower()
    host = urlsplit(url).netloc.rpartition("@")[2] if scheme in ("http", "https") else ""
    # Some receivers give each hook a secret subdomain.
    labels = host.split(".")
    if len(labels) > 2 and len(labels[0]) > 12:
        host = ".".join(["…", *labels[1:]])
    return f"{scheme}://{host}/…" if host else f"{scheme}://…"
