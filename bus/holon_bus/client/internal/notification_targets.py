"""Stores the targets that notifications are sent to, such as webhooks and chat services."""

import builtins
import itertools
import secrets
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from holon.display.notifications import TOPIC, Kind, NotificationTarget, TargetView
from holon.domain.records import HolonError
from holon_bus.bus import Bus, now
from holon_bus.client.asks import Notices
from holon_bus.client.base import Cursor, Limit, NamedRecords, Sender
from holon_bus.transport import layout


class Targets(NamedRecords[NotificationTarget]):
    """The targets with their URLs and secrets, for the code that sends notifications."""

    def __init__(self, bus: Bus) -> None:
        super().__init__(bus, "notify", NotificationTarget, "target", "notify")
        self._notices = Notices(bus)

    async def update(
        self, target: NotificationTarget, how: Callable[[NotificationTarget], NotificationTarget]
    ) -> None:
        """Change a target, unless it was removed or replaced meanwhile."""
        await self.bucket.change(
            target.name, lambda t: how(t) if t and t.created_at == target.created_at else t
        )

    async def mention(self, name: str, text: str | None) -> None:
        """Post a notice about a target to the inbox. No text removes the notice."""
        await self._notices.post(f"{TOPIC}:{name}", text)


class Notifications:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bus, self._targets = sender, sender.bus, Targets(sender.bus)

    async def list(
        self, *, limit: Limit = 1000, cursor: Cursor = None
    ) -> builtins.list[TargetView]:
        """List the targets by name, with their URLs masked. The cursor is a `name`."""
        return [target.view for target in (await self._targets.all(cursor))[:limit]]

    async def add(
        self,
        url: str,
        way: str,
        *,
        name: str | None = None,
        agents: Sequence[str] = (),
        kinds: Sequence[Kind] = (),
        secret: str | None = None,
        gateway_url: str = "",
    ) -> NotificationTarget:
        """Add a target for what happens from now on. A webhook with no secret is given one."""
        label = "webhook" if way == "webhook" else url.partition("://")[0].lower()
        others = {other.name: other for other in await self._targets.all()}
        names = (label if n == 1 else f"{label}-{n}" for n in itertools.count(1))
        name = next(n for n in names if n not in others) if name is None else name
        target = NotificationTarget(
            name=self._targets.valid(name),
            way=way,
            url=url,
            shown_url=_masked(url),
            # Hex digits are also base64, as Standard Webhooks wants.
            secret=secret or (f"whsec_{secrets.token_hex(24)}" if way == "webhook" else ""),
            agents=tuple(sorted({await self._sender.agent_id(agent) for agent in agents})),
            kinds=tuple(sorted(set(kinds))),
            gateway_url=gateway_url,
            # In this order, so that no notification of a later commit is before the cursor.
            cursor=await self._bus.connection.end(layout.NEWS),
            after_commit=await self._bus.journal.end(),
            created_at=now(),
        )

        def added(old: NotificationTarget | None) -> NotificationTarget:
            same = (t for t in others.values() if (t.url, t.agents, t.kinds) == wanted)
            if old := old or next(same, None):
                hint = f"To change it, first `holon notify remove {old.name}`."
                raise HolonError("conflict", f"There is such a target already: {old.name}.", hint)
            return target

        wanted = url, target.agents, target.kinds
        await self._targets.bucket.change(target.name, added)
        return target

    async def remove(self, name: str) -> TargetView:
        """Remove a target. Notifications that have not reached it are dropped."""
        target = await self._targets.remove(name)
        if target.failures:
            await self._targets.mention(target.name, None)
        return target.view


def _masked(url: str) -> str:
    """Mask a URL. An Apprise URL may hold its token anywhere, even in place of the host."""
    scheme = url.partition("://")[0].lower()
    host = urlsplit(url).netloc.rpartition("@")[2] if scheme in ("http", "https") else ""
    # Some receivers give each hook a secret subdomain.
    labels = host.split(".")
    if len(labels) > 2 and len(labels[0]) > 12:
        host = ".".join(["…", *labels[1:]])
    return f"{scheme}://{host}/…" if host else f"{scheme}://…"
