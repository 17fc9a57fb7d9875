"""The HTTP API with the home's token. A conftest imports the fixtures that it wants."""

import contextlib
import json
import re

import httpx
import pytest

from support.waiting import eventually


class Api:
    """Takes routes as "POST C/prompt", where A and C stand for the agent's two prefixes."""

    def __init__(self, http, agent):
        self.http, self.agent = http, agent

    def parts(self, route):
        method, path = route.split(" ", 1)
        prefixes = {"A": "/api/agents/", "C": "/api/control/agents/"}
        return method, re.sub(r"^[AC]", lambda found: prefixes[found[0]] + self.agent, path)

    async def send(self, route, body=None, **options):
        """Bytes are sent as they are, and anything else as JSON."""
        options["content" if isinstance(body, bytes) else "json"] = body
        return await self.http.request(*self.parts(route), **options)

    async def __call__(self, route, body=None, status=200, **options):
        response = await self.send(route, body, **options)
        assert response.status_code == status, f"{route}: {response.text[:500]}"
        return response.json()

    async def refusal(self, status, route, body=None, **options):
        """The words of an error, which must have this status and the shape of all errors."""
        error = await self(route, body, status, **options)
        assert error.keys() == {"ok", "code", "error", "hint"} and error["ok"] is False
        words = f"{error['error']} {error['hint']}".strip()
        assert 0 < len(words) < 2000
        return words

    async def until(self, route, holds):
        """The first reply of which `holds` is true."""

        async def found():
            reply = await self(route)
            return [reply] if holds(reply) else None

        return (await eventually(found))[0]

    async def messages(self, count):
        """The events of all admitted messages, oldest first, once there are so many."""

        def admitted(page):
            return [event for event in page["events"] if event["type"] == "message_admitted"]

        route = "GET A/events?order=asc&limit=10000"
        return admitted(await self.until(route, lambda page: len(admitted(page)) >= count))

    async def texts(self, count):
        return [event["payload"]["message"]["text"] for event in await self.messages(count)]

    @contextlib.asynccontextmanager
    async def stream(self, route, **options):
        """Server-sent events, each as a dict of its fields. A comment's field is ""."""

        async def frames(response):
            fields = {}
            async for line in response.aiter_lines():
                if line:
                    name, _, value = line.partition(": ")
                    fields[name] = json.loads(value) if name == "data" else value
                else:
                    yield fields
                    fields = {}

        async with self.http.stream(*self.parts(route), **options) as response:
            assert response.status_code == 200, await response.aread()
            assert response.headers["content-type"].startswith("text/event-stream")
            async with contextlib.aclosing(frames(response)) as arriving:
                yield arriving


@pytest.fixture
async def api(system, agent):
    headers = {"Authorization": f"Bearer {system.token}"}
    # Without `verify`, each client would load the system's certificates.
    options = {"timeout": 60, "trust_env": False, "verify": False}
    async with httpx.AsyncClient(base_url=system.url, headers=headers, **options) as http:
        yield Api(http, agent)


@pytest.fixture
async def stopped(api):
    """The agent takes input and commands, but starts no turn that would change its records."""
    await api("POST C/control", {"action": "stop"})


@pytest.fixture
async def routes(api):
    """Every documented route but deliveries, with the agent's id and an unknown one elsewhere."""
    found = []
    for path, methods in (await api("GET /api/openapi.json"))["paths"].items():
        if path.startswith(("/api/hooks/", "/api/callbacks/")):
            continue
        url = re.sub(r"{\w+}", "zzz", path.replace("{agent_id}", api.agent))
        for method, operation in methods.items():
            needed = [p for p in operation.get("parameters", ()) if p["required"]]
            query = "&".join(f"{p['name']}=x" for p in needed if p["in"] == "query")
            found.append(f"{method.upper()} {url}?{query}".removesuffix("?"))
    return found


@pytest.fixture
async def outsider(api):
    """Comes by a public name, with no token."""
    options = {"timeout": 60, "trust_env": False, "verify": False}
    headers = {"Host": "hooks.example"}
    async with httpx.AsyncClient(base_url=api.http.base_url, headers=headers, **options) as http:
        yield Api(http, api.agent)
