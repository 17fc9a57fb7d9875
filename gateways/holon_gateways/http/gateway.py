"""What routes are given: the gateway's state, a client, and the parameters that lists share."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request
from pydantic import BeforeValidator

from holon_bus.bus import Bus
from holon_bus.client import Client
from holon_bus.home import Home
from holon_gateways.http.settings_watch import SettingsWatch

AGENT = "/api/agents/{agent_id}"
CONTROL = "/api/control/agents/{agent_id}"


@dataclass
class Gateway:
    bus: Bus
    home: Home
    settings: SettingsWatch
    host: str
    access: str
    token: str
    stop: asyncio.Event
    ready: bool = False
    """The settings are published and the default agent exists."""


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


This = Annotated[Gateway, Depends(_gateway)]


async def _client(request: Request, gateway: This) -> Client:
    await gateway.settings.sync()
    return Client(gateway.bus, key=getattr(request.state, "idempotency_key", None))


Holon = Annotated[Client, Depends(_client)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Cursor = Annotated[str | None, Query(description="The id that the page before ended with.")]
Switch = Annotated[bool, BeforeValidator(lambda given: True if given == "" else given)]
"""A query parameter whose bare name, as in `?block`, means true."""
