"""The first run: choosing a model."""

import asyncio

from fastapi import APIRouter, Response

from holon_bus import model_catalog, providers
from holon_web.visit import Visitor

router = APIRouter()


@router.get("/welcome")
async def welcome(visit: Visitor, provider: str = "") -> Response:
    visit.for_operators("Models and keys")
    rows = await visit.providers()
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
