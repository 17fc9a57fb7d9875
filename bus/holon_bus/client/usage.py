"""Tokens and cost, by agent, model, day, WorkItem or turn."""

import builtins
from collections import defaultdict
from datetime import timedelta
from typing import Literal

from holon.exchange import Usage
from holon.records import Record
from holon.text import headline
from holon.work import Day
from holon_bus import placings
from holon_bus.bus import now
from holon_bus.client.history import History
from holon_bus.client.sender import Sender

By = Literal["agent", "model", "day", "item", "turn"]


class UsageRow(Usage):
    key: str
    label: str = ""


class Spending(Record):
    """One agent's use of one model on one local day. Private children count as their maker."""

    date: str
    agent_id: str
    model: str
    usage: Usage


class Usages:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bus = sender, sender.bus

    async def spendings(
        self, agent_id: str | None = None, days: int = 30
    ) -> builtins.list[Spending]:
        """Of the last `days` days, today included. What a deleted agent spent stays."""
        if agent_id:
            agent_id = await self._sender.agent_id(agent_id, or_deleted=True)
        before = (now().astimezone().date() - timedelta(days=days)).isoformat()
        views, past = await self._bus.agents.all(), await self._bus.usage.ordered(placings.by_date)
        # A day moves from its agent's record to the bucket when the next begins.
        latest = views.ordered(placings.agents).rising("spent on", after=(before,))
        found: list[Day] = [view.today for view in latest if view.today]
        found += past.rising("spent on", after=(before,))
        spendings = []
        for day in {(day.agent_id, day.date): day for day in found}.values():
            payer = day.agent_id
            for _ in range(8):
                payer = (views[payer].identity.parent or payer) if payer in views else payer
            if agent_id in (None, payer, day.agent_id):
                spendings += [
                    Spending(date=day.date, agent_id=payer, model=model, usage=usage)
                    for model, usage in day.models.items()
                ]
        return spendings

    async def today(self) -> Usage:
        order = await self._bus.agents.ordered(placings.agents)
        figures = zip(*order.rests("spent on", now().astimezone().date().isoformat()), strict=True)
        return Usage(**dict(zip(Usage.model_fields, map(sum, figures), strict=False)))

    async def list(
        self, by: By = "agent", agent_id: str | None = None, days: int = 30, limit: int = 100
    ) -> builtins.list[UsageRow]:
        """Days and turns come newest first, the others dearest first."""
        if by == "turn":
            return await self._turns(agent_id or "main", limit)
        if by == "item":
            since = now() - timedelta(days=days)
            items = await self._sender.records(self._bus.work_items, agent_id)
            rows = [
                UsageRow(key=item.id, label=headline(item.objective), **dict(item.usage))
                for item in items
                if item.usage.calls and (item.state == "open" or item.updated_at >= since)
            ]
        else:
            sums: dict[str, Usage] = defaultdict(Usage)
            for one in await self.spendings(agent_id, days):
                sums[{"agent": one.agent_id, "model": one.model, "day": one.date}[by]] += one.usage
            rows = [UsageRow(key=key, **dict(usage)) for key, usage in sums.items()]
        if by == "day":
            return sorted(rows, key=lambda row: row.key, reverse=True)[:limit]
        return sorted(rows, key=lambda row: (-row.cost_usd, -row.input_tokens, row.key))[:limit]

    async def _turns(self, agent_id: str, limit: int) -> builtins.list[UsageRow]:
        page = await History(self._sender).events(agent_id, limit=limit, types=("turn_ended",))
        return [
            UsageRow(
                key=event.payload["turn_id"],
                label=f"{event.ts:%FT%TZ} {event.payload['thread']}: {event.payload['outcome']}",
                **event.payload["usage"],
            )
            for event in page.events
        ]
