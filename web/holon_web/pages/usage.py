"""Usage by day, agent and model, against budgets."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from holon.budgets import Over
from holon.exchange import Usage
from holon.views import AgentView
from holon_bus.client.usage import By
from holon_web import words
from holon_web.visit import MenuEntry, Visit, Visitor

router = APIRouter()
MENU = MenuEntry("Usage", "/usage", "usage", "g u")
SERIES = 6
OTHERS = "All others"
Unit = Literal["usd", "tokens"]
_BY: tuple[By, ...] = ("agent", "model", "item", "day")


@dataclass(frozen=True)
class Allowance:
    agent_id: str
    used: float
    limit: float


@router.get("/usage")
async def usage(
    visit: Visitor,
    days: Annotated[int, Query(ge=1, le=366)] = 14,
    by: Literal["agent", "model"] = "agent",
    unit: Unit | None = None,
    agent: str = "",
) -> Response:
    spendings = await visit.holon.usage.spendings(agent or None, days=days)
    total = sum((one.usage for one in spendings), Usage())
    unit = unit or ("usd" if total.cost_usd or not total.calls else "tokens")
    tables = {
        what: await visit.holon.usage.list(agent_id=agent or None, by=what, days=days, limit=1000)
        for what in _BY
    }
    ranked = sorted(tables[by], key=lambda row: -_amount(row, unit))
    series = [row.key for row in ranked[:SERIES]]
    if len(ranked) > SERIES:
        series[-1] = OTHERS
    bars: dict[date, dict[str, float]] = {
        visit.today - timedelta(days=back): defaultdict(float) for back in range(days)[::-1]
    }
    for one in spendings:
        name = one.agent_id if by == "agent" else one.model
        if (bar := bars.get(date.fromisoformat(one.date))) is not None:
            bar[name if name in series else OTHERS] += _amount(one.usage, unit)
    allowances = [a for a in await _allowances(visit, unit) if agent in ("", a.agent_id)]
    line = allowances[0].limit if agent and allowances else None
    tallest = max(line or 0, *(sum(bar.values()) for bar in bars.values()))
    return await visit.show(
        "usage",
        days=days,
        by=by,
        unit=unit,
        agent_id=agent,
        total=total,
        bars=bars,
        series=series,
        line=line,
        ceiling=_ceiling(tallest),
        tables=tables,
        allowances=allowances,
    )


def _amount(usage: Usage, unit: Unit) -> float:
    return usage.cost_usd if unit == "usd" else words.tokens(usage)


def _ceiling(tallest: float) -> float:
    """The top of the axis, of which each quarter is a round number."""
    quarter = max(tallest, 0.04) / 4
    power = 10.0 ** math.floor(math.log10(quarter))
    return 4 * power * next(step for step in (1, 2, 3, 5, 10) if step * power >= quarter)


async def _allowances(visit: Visit, unit: Unit) -> list[Allowance]:
    """Today's, of the agents that have used most."""
    everyone = (await visit.holon.overview.roster(sys.maxsize)).rows
    owners = [agent for agent in everyone if not agent.identity.makers]
    used = {id: _amount(usage, unit) for id, usage in (await visit.spent_today(owners)).items()}
    owners.sort(key=lambda agent: -used[agent.identity.agent_id])
    limits = {a.identity.agent_id: await _limit(visit, a, unit) for a in owners[:30]}
    return [Allowance(id, used[id], limit) for id, limit in limits.items()]


async def _limit(visit: Visit, view: AgentView, unit: Unit) -> float:
    """With what an operator has added for today."""
    id, budget = view.identity.agent_id, view.policies[0].budget
    over = Over(owner=id, limit="usd_per_day", scope=visit.today.isoformat(), value=0)
    over = over.but(limit=f"{unit}_per_day")
    agent = (await visit.holon.bus.journal.load(id)).state.agent
    return float(max(getattr(budget, over.limit), agent.raised.get(over.key, 0) if agent else 0))
