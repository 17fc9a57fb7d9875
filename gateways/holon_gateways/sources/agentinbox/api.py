"""Requests to an AgentInbox, at its URL or over its socket. It calls an inbox an agent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from holon.records import HolonError, Record
from holon_gateways.http.bodies import read_json
from holon_gateways.sources.agentinbox.activations import Inbox
from holon_gateways.sources.github.fields import Fields

FAILURES = (httpx.HTTPError, httpx.InvalidURL, HolonError, ValidationError)


class Target(Record):
    """Where an inbox's activations go. A terminal has no URL."""

    id: str
    url: str
    is_offline: bool


@contextlib.asynccontextmanager
async def connect(address: str) -> AsyncIterator["Api"]:
    socket = address if address.startswith("/") else None
    transport = await asyncio.to_thread(httpx.AsyncHTTPTransport, uds=socket)  # It loads CAs.
    base = "http://localhost" if socket else address
    async with httpx.AsyncClient(
        base_url=base, transport=transport, timeout=10, trust_env=False
    ) as http:
        yield Api(http)


class Api:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def unread(self, inbox: str) -> Inbox:
        unread = Inbox.model_validate(await self._get(_path(inbox, "inbox", "items")))
        if unread.items is None and unread.entries is None:
            raise HolonError("invalid", "Its answer lists no items.")
        return unread

    async def ack(self, inbox: str, through: str) -> None:
        body = {"throughEntryId": through}
        reply = await self._http.post(_path(inbox, "inbox", "ack"), json=body)
        if reply.status_code != 404:  # It has dropped that entry, or the whole inbox.
            reply.raise_for_status()

    async def targets(self, inbox: str) -> list[Target]:
        """There are none if it has no such inbox."""
        reply = await self._http.get(_path(inbox, "targets"))
        if reply.status_code == 404:
            return []
        return [
            Target(id=one["targetId"], url=one["url"], is_offline=one["status"] == "offline")
            for one in Fields(read_json(reply.raise_for_status().content)).each("targets")
        ]

    async def stalled(self) -> list[str]:
        """The inboxes that have given a target up. This list does not show the targets' URLs."""
        return [
            one["agent.agentId"]
            for one in Fields(await self._get("/agents?include_targets=true")).each("agents")
            if any(target["status"] == "offline" for target in one.each("activationTargets"))
        ]

    async def resume(self, inbox: str, target: Target) -> None:
        path = _path(inbox, "targets", target.id, "resume")
        (await self._http.post(path, json={})).raise_for_status()

    async def _get(self, path: str) -> Any:
        return read_json((await self._http.get(path)).raise_for_status().content)


def _path(*parts: str) -> str:
    return "/agents/" + "/".join(quote(part, safe="") for part in parts)
