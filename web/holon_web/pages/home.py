"""Home, the inbox, and the first run."""

import asyncio

from fastapi import APIRouter, Response

from holon_bus import model_catalog, providers
from holon_web.visit import Visitor

router = APIRouter()
SHOWN_AGENTS, SHOWN_ASKS, MOST_ASKS = 12, 8, 200


@router.get("/")
async def home(visit: Visitor) -> Response:
    holon = visit.holon
    asks, board = await holon.overview.asks(SHOWN_ASKS), await holon.overview.board(8)
    shown = (await holon.overview.roster(SHOWN_AGENTS)).rows
    unused = not any(column.total for column in board.values()) and not asks.total
    if unused and visit.may_act and not any(agent.model for agent in await holon.agents.list()):
        return await welcome(visit)
    named = [(ask.agent_id, ask.work_item_id) for ask in asks.rows]
    named += [(agent.identity.agent_id, agent.current_work_item_id) for agent in shown]
    return await visit.show(
        "home",
        listed=shown,
        asks=asks,
        board=board,
        spent=await visit.spent_today(shown),
        today=await holon.usage.today(),
        items=await holon.overview.items(named),
        reports=await holon.overview.reports(5),
    )


@router.get("/inbox")
async def inbox(visit: Visitor) -> Response:
    asks = await visit.holon.overview.asks(MOST_ASKS)
    items = await visit.holon.overview.items((a.agent_id, a.work_item_id) for a in asks.rows)
    return await visit.show("inbox", asks=asks, items=items)


@router.get("/welcome")
async def welcome(visit: Visitor, provider: str = "") -> Response:
    visit.for_operators("Models and keys")
    rows = await asyncio.to_thread(visit.shared.provider_rows, visit.shared.home)
    built_in = providers.built_in(provider)
    # What Ollama has depends on the machine, not on a table.
    listed = built_in if built_in is not providers.OLLAMA else None
    known = await asyncio.to_thread(model_catalog.known_models, listed) if listed else []
    return await visit.show(
        "welcome",
        providers=rows,
        provider=provider,
        chosen=next((row for row in rows if row["id"] == provider), None),
        models=[model.partition("/")[2] for model in known],
    )
