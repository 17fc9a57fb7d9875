"""Adds up tokens and cost by agent, model, day, WorkItem or turn."""

import builtins
import contextlib
import heapq
from collections import defaultdict
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from holon.domain.model_calls import Usage
from holon.domain.records import Record
from holon.domain.text import headline
from holon.domain.work import Day
from holon.engine.events import TurnEnded
from holon_bus.bus import now
from holon_bus.client.base import BadCursorError, ClientPart, Cursor, Limit
from holon_bus.store import index_keys

By = Literal["agent", "model", "day", "item", "turn"]


class UsageRow(Usage):
    key: str
    label: str = ""


class Spending(Record):
    """One agent's use of one model on one local day. A private child counts as its parent."""

    date: str
    agent_id: str
    model: str
    usage: Usage


class UsageReports(ClientPart):
    async def spendings(
        self, agent_id: str | None = None, *, days: int = 30
    ) -> builtins.list[Spending]:
        """List the use of the last `days` days, today included. Deleted agents count too."""
        return [
            Spending(date=day.date, agent_id=payer, model=model, usage=usage)
            for day, payer in await self._days(agent_id, days)
            for model, usage in day.models.items()
        ]

    async def today(self) -> Usage:
        order = await self._bus.agents.ordered(index_keys.agents)
        today = now().astimezone().date().isoformat()
        figures = zip(*order.suffixes("spent on", today), strict=True)
        return Usage(**dict(zip(Usage.model_fields, map(sum, figures), strict=False)))

    async def _days(self, agent_id: str | None, days: int) -> builtins.list[tuple[Day, str]]:
        """Return the daily records of that period, each with the agent that it is charged to."""
        if agent_id is not None:
            agent_id = await self._sender.agent_id(agent_id, or_deleted=True)
        before = (now().astimezone().date() - timedelta(days=days)).isoformat()
        views = await self._bus.agents.all()
        past = await self._bus.usage.ordered(index_keys.by_date)
        # A day moves from its agent's record to the bucket when the next begins.
        latest = views.ordered(index_keys.agents).ascending("spent on", after=(before,))
        found: list[Day] = [view.today for view in latest if view.today]
        found += past.ascending("spent on", after=(before,))
        paid = []
        for day in {(day.agent_id, day.date): day for day in found}.values():
            payer = day.agent_id
            for _ in range(8):
                payer = (views[payer].identity.parent or payer) if payer in views else payer
            if agent_id in (None, payer, day.agent_id):
                paid.append((day, payer))
        return paid

    async def _sums(self, agent_id: str | None, by: By, days: int) -> AsyncGenerator[UsageRow]:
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
            for one in await self.spendings(agent_id, days=days):
                sums[{"agent": one.agent_id, "model": one.model, "day": one.date}[by]] += one.usage
            rows = [UsageRow(key=key, **dict(usage)) for key, usage in sums.items()]
        if by == "day":
            rows.sort(key=lambda row: row.key, reverse=True)
        else:
            rows.sort(key=lambda row: (-row.cost_usd, -row.input_tokens, row.key))
        for row in rows:
            yield row

    async def _turns(self, agent_id: str | None, days: int) -> AsyncGenerator[UsageRow]:
        """Yield turns, newest first, by merging the journals of the agents that spent anything."""
        journal, first_day = self._bus.journal, now().astimezone().date() - timedelta(days=days - 1)
        spenders = {day.agent_id for day, _ in await self._days(agent_id, days)}
        heads = [(-head.seq, head) for id in spenders if (head := await journal.head(id))]
        heapq.heapify(heads)
        while heads:
            commit = heapq.heappop(heads)[1].commit
            if commit.at.astimezone().date() < first_day:
                continue
            for event in reversed(commit.events):
                if isinstance(event, TurnEnded):
                    label = f"{commit.at:%FT%TZ} {commit.agent_id} {event.thread}: {event.outcome}"
                    yield UsageRow(key=event.turn_id, label=label, **dict(event.usage))
            if earlier := await journal.at(commit.prev):
                heapq.heappush(heads, (-earlier.seq, earlier))

    async def list(
        self,
        agent_id: str | None = None,
        *,
        by: By = "agent",
        days: Annotated[int, Field(ge=1, le=36_500)] = 30,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> builtins.list[UsageRow]:
        """List usage: days and turns newest first, others costliest first.

        The cursor is a `key`.
        """
        page = []
        rows = self._turns(agent_id, days) if by == "turn" else self._sums(agent_id, by, days)
        async with contextlib.aclosing(rows):
            async for row in rows:
                if cursor is None:
                    page.append(row)
                elif cursor == row.key:
                    cursor = None
                if len(page) == limit:
                    break
        if cursor is not None:
            raise BadCursorError
        return page
