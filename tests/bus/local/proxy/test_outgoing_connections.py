"""Each of Holon's own clients, through each kind of proxy."""

import asyncio
import contextlib
import gc
import json
import logging
import socket
import time
from datetime import UTC, datetime

import httpx
import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from holon.config.settings import SearchSettings
from holon.display.notifications import Notification, NotificationTarget
from holon.domain.mcp_servers import McpServer
from holon.domain.records import HolonError
from holon.protocol.guidance import LibrarySource
from holon.protocol.jobs import SearchWeb
from holon_bus.local.config_files import set_setting
from holon_bus.local.forges.api import http_client
from holon_bus.server import suppliers
from holon_gateways.admin.model_setup import ollama_models
from holon_gateways.channels import sending
from holon_gateways.cli.api_client import ApiClient
from holon_gateways.cli.output import CommandError
from holon_gateways.http import operations as ops
from holon_gateways.tui.connection import GatewayLink
from holon_workers.host.guidance.library import installer
from holon_workers.host.handler_api import JobContext
from holon_workers.host.integrations.mcp.session import McpSession
from holon_workers.host.integrations.web.tools import search
from support.proxy_server import HOST
from support.site import Site
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:'imghdr' is deprecated")  # Apprise imports it.

ANSWER = {"results": [], "models": [{"name": "qwen"}]}
NOTICE = Notification(
    id="n1",
    kind="test",
    agent_id="main",
    title="Hello",
    text="A test.",
    page="/",
    command="",
    created_at=datetime(2026, 1, 1, tzinfo=UTC),
)


async def github(home, url):
    async with http_client() as http:
        (await http.get(url + "/page")).raise_for_status()


async def web_search(home, url):
    await search(home, SearchWeb(query="a"), SearchSettings(provider="searxng", base_url=url))


async def notify(url, way):
    fields = {"name": "t", "shown_url": "", "after_commit": 0, "cursor": 0}
    fields["created_at"] = NOTICE.created_at
    await sending.send(
        NotificationTarget(way=way, url=url, secret="c2VjcmV0", **fields), NOTICE, ""
    )


async def webhook(home, url):
    await notify(url + "/page", "webhook")


async def apprise(home, url):
    await notify(url.replace("http", "json", 1) + "/page", "apprise")


async def download(home, url):
    suppliers._fetch(url + "/moved", home.folder("cache") / "file")


async def ollama_discovery(home, url):
    set_setting(home, "providers.ollama.base_url", url)
    if ollama_models(home) != ["qwen"]:
        raise HolonError("unavailable", "None found.")


async def cli(home, url):
    assert ApiClient(url, "token").call(ops.service.handshake()) == ANSWER


async def tui(home, url):
    async with GatewayLink.dial(url, "token") as link:
        with link._as_holon_errors():
            (await link._http.get("/page")).raise_for_status()


@pytest.fixture(params=[github, web_search, webhook, apprise, download, ollama_discovery, cli, tui])
def client(request, home, site):
    sending._trust.cache_clear()
    body = json.dumps(ANSWER)
    for path in ("/page", "/search", "/api/tags", "/api/handshake"):
        site.put(path, body, "application/json", Content_Length=len(body))
    site.put("/moved", status=302, Location="/page", Content_Length=0)
    yield lambda host: request.param(home, site.at(host))
    sending._trust.cache_clear()


async def test_only_outside_hosts_are_reached_through_the_proxy(client, proxy, site, monkeypatch):
    monkeypatch.setenv("NO_PROXY", f"10.0.0.0/8, [::1], {HOST}:1, .inside.test:{site.port}")
    for host in ("inside.test", "127.0.0.1"):
        await client(host)
    assert site.requests and not proxy.asked
    await client(HOST)
    assert set(proxy.asked) == {(HOST, site.port)}
    assert site.requests[-1].headers["Host"] == f"{HOST}:{site.port}"
    assert not any("Proxy-Authorization" in request.headers for request in site.requests)


# httpcore leaves its socket to the garbage collector when a SOCKS proxy refuses.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("site", ["https"], indirect=True)
@pytest.mark.parametrize("proxy", ["http", "socks"], indirect=True)
@pytest.mark.parametrize("fault", [("ann:", "bob:"), ("://", "4://")])
async def test_a_failure_shows_no_login_and_never_goes_direct(
    client, proxy, site, monkeypatch, caplog, fault
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace(*fault))
    with pytest.raises((HolonError, CommandError, httpx.ProxyError)) as raised:
        await client("inside.test")
    assert not site.requests
    assert "hunter2" not in f"{raised.value!r} {raised.value} {caplog.text}"
    del raised
    gc.collect()


@contextlib.asynccontextmanager
async def mcp_server(kind):
    sdk = MCPServer("sums")

    @sdk.tool()
    def add(a: int, b: int) -> int:
        return a + b

    any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    app = (sdk.sse_app if kind == "sse" else sdk.streamable_http_app)(transport_security=any_host)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        Site.ports.add(port := listener.getsockname()[1])
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield port
        finally:
            server.should_exit = True
            await task


@pytest.mark.parametrize("kind", ["mcp", "sse"])
async def test_an_http_mcp_server(home, proxy, kind):
    async with mcp_server(kind) as port:
        for host in ("127.0.0.1", HOST):
            server = McpServer(name="sums", url=f"http://{host}:{port}/{kind}")
            session = McpSession(lambda: None, lambda: None)
            async with session.prepare(JobContext(home, "main", None), server) as client, client:
                assert (await client.call_tool("add", {"a": 1, "b": 2})).content[0].text == "3"
            assert set(proxy.asked) == ({(HOST, port)} if host == HOST else set())


def test_git_fetches_a_skill(proxy, site, tmp_path, monkeypatch):
    """The site has no repository: it is enough that git asks it for one."""
    monkeypatch.delenv("ALL_PROXY")
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    with pytest.raises(HolonError):
        installer.fetch_source(
            LibrarySource(location=site.at(HOST) + "/a.git"), tmp_path, time.monotonic() + 30
        )
    assert site.requests[0].path.startswith("/a.git/info/refs")
