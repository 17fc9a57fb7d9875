"""The web, as an agent reads it from its host."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from holon.jobs import Outcome
from holon.web import FetchPage, SearchWeb
from holon_bus.bus import Bus
from holon_bus.home import Home
from holon_workers.host.handlers import Handlers
from holon_workers.host.paths import Place

if TYPE_CHECKING:
    from holon_workers.host.web.pages import Pages


@contextlib.asynccontextmanager
async def serve(bus: Bus, home: Home, host: str) -> AsyncIterator[Handlers]:
    pages: Pages | None = None

    async def fetch(place: Place, query: FetchPage) -> Outcome:
        nonlocal pages
        module = await _load("pages")
        pages = pages or module.Pages()
        return await pages.fetch(place, query, (await bus.settings()).web.fetch)

    async def search(place: Place, query: SearchWeb) -> Outcome:
        module = await _load("search")
        outcome: Outcome = await module.search(home, query, (await bus.settings()).web.search)
        return outcome

    yield Handlers(queries={FetchPage: fetch, SearchWeb: search})


async def _load(name: str) -> Any:
    """On first use and off the loop, since these modules bring httpx and lxml."""
    return await asyncio.to_thread(importlib.import_module, f"{__name__}.{name}")
