"""What a stdio MCP server reaches from its own sandbox."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from holon.domain.mcp_servers import McpGrants, McpServer
from holon.domain.policy import Limits
from holon.protocol.jobs import CallMcp, ListMcpTools, McpTools
from holon_bus.local.config_files import set_profile
from holon_workers.host.integrations import mcp
from holon_workers.host.job_runner import JobRunner
from holon_workers.host.sandbox import command_wrapper
from support.library import write
from support.packages import serve_packages
from support.parts import SettingsAndBlobs
from support.paths import MCP_SERVER_SCRIPT
from support.site import Site
from support.waiting import eventually

SCRIPT = MCP_SERVER_SCRIPT
UVX = Path(sys.executable).with_name("uvx")


@pytest.fixture
async def host(host):
    host.bus = SettingsAndBlobs(host.home)
    host.script = host.user / "Downloads/server.py"
    write(host.script, SCRIPT.read_text())
    async with mcp.serve(host.bus, host.home, "local") as handlers:
        host.machine = JobRunner(host.home, None, handlers=handlers)
        yield host


@pytest.fixture
async def site():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nreached")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def shell(host, script=None, name="own", **fields):
    command = (sys.executable, "-S", str(script or host.script), "shell")
    return McpServer(name=name, command=command, **fields)


async def run(host, server, cmd):
    return await host.do(CallMcp(server=server, tool=f"{server.prefix}run", arguments={"cmd": cmd}))


async def listed(host, *servers):
    query = ListMcpTools(servers=servers, fresh=tuple(server.name for server in servers))
    return McpTools(**(await host.read(query)).data)


async def test_a_server_sees_its_program_and_its_grants_and_nothing_else(host, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "private-variable")
    host.policy |= {"pass_env": ("DATABASE_URL",), "readable": (str(host.user / "agents"),)}
    hidden = [host.user / name for name in ("Downloads/tax.txt", "project/a", "agents/a")]
    hidden += [host.home.agent_home("main") / "a", host.user / ".agents/AGENTS.md"]
    for path in hidden:
        write(path, "private-file")
    write(module := host.user / "Downloads/helper.py", "module ")
    write(data := host.user / "data/a", "granted ")
    notes = host.user / "notes"
    server = shell(host, readable=("~/data",), writable=(str(notes),), env={"OWN": "own"})
    paths = " ".join(map(str, (module, data, *hidden, host.user / ".ssh/id")))
    said = (await run(host, server, f"cat {paths} {host.home.path}/config.json; env")).text
    assert "module granted" in said and "OWN=own" in said and "private-" not in said
    targets = f"{host.script} {module} {data} {notes}/new kept"
    await run(host, server, f"echo changed | tee {targets}")
    assert (notes / "new").read_text() == "changed\n" and data.read_text() == "granted "
    assert host.script.read_text() == SCRIPT.read_text() and module.read_text() == "module "
    (kept,) = host.home.path.glob("sandbox/*/*/work/kept")
    assert not host.context().sandbox.permits(kept, write=False)
    assert not (await run(host, shell(host, name="other"), f"cat kept || cat {kept}")).ok


async def test_a_grant_that_contains_the_program_leaves_it_read_only(host):
    server = shell(host, writable=("~/Downloads",))
    await run(host, server, "cd ~/Downloads; touch new; echo >server.py; mv server.py old")
    assert (host.user / "Downloads/new").exists() and host.script.read_text() == SCRIPT.read_text()


async def test_a_project_and_its_virtual_environment_are_its_program(host):
    write((project := host.user / "tool") / "pyproject.toml", "")
    write(project / "src/server.py", SCRIPT.read_text())
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (packages,) = project.glob(".venv/lib/*/site-packages")
    write(packages / "editable.pth", str(project / "src"))
    write(program := project / ".venv/bin/tool", f"#!{project}/.venv/bin/python\nimport server")
    program.chmod(0o755)
    found = await listed(host, McpServer(name="tool", command=(str(program),)))
    assert found.tools and not found.problems


@pytest.mark.needs("curl")
async def test_a_refused_host_is_named_until_a_grant_or_the_setting_allows_it(host, site):
    host.policy["allow_hosts"] = (site,)  # The agent's hosts are not the server's.
    fetch = f"curl -fsS http://{site}/"
    refused = await run(host, shell(host), fetch)
    assert not refused.ok and f"--allow-host {site}" in refused.text
    assert (await listed(host, shell(host))).refused == {"own": McpGrants(allow_hosts=(site,))}
    (notice,) = host.bus.sent
    assert f"holon mcp grant own --agent main --allow-host {site}" in notice.text
    write(host.home.path / "config.json", f'{{"network": {{"allow_hosts": ["{site}"]}}}}')
    assert "reached" in (await run(host, shell(host), fetch)).text
    assert host.bus.sent[-1].text is None
    write(host.home.path / "config.json", "{}")
    assert "reached" in (await run(host, shell(host, allow_hosts=(site,)), fetch)).text


@pytest.mark.long
@pytest.mark.parametrize(
    "runner",
    [
        pytest.param(f"{UVX} --from greeting python", id="uvx"),
        pytest.param("npx -y -p greeting python3", id="npx", marks=pytest.mark.needs("npm")),
    ],
)
async def test_a_downloaded_server_needs_only_its_package_host(host, runner, monkeypatch):
    with Site() as site:
        index, registry = serve_packages(site)
        for name in [name for name in os.environ if re.match("(?i)uv_|pip_|npm_", name)]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("UV_DEFAULT_INDEX", index)
        monkeypatch.setenv("npm_config_registry", registry)
        server = McpServer(name="own", command=(*runner.split(), str(host.script)))
        found = await listed(host, server)
        assert "own" in found.refused, found.trouble
        refused = found.refused["own"]
        assert refused == McpGrants(allow_hosts=(site.url.removeprefix("http://"),))
        found = await listed(host, server.plus(refused))
        assert found.tools and not found.problems


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.needs("curl")
async def test_an_agent_with_no_network_gives_its_servers_none(host, site, sandbox):
    server, fetch = shell(host, allow_hosts=(site,), sandbox=sandbox), f"curl --noproxy '*' {site}"
    assert "reached" in (await run(host, server, fetch)).text
    host.policy["network"] = False
    assert "Failed to connect" in (await run(host, server, fetch)).text


async def test_a_refused_path_is_named_unless_it_is_a_login(host):
    write(wanted := host.user / "data/a", "")
    await run(host, shell(host), f"cat {wanted} ~/.ssh/id ~/absent; touch ~/state")
    expected = McpGrants(readable=(str(wanted),), writable=(str(host.user / "state"),))
    assert (await listed(host, shell(host))).refused == {"own": expected}


@pytest.mark.parametrize(
    "more",
    [
        {"env": {"KEY": "{credential:key}"}},
        {"allow_hosts": ("api.example.com",)},
        {"readable": ("~/Downloads",)},
        {"writable": ("~/Downloads",)},
        {"sandbox": False},
    ],
)
async def test_a_server_that_the_agent_can_change_gets_no_more_than_the_agent(host, more):
    set_profile(host.home, "key", "key-0123456789")
    (link := host.root / "link.py").symlink_to(host.script)
    servers = (
        shell(host, shutil.copy(host.script, host.root), name="copy", **more),
        shell(host, link, name="link", **more),
        shell(host, name="cwd", cwd=str(host.root), **more),
        shell(host, name="path", **more).but(
            env=more.get("env", {}) | {"PYTHONPATH": str(host.root)}
        ),
    )
    found = await listed(host, *servers)
    assert not found.tools and len(host.bus.sent) == len(servers)
    assert all("can change" in found.trouble[server.name] for server in servers)


async def test_a_program_that_another_server_may_write_counts_as_the_agents(host):
    files = McpServer(name="files", command=("true",), writable=("~/Downloads",))
    found = await listed(host, files, shell(host, allow_hosts=("api.example.com",)))
    assert "can change" in found.trouble["own"]


async def test_a_link_beside_a_server_in_the_workspace_shows_nothing_more(host):
    write(secret := host.user / "data/a", "private-file")
    (host.root / "module.py").symlink_to(secret)
    server = shell(host, shutil.copy(host.script, host.root))
    said = (await run(host, server, f"echo ran; cat {secret} {host.root}/module.py")).text
    assert "ran" in said and "private-" not in said


async def test_a_server_runs_unsandboxed_only_by_the_operators_choice(host, monkeypatch):
    monkeypatch.setattr(
        command_wrapper,
        "choose_backend",
        lambda strict: command_wrapper.BackendChoice(None, "none here"),
    )
    found = await listed(host, shell(host), shell(host, name="free", sandbox=False))
    assert list(found.trouble) == ["own"] and found.unsandboxed == ("free",)
    assert "--no-sandbox" in found.trouble["own"] and "--no-sandbox" in host.bus.sent[0].text
    host.policy["sandbox"] = "guarded"
    assert "own" in (await listed(host, shell(host))).trouble
    host.policy["sandbox"] = "off"
    assert (await listed(host, shell(host))).unsandboxed == ("own",)


async def test_a_server_inherits_no_descriptor_of_the_lease(host):
    said = (await run(host, shell(host), "ls -l /proc/$PPID/fd")).text
    assert "pipe:" in said and "leases" not in said and "net:[" not in said


async def test_a_runaway_is_ended_with_the_limits_name(host):
    host.policy["limits"] = Limits(processes=10)
    flood = await run(host, shell(host), "for n in $(seq 20); do sleep 600 & done; wait")
    assert not flood.ok and "limit processes = 10" in flood.text
    assert (await run(host, shell(host), "true")).ok


WORKER = """
import asyncio, sys
from pathlib import Path
from holon.domain.mcp_servers import McpServer
from holon.protocol.jobs import ListMcpTools
from holon_workers.host.integrations import mcp
from support.parts import serving

async def main():
    async with serving(mcp, Path(sys.argv[1])) as host:
        server = McpServer(name="own", command=sys.argv[3:], sandbox=sys.argv[2] == "True")
        await host.read(ListMcpTools(servers=(server,), fresh=("own",)))
        print(flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    "sandbox", [pytest.param(True, marks=pytest.mark.needs("bubblewrap")), False]
)
async def test_a_server_and_its_children_end_when_the_worker_is_killed(tmp_path, sandbox):
    server = (sys.executable, "-S", SCRIPT, "stubborn")
    command = (sys.executable, "-c", WORKER, tmp_path, str(sandbox), *server)
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=SCRIPT.parents[1]) as worker:
        worker.stdout.readline()
        started = psutil.Process(worker.pid).children(recursive=True)
        names = [process.name() for process in started]
        worker.kill()
    assert "sleep" in names and ("bwrap" in names) == sandbox

    def have_ended():
        live = (one.info for one in psutil.process_iter(["pid", "status"]))
        pids = {one["pid"] for one in live if one["status"] != psutil.STATUS_ZOMBIE}
        return pids.isdisjoint(process.pid for process in started)

    await eventually(have_ended)
