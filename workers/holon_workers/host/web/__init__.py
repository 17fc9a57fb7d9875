"""The web, as an agent reads it from its host."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from holon.jobs import Outcome
from holon.web import FetchPage, SearchWeb
from holon_bus.bus import Bus
from holon_bus.home import Home
from holon_workers.host.handlers import Handlers, load
from holon_workers.host.paths import Place

if TYPE_CHECKING:
    from holon_workers.host.web.pages import Pages


@contextlib.asynccontextmanager
async def serve(bus: Bus, home: Home, host: str) -> AsyncIterator[Handlers]:
    pages: Pages | None = None

    async def fetch(place: Place, query: FetchPage) -> Outcome:
        nonlocal pages
        module = await load(f"{__name__}.pages")
        pages = pages or module.Pages()
        return await pages.fetch(place, query, (await bus.settings()).web.fetch)

    async def search(place: Place, query: SearchWeb) -> Outcome:
        module = await load(f"{__name__}.search")
        outcome: Outcome = await module.search(home, query, (await bus.settings()).web.search)
        return outcome

    yield Handlers(queries={FetchPage: fetch, SearchWeb: search})
