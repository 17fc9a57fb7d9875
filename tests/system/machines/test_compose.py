"""compose.yaml: as plain processes, and in containers where there is an engine."""

import asyncio
import re
import secrets
import shutil
import subprocess

import httpx
import pytest

from holon_bus.bus import Bus
from holon_bus.server import suppliers
from holon_bus.server.embedded_config import free_port
from holon_bus.transport import layout
from support.compose import ROOT, Compose, load
from support.needs import require
from support.scripted_model import call, say
from support.waiting import eventually


@pytest.fixture
def variables(tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    return {
        "HOLON_BUS_PASSWORD": secrets.token_hex(16),
        "HOLON_CONTROL_TOKEN": secrets.token_hex(16),
        "HOLON_WORKSPACE": str(workspace),
    }


def api(port, variables):
    bearer = {"Authorization": f"Bearer {variables['HOLON_CONTROL_TOKEN']}"}
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/api", headers=bearer, timeout=90)


def test_nothing_starts_without_its_secrets(variables):
    assert load(variables)["services"]
    for missing in variables:
        with pytest.raises(KeyError, match=missing):
            load(variables | {missing: ""})


def test_the_image_has_the_pinned_server():
    assert f"FROM nats:{suppliers.VERSION[1:]}-" in (ROOT / "Dockerfile").read_text()


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("profile", ["", "cluster"])
async def test_the_layout_works_as_plain_processes(tmp_path, unstarted, variables, profile):
    if profile:
        require("current-nats")

    def script(request):
        if order := re.search(r"Run (\w+)", request.last):
            return call("ExecCommand", cmd=f"echo {order[1]} | tee -a started; echo ended")
        return say(f"Ran {request.calls[-1][1]['cmd'].split()[1]}.")

    async def run(name, text=""):
        async def accepted():
            prompt, key = {"text": f"Run {name} {text}"}, {"Idempotency-Key": name}
            reply = await http.post("/control/agents/main/prompt", json=prompt, headers=key)
            assert reply.status_code in (200, 202, 503), reply.text
            return reply.is_success

        async def answered():
            return f"Ran {name}." in (await http.get("/agents/main/briefs")).text

        await eventually(accepted)
        await eventually(answered)

    unstarted.model.script = script
    variables |= {"COMPOSE_PROFILES": profile, "HOLON_AGENT_WORKERS": "1" if profile else ""}
    compose = Compose(tmp_path / "compose", unstarted.env, **variables)
    shutil.copy(unstarted.home.path / "config.json", compose["gateway"].data)
    async with compose, api(compose.ports["gateway", "7878"], variables) as http:
        await run("first")
        names = ["first"]
        for stream in (layout.JOURNAL, layout.INBOX) if profile else ():
            login = f"holon:{variables['HOLON_BUS_PASSWORD']}"
            async with Bus.connect(
                f"nats://{login}@127.0.0.1:{compose.ports['nats', '4222']}"
            ) as bus:
                info = await bus.connection.api(f"STREAM.INFO.{stream}")
            assert info["config"]["num_replicas"] == 3
            (leader := compose[info["cluster"]["leader"]]).kill()
            names.append(stream)
            await run(stream, "large " * 50_000 * (stream == layout.INBOX))
            leader.start()
            await leader.healthy()
        assert (compose["host"].data / "agents/main/started").read_text().split() == names
        workers = [c for c in compose.containers if not c.name.startswith("nats")]
        for container in workers:
            container.process.terminate()
        for container in workers:
            assert await asyncio.to_thread(container.process.wait, 30) == 0, container.log
            assert not container.is_healthy()


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_commands_cannot_get_the_bus_password(tmp_path, unstarted, variables):
    compose = Compose(tmp_path / "compose", unstarted.env, **variables, HOLON_AGENT_WORKERS="1")
    shutil.copy(unstarted.home.path / "config.json", compose["gateway"].data)
    secret = tmp_path / "compose/host.0/run/secrets/bus-password"
    assert secret.read_text() == variables["HOLON_BUS_PASSWORD"]
    loot = compose["host"].data / "agents/main/loot"

    def script(request):
        worker, port = f"/proc/{compose['host'].process.pid}", compose.ports["nats", "4222"]
        # Into a file, since the output that the model sees is masked.
        cmd = (
            f"exec > loot; env; cat {secret} {worker}/environ {worker}/root{secret};"
            f"head -c 9 {worker}/maps; head -1 < /dev/tcp/127.0.0.1/{port}; echo ended"
        )
        return say("Done.") if request.calls else call("ExecCommand", cmd=cmd)

    unstarted.model.script = script
    async with compose, api(compose.ports["gateway", "7878"], variables) as http:
        (await http.post("/control/agents/main/prompt", json={"text": "Look"})).raise_for_status()
        await eventually(lambda: loot.exists() and loot.read_text().endswith("ended\n"))
        assert (await http.get("/hosts/local/sandbox")).json()["tool"] == "Landlock"
    found = loot.read_text()
    assert "PATH=" in found
    assert not [one for one in (secret.read_text(), "HOLON_BUS", "server_id") if one in found]


@pytest.mark.docker
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("profile", ["", "cluster"])
async def test_the_layout_works_in_containers(tmp_path, monkeypatch, variables, profile):
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        pytest.skip("No Docker engine runs here.")
    from testcontainers.compose import DockerCompose

    port, workspace = free_port("127.0.0.1"), tmp_path / "workspace"
    workspace.chmod(0o777)
    variables |= {"COMPOSE_PROFILES": profile, "HOLON_LISTEN": f"127.0.0.1:{port}"}
    # A project of its own, since its volumes are removed at the end.
    variables |= {"COMPOSE_PROJECT_NAME": f"holon-test-{secrets.token_hex(4)}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with DockerCompose(ROOT, compose_file_name="compose.yaml", build=True, wait=True):
        async with api(port, variables) as http:
            task = {"summary": "Write", "cmd": "id -u > /workspace/uid"}
            (await http.post("/control/agents/main/tasks", json=task)).raise_for_status()
        uid = workspace / "uid"
        assert await eventually(lambda: uid.exists() and uid.read_text().strip()) != "0"
