"""Commands behind the real proxy, in each sandbox. Every server is the test's, on loopback."""

import asyncio
import contextlib
import shlex
import shutil
import socket
import sys

import httpx
import psutil
import pytest
import uv

from holon.domain.records import HolonError
from holon.protocol.jobs import AnswerConnections, RunCommand, StopCommand
from holon_workers.host.commands import sandbox_reports
from holon_workers.host.sandbox.network import proxy
from holon_workers.host.sandbox.network.proxy_client import (
    end_outdated_proxy,
    folder_of,
    refresh_proxy,
)
from support import sandboxes
from support.host import until
from support.library import write
from support.packages import serve_packages
from support.site import Site

pytestmark = pytest.mark.usefixtures("sandbox")

PYTHON = shlex.quote(sys.executable)
SERVER = f"{PYTHON} -m http.server --bind 127.0.0.1"


@pytest.fixture
def site():
    with Site() as site:
        site.put("/page", "served")
        yield site


def held(host, task_id="task_1"):
    files = folder_of(host.home).all_leases(task_id)
    return [entry for file in files for entry in file.entries()["held"]]


async def answer(host, entry, allow=True, task_id="task_1"):
    await until(lambda: entry in held(host, task_id))
    assert (await host.do(AnswerConnections(task_id=task_id, hosts=(entry,), allow=allow))).ok


async def result(task):
    [outcome] = [outcome async for outcome in task]
    return outcome


async def preview(host, task_id="task_1"):
    write(host.root / "page", "preview")
    task = await host.start(f"exec {SERVER} 0", task_id)
    port = int((await host.shows("/) ...", task_id)).split("port ")[1].split()[0])
    await until(lambda: port in refresh_proxy(host.home, "main"))
    return task, port


def proxies(host):
    folder = str(folder_of(host.home).path)
    return [p for p in psutil.process_iter(["cmdline"]) if folder in (p.info["cmdline"] or ())]


def kill_proxy(host):
    [process] = proxies(host)
    process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            pass


@pytest.mark.parametrize("mode", ["guarded", "workspace", "read-only"])
@pytest.mark.needs("curl")
async def test_a_connection_waits_for_an_approval_that_ends_with_its_command(host, site, mode):
    host.policy["sandbox"] = mode
    task = await host.start(f"curl -sS {site.url}/page; curl -sSp {site.url}/page")
    await until(lambda: held(host))
    assert held(host) == [site.host] and not site.requests
    await answer(host, site.host)
    assert (await result(task)).output.text == "served" * 2
    assert "Proxy-Authorization" not in site.requests[0].headers

    task = await host.start(f"curl -sS {site.url}/page", "task_2")
    await answer(host, site.host, allow=False, task_id="task_2")
    assert "did not allow" in (await result(task)).output.text and len(site.requests) == 2


@pytest.mark.needs("curl")
async def test_an_approval_serves_neither_another_command_nor_a_client_that_left(host, site):
    task = await host.start(
        f"curl -sm 0.5 -d x {site.url}/page; echo left; cat", accepts_input=True
    )
    await host.shows("left")
    await answer(host, site.host)
    other = await host.do(RunCommand(cmd=f"curl -sm 0.5 {site.url}/page", yield_time_ms=60_000))
    assert other.data == {"unreached": [site.host]} and not site.requests
    await host.do(StopCommand(task_id="task_1"))
    assert (await result(task)).data == {}


@pytest.mark.needs("curl")
async def test_nothing_gets_past_the_proxy(host, site, sandbox):
    with Site() as allowed, socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        resolver.setblocking(False)
        host.policy |= {"network": True, "allow_hosts": (allowed.host, "*.localhost")}
        moved = allowed.put("/moved", status=302, Location=f"{site.url}/page")
        attempts = [
            f"curl -L {moved}",
            f"curl http://trap.localhost:{site.port}/page",
            f"curl http://0.0.0.0:{site.port}/page",
            f"curl -g 'http://[::ffff:127.0.0.1]:{site.port}/page'",
            f"curl --noproxy '*' {site.url}/page",
            f"curl -x http://127.0.0.1:${{http_proxy##*:}} {site.url}/page",
            f"curl -H 'Host: {site.host}' {allowed.url}/other",
        ]
        script = "".join(f"{one} -sm 1 & " for one in attempts)
        script += f"echo query > /dev/udp/127.0.0.1/{resolver.getsockname()[1]}; wait;"
        output = await host.run(script + "echo; tail -n +3 /proc/net/dev | cut -d: -f1")
        assert not site.requests
        assert sandbox == "landlock" or output.text.splitlines()[-1].strip() == "lo"
        assert {request.headers["Host"] for request in allowed.requests} == {allowed.host}
        with pytest.raises(BlockingIOError):
            resolver.recv(100)


async def test_an_allowed_port_of_the_host_takes_a_raw_connection(host, site):
    script = (
        f"exec 3<>/dev/tcp/127.0.0.1/{site.port} && printf 'GET /page\\r\\n\\r\\n' >&3 && cat <&3"
    )
    host.policy["allow_hosts"] = (site.host,)
    assert (await host.run(script)).text.endswith("served")
    host.policy["allow_hosts"] = ()
    assert "refused" in (await host.run(script)).text and len(site.requests) == 1


