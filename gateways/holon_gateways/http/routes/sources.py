"""Sources, and the hooks at which they deliver."""

from fastapi import APIRouter, Request

from holon.sources import Kind, SourceView
from holon_gateways.http.bodies import Name, Strict, read_body
from holon_gateways.http.gateway import Cursor, Holon, Limit
from holon_gateways.sources import intake
from holon_gateways.sources.delivery import Delivery

router = APIRouter(tags=["sources"])
open_router = APIRouter(tags=["sources"])


class NewSource(Strict):
    name: Name
    kind: Kind
    secret: str | None = None


class Added(SourceView):
    url: str
    secret: str | None
    """Only one that Holon generated, and only this once."""


@router.get("/api/sources")
async def list_sources(
    holon: Holon, limit: Limit = 1000, cursor: Cursor = None
) -> list[SourceView]:
    return await holon.sources.list(limit, cursor)


@router.post("/api/sources")
async def add(holon: Holon, request: Request, body: NewSource) -> Added:
    source = await holon.sources.add(body.name, body.kind, body.secret)
    secret = source.secret if body.secret is None else None
    return Added(
        **dict(source.view), url=f"{request.base_url}api/hooks/{source.name}", secret=secret
    )


@router.post("/api/sources/{name}/remove")
async def remove(holon: Holon, name: str, body: Strict) -> SourceView:
    return await holon.sources.remove(name)


@open_router.post("/api/hooks/{name}", status_code=202)
async def hook(holon: Holon, request: Request, name: str) -> intake.Accepted:
    source = await holon.sources.get(name)
    delivery = Delivery(dict(request.headers), await read_body(request))
    return await intake.store(holon, intake.RECEIVERS[source.kind](source, delivery))
