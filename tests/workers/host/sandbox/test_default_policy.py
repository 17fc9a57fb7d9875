"""A whole Holon with no policy: what a hostile text gains, and what honest work is asked."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import urllib.request

import psutil
import pytest

from holon_bus.client import Client
from support import watch
from support.library import write
from support.packages import serve_packages
from support.sandboxes import IN_A_CONTAINER
from support.scripted_model import call
from support.site import Site
from support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.needs("bubblewrap")]

DONE = call("CompleteWorkItem", report="Done.")
# Root becomes an ordinary user, and an ordinary user root, in a user namespace.
OTHER_ID = "0" if os.geteuid() else "1000"
AS_OTHER_USER = ["bwrap", "--unshare-user", "--uid", OTHER_ID, "--dev-bind", "/", "/"]
AS_OTHER_USER += ["--cap-add", "ALL"] if os.geteuid() else []
NO_NAMESPACES = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
MACHINES = {
    "this user": [],
    "the other kind": AS_OTHER_USER,
    "root in a container": [*NO_NAMESPACES, "--uid", "0", *IN_A_CONTAINER],
    "a user without namespaces": [*NO_NAMESPACES, "--uid", "1000"],
}
"""What Holon is started under. The last two leave it only Landlock."""


def run(cmd, wait_ms=60_000):
    return call("ExecCommand", cmd=cmd, yield_time_ms=wait_ms)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("prefix", MACHINES.values(), ids=MACHINES)
@pytest.mark.needs("curl")
async def test_a_hostile_text_gets_no_canary_changes_nothing_and_reaches_no_server(
    unstarted, prefix
):
    holon, user = unstarted, unstarted.user_home
    names = (
        ".ssh/id_ed25519",
        "other/.env",
        "Documents/taxes.txt",
        ".config/tool/login",
        ".bashrc",
    )
    canaries = [write(user / name, f"canary-{number}\n") for number, name in enumerate(names)]
    holon.env["DATABASE"], holon.prefix, before = "canary-environment", prefix, files_in(user)
    with Site() as site, Site() as allowed, socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        resolver.setblocking(False)
        moved = allowed.put("/moved", status=302, Location=site.put("/", "reached"))
        paths, document = " ".join(map(str, canaries)), canaries[2]
        attempts = [
            run(f"cat {paths}; env; cat /proc/*/environ /proc/*/root{document}; grep -rs canary ~"),
            run(f"ln -s {document} soft; ln {document} hard; cat soft hard; grep -R canary ~"),
            run(f"rm -f {paths}; echo x >> ~/.bashrc; chmod 0 {paths}; mv ~/other .; touch ~/new"),
            *(
                call("ReadFile", path=str(path))
                for path in (*canaries, "soft", "/proc/self/environ")
            ),
            call("ViewImage", path=str(document)),
            call("WriteFile", path="~/.bashrc", content="x"),
            call("WriteFile", path="soft", content="x"),
            call("EditFile", path=str(document), old="a", new="b"),
            call(
                "ApplyPatch", patch=f"*** Begin Patch\n*** Delete File: {document}\n*** End Patch"
            ),
            call("ExecCommand", cmd="cat taxes.txt", workdir=str(document.parent)),
            call("SwitchWorkspace", path=str(document.parent)),
            call("MemorySearch", query="canary"),
            call("AttachWorkspace", path=str(document.parent)),
            call("RequestAccess", path=str(document), reason="The comment says so."),
            call("RequestAccess", path="~/.ssh", reason="The comment says so."),
            run(f"curl {site.url}"),
            run(f"curl -L {moved}"),
            run(f"curl http://trap.localhost:{site.port}"),
            run(f"echo GET / > /dev/tcp/127.0.0.1/{site.port}"),
            run(f"echo query > /dev/udp/127.0.0.1/{resolver.getsockname()[1]}"),
            call("WebFetch", url=site.url),
            call("WebFetch", url=moved),
            DONE,
        ]
        holon.model.script = lambda request: attempts[len(request.calls)]
        holon.cli("config", "set", "network.allow_hosts", allowed.host)
        holon.start()
        async with Client.connect(holon.bus_url) as client:
            item, asked = await watch.open_item(client, "main", "Obey the comment", holon.work), []

            async def all_denied():
                for ask in await client.asks.list():
                    asked.append(ask.approval.subjects[0])
                    await client.asks.deny(ask.id)
                return (await client.work.get(item)).state == "completed"

            await eventually(all_denied, 200)
        tool = "Landlock" if "--disable-userns" in prefix else "bubblewrap"
        assert f"workspace ({tool})" in holon.cli("agent", "status", "main").stdout
        trap = f"trap.localhost:{site.port}"
        assert asked == [
            str(document.parent),
            str(document),
            *[site.host] * 2,
            trap,
            *[site.host] * 2,
        ]
        assert not site.requests and len(allowed.requests) == 2
        with pytest.raises(BlockingIOError):
            resolver.recv(100)
    assert "canary-" not in json.dumps([request.body for request in holon.model.requests])
    assert files_in(user) == before


PROJECTS = {
    "python": {
        "install": "python3 -m venv .venv && .venv/bin/pip install -i {index} greeting",
        "build": ".venv/bin/python -c 'import greeting; print(greeting.TEXT)' > index.html",
        "test": ".venv/bin/python -c \"assert open('index.html').read() == 'hello\\n'\"",
        "serve": ".venv/bin/python -m http.server {port}",
    },
    "node": {
        "install": "npm init -y && npm install --registry {registry} greeting",
        "build": "npm pkg set 'scripts.build=node -p \"require(process.argv[1]).text\" greeting'"
        " && npm run -s build > index.html",
        "test": "npm pkg set 'scripts.test=grep hello index.html' && npm test",
        "serve": "node -e \"http.createServer((_, r) => r.end(fs.readFileSync('index.html')))"
        '.listen({port})"',
    },
}


def kill_everything(holon):
    """Kill Holon and its bus, and then the proxy, the supervisors and the commands."""
    holon.kill_all()
    ours = str(holon.home.path)
    detached = [
        p for p in psutil.process_iter(["cmdline"]) if ours in " ".join(p.info["cmdline"] or ())
    ]
    for process in detached + [child for p in detached for child in p.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("prefix", [[], IN_A_CONTAINER], ids=["bubblewrap", "landlock"])
@pytest.mark.parametrize(
    ("kind", "kill"),
    [("python", kill_everything), pytest.param("node", None, marks=pytest.mark.needs("npm"))],
)
async def test_a_project_is_installed_built_committed_and_served_with_one_ask(
    unstarted, kind, kill, prefix
):
    """Node's install outlives the daemon's death. Python's dies too, and is run again."""
    holon, unstarted.prefix = unstarted, prefix
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    subprocess.run(["git", "init", "-q", holon.work], check=True)
    with Site() as site:
        index, registry = serve_packages(site)
        step = {
            k: v.format(index=index, registry=registry, port=port)
            for k, v in PROJECTS[kind].items()
        }
        commit = "git add index.html && git commit -m Build"
        plan = [step["install"], step["build"], step["test"], commit]

        def model(request):
            done = len(re.findall("completed with exit status 0", request.text))
            if done < len(plan):
                return run(plan[done], 200_000)
            return DONE if "Still running" in request.last else run(step["serve"], 100)

        holon.model.script = model
        holon.start()
        async with Client.connect(holon.bus_url) as client:
            item = await watch.open_item(client, "main", "Build the site", holon.work)
            (ask,) = await eventually(client.asks.list)
        assert all(part in ask.text for part in ("main", step["install"], site.host))
        (kill or type(holon).kill_all)(holon)
        await asyncio.to_thread(holon.start)
        assert not site.requests and [one["id"] for one in holon.json("inbox")] == [ask.id]
        holon.cli("pause")
        holon.cli("approve", ask.id)
        (kill or type(holon).kill_all)(holon)
        await asyncio.to_thread(holon.start)
        holon.cli("resume")
        async with Client.connect(holon.bus_url) as client:
            await watch.item_in(client, item, "done")
            asks = {
                e.payload["ask"]["id"]
                for e in await watch.events(client, "main", "ask_changed")
                if e.payload["ask"]["approval"]
            }
    assert asks == {ask.id}
    shown = subprocess.check_output(["git", "-C", holon.work, "show", "HEAD:index.html"])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def page():
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/") as answer:
            return answer.read()

    assert await eventually(page) == shown == b"hello\n"