@pytest.mark.needs("npm")
async def test_git_pip_uv_and_npm_go_by_the_proxy_with_the_users_settings(host, site):
    index, registry = serve_packages(site)
    login = registry.replace("//", "//user:private-password@")
    write(host.user / ".npmrc", f"registry={login}\n//{site.host}/:_authToken=private-token\n")
    write(host.user / ".config/pip/pip.conf", f"[global]\nindex-url = {index}\nproxy = http://x\n")
    write(host.user / ".config/uv/uv.toml", f'index-url = "{index}"\n')
    site.put("/repo/info/refs")
    site.put("/repo/HEAD", "ref: refs/heads/main\n")
    write(host.root / "package.json", "{}")
    task = await host.start(
        f"set -e; git clone -q {site.url}/repo; {PYTHON} -m venv --without-pip env;"
        f"{PYTHON} -m pip -q --python env install greeting;"
        f"{shlex.quote(uv.find_uv_bin())} pip install -q --python env --target lib greeting;"
        "npm install greeting; cat $npm_config_userconfig"
    )
    await answer(host, site.host)
    output = (await result(task)).output
    assert output.ending.exit_status == 0, output.text
    assert held(host) == [site.host] and "private-" not in output.text
    for made in (
        "repo/.git",
        "env/lib/*/*/greeting.py",
        "lib/greeting.py",
        "node_modules/greeting",
    ):
        assert any(host.root.glob(made)), made


@pytest.mark.needs("curl")
async def test_a_preview_is_open_to_the_operator_and_its_agent_alone(host):
    task, port = await preview(host)
    url = f"http://localhost:{port}/page"
    async with httpx.AsyncClient(trust_env=False) as browser:
        pages = await asyncio.gather(*(browser.get(url) for _ in range(4)))
        assert {page.text for page in pages} == {"preview"}
    output = await host.run(f"curl -s {url}; curl -s --noproxy '*' {url}; curl -s localhost:1 || :")
    assert output.text == "preview" * 2
    command = RunCommand(cmd=f"curl -sm 0.5 {url}", yield_time_ms=60_000)
    assert (await host.do(command, agent="other")).data == {"unreached": [f"localhost:{port}"]}
    await host.do(StopCommand(task_id="task_1"))
    await result(task)
    await until(lambda: not refresh_proxy(host.home, "main"))
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port)


@sandboxes.ONLY_BUBBLEWRAP
@pytest.mark.needs("curl")
async def test_a_port_that_the_host_uses_only_on_ipv6_is_not_the_agents(host):
    """WebFetch reaches the agent's forwarded ports unasked, under every name of the loopback."""
    try:
        users = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("This machine has no IPv6 loopback.")
    with users:
        port = users.getsockname()[1]
        wait = f"until curl -s --noproxy '*' 127.0.0.1:{port}; do sleep 0.02; done"
        outcome = await host.do(RunCommand(cmd=f"{SERVER} {port} & {wait}", yield_time_ms=60_000))
        assert refresh_proxy(host.home, "main") == []
        assert str(port) in outcome.data["note"]


@pytest.mark.needs("curl")
async def test_an_agent_with_a_full_inbox_holds_up_no_other_agents_ask(host, site):
    class Bus:
        async def send(self, agent_id, given):
            if agent_id == "full":
                raise HolonError("busy", "Its inbox is full.")

    for agent in ("full", "main"):
        await host.do(RunCommand(cmd=f"curl -sm 0.3 {site.url}", yield_time_ms=60_000), agent=agent)
    files = sorted(folder_of(host.home).all_leases(), key=lambda file: file.terms().agent_id)
    with contextlib.suppress(HolonError):
        await sandbox_reports.report_held(Bus(), files)
    assert [list(file.entries()["reported"]) for file in files] == [[], [site.host]]


@sandboxes.ONLY_BUBBLEWRAP
@pytest.mark.needs("curl")
async def test_a_port_of_the_hosts_or_of_holons_is_not_taken_over(host, site):
    with socket.create_server(("127.0.0.1", 0)) as stopped_bus:
        write(host.home.path / "bus/port", str(bus_port := stopped_bus.getsockname()[1]))
    for port in (site.port, bus_port):
        wait = f"until curl -s --noproxy '*' 127.0.0.1:{port}; do sleep 0.02; done"
        outcome = await host.do(RunCommand(cmd=f"{SERVER} {port} & {wait}", yield_time_ms=60_000))
        assert str(port) in outcome.data["note"]
    assert refresh_proxy(host.home, "main") == [] and not site.requests


@pytest.mark.needs("curl")
async def test_a_killed_proxy_loses_no_namespace_and_no_answer(host, site):
    server, port = await preview(host, "task_2")
    task = await host.start(f"until curl -sf {site.url}/page; do sleep 0.05; done")
    await until(lambda: held(host))
    kill_proxy(host)
    await answer(host, site.host)
    assert (await result(task)).output.text == "served"
    assert (await host.run(f"curl -s --noproxy '*' localhost:{port}/page")).text == "preview"
    async with httpx.AsyncClient(trust_env=False) as browser:
        assert (await browser.get(f"http://127.0.0.1:{port}/page")).text == "preview"
    await host.do(StopCommand(task_id="task_2"))
    await result(server)


@pytest.mark.needs("curl")
async def test_a_proxy_whose_files_an_upgrade_moved_is_replaced(host, monkeypatch, tmp_path):
    shutil.copy(proxy.__file__, older := tmp_path / "proxy.py")
    with monkeypatch.context() as patch:
        patch.setattr(proxy, "__file__", str(older))
        server, port = await preview(host)
    [first] = proxies(host)
    end_outdated_proxy(folder_of(host.home))
    assert port in refresh_proxy(host.home, "main") and proxies(host) == [first]
    older.unlink()
    end_outdated_proxy(folder_of(host.home))
    assert port in refresh_proxy(host.home, "main") and first not in proxies(host)
    assert (await host.run(f"curl -s --noproxy '*' localhost:{port}/page")).text == "preview"
    await host.do(StopCommand(task_id="task_1"))
    await result(server)
