"""The supervisor, with a real bus and small real processes as its roles."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from holon.domain.records import HolonError
from holon_bus.bus import Bus
from holon_bus.local.config_files import set_setting
from holon_bus.local.daemon_endpoint import local_endpoint
from holon_bus.local.home import Home
from holon_gateways.daemon import control, processes
from holon_gateways.daemon.log_file import read_log
from holon_gateways.daemon.options import DaemonOptions
from holon_gateways.daemon.processes import PidFile, ProcessId, restart_delay, write_pid_file
from holon_gateways.daemon.supervisor import is_healthy
from support.bus import BusProcess, server_binary
from support.needs import require

SMALL_ROLE = (sys.executable, "-I", "-S", str(Path(__file__).with_name("small_role.py")))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "ROLE_COMMAND", SMALL_ROLE)
    server_binary()
    monkeypatch.delenv("HOLON_BUS_URL", raising=False)
    monkeypatch.delenv("HOLON_CONTROL_TOKEN", raising=False)
    home = Home(tmp_path / 'Zoë\'s "home"')
    home.folder()
    yield home
    control.stop(home)


def start(home, say=print, **options):
    return control.start(home, DaemonOptions(**{"port": 0} | options), say)


def members(home):
    return {p.role: ProcessId.of(p.role, p.pid) for p in control.status(home).processes}


def until(condition):
    deadline = time.monotonic() + 20
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def reported(home, name):
    until((home.path / name).exists)
    return json.loads((home.path / name).read_text())


def running_in(home):
    processes = psutil.process_iter(["cwd"])
    return [p for p in processes if p.info["cwd"] == str(home.path.resolve())]


def test_it_starts_once_and_stops_the_roles_before_the_bus(home):
    status = start(home)
    running = members(home)
    assert list(running) == ["supervisor", "bus", "agent", "host", "gateway"]
    assert is_healthy(status.url)
    assert local_endpoint(home) == (status.url, home.secret("token"))
    assert "@" not in status.bus_url
    assert reported(home, "agent.up")["HOLON_HOME"] == str(home.path)

    said = []
    assert start(home, said.append) == status
    assert "already running" in said[0]
    with pytest.raises(HolonError, match="already running"):
        control.serve(home, DaemonOptions(port=0))

    assert control.stop(home)
    assert not any(member.is_alive() for member in running.values())
    assert reported(home, "agent.drained") == "INFO"
    assert control.status(home) == control.DaemonStatus(running=False)
    assert local_endpoint(home) is None
    assert not control.stop(home)
    assert any(line.endswith("host       hello \ufffd") for line in read_log(home, 500))


def test_starts_at_the_same_time_share_one_daemon(home):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, [home, home])
    assert first == second
    assert first.running


def test_a_child_that_dies_is_restarted_and_a_crash_loop_is_slowed(home):
    status = start(home)
    for role in ("bus", "agent", "gateway"):
        old = members(home)[role]
        old.send(signal.SIGKILL)
        until(lambda role=role, old=old: members(home).get(role, old).pid != old.pid)
    until(lambda: is_healthy(status.url))
    assert control.status(home).bus_url == status.bus_url

    (home.path / "host.fails").touch()
    members(home)["host"].send(signal.SIGKILL)
    until(lambda: any("restarting in 0.5 s" in line for line in read_log(home, 50)))
    (home.path / "host.up").unlink()
    (home.path / "host.fails").unlink()
    assert reported(home, "host.up")
    assert [restart_delay(n) for n in (0, 3, 4, 5, 100_000)] == [0, 0, 0.5, 1, 15]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_children_end_with_the_supervisor_but_commands_run_on(home, how):
    start(home)
    running = members(home)
    running["host"].send(signal.SIGUSR1)
    command = ProcessId.of("command", reported(home, "host.command"))
    try:
        running["supervisor"].send(how)
        assert all(member.ends_within(10) for member in running.values())
        assert local_endpoint(home) is None
        assert start(home).running
        assert command.is_alive()
    finally:
        command.send(signal.SIGKILL)


def test_a_new_start_clears_children_that_outlived_their_supervisor(home):
    status = start(home)
    running = members(home)
    tether = os.getpgid(running["bus"].pid)
    assert psutil.Process(tether).ppid() == running["supervisor"].pid
    os.kill(tether, signal.SIGKILL)
    running["supervisor"].send(signal.SIGKILL)
    assert running["supervisor"].ends_within(10)
    assert running["gateway"].is_alive()

    again = start(home, port=int(status.url.rpartition(":")[2]))
    assert (again.url, again.bus_url) == (status.url, status.bus_url)
    assert not any(member.is_alive() for member in running.values())


def test_a_process_that_only_has_the_same_pid_is_left_alone(home, tmp_path):
    with psutil.Popen(["sleep", "60"]) as stranger:
        try:
            stale = ProcessId(role="bus", pid=stranger.pid, started="an earlier start")
            home.folder("run")
            roster = PidFile(
                options=DaemonOptions(), bus_url="", supervisor=stale, children=(stale,)
            )
            write_pid_file(home, roster)
            assert not control.stop(home)
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_a_copy_of_a_running_home_leaves_the_original_alone(home, tmp_path):
    status = start(home)
    copy = Home(tmp_path / "copy")
    shutil.copytree(home.path / "run", copy.path / "run")
    assert not control.stop(copy)
    assert control.status(home) == status


def test_restart_keeps_the_options_and_secrets_stay_private(home):
    status = start(home, token="given-token")
    again = control.restart(home)
    assert again.url == status.url
    assert not set(again.processes) & set(status.processes)
    assert local_endpoint(home) == (status.url, "given-token")
    assert reported(home, "gateway.up")["HOLON_CONTROL_TOKEN"] == "given-token"
    assert "HOLON_CONTROL_TOKEN" not in reported(home, "host.up")
    shown = str([psutil.Process(p.pid).cmdline() for p in again.processes])
    assert "given-token" not in shown
    assert home.secret("bus/password") not in shown
    assert {file.stat().st_mode & 0o777 for file in home.path.glob("run/*.json")} == {0o600}

    (home.path / "config.json").write_text("{")
    with pytest.raises(HolonError, match=r"config\.json"):
        control.restart(home)
    assert control.status(home) == again


def test_an_outside_bus_replaces_the_embedded_one(home, tmp_path, monkeypatch):
    with BusProcess(Home(tmp_path / "elsewhere")) as bus:
        monkeypatch.setenv("HOLON_BUS_URL", bus.url)
        start(home)
        monkeypatch.delenv("HOLON_BUS_URL")
        status = control.restart(home)
        assert "bus" not in members(home)
        assert status.bus_url == "nats://" + bus.url.rpartition("@")[2]
        assert reported(home, "agent.up")["HOLON_BUS_URL"] == bus.url


def test_the_port_is_kept_and_requests_wait_while_the_gateway_is_down(home):
    address = "127.0.0.1", urlsplit(start(home).url).port
    (home.path / "gateway.fails").touch()
    gateway = members(home)["gateway"]
    gateway.send(signal.SIGKILL)
    assert gateway.ends_within(20)

    with pytest.raises(OSError, match="in use"):
        socket.create_server(address)
    with socket.create_connection(address, timeout=60) as client:
        client.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        (home.path / "gateway.fails").unlink()
        assert client.recv(12) == b"HTTP/1.0 200"

    control.stop(home)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_a_port_in_use_is_named(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(HolonError, match=f"Port {port} .* is in use"):
            start(home, port=port)
    until(lambda: not running_in(home))


def test_a_child_that_dies_during_start_up_is_quoted_and_nothing_is_left(home):
    (home.path / "host.fails").touch()
    with pytest.raises(HolonError, match=r"(?s)host .* status 1 .*host cannot go on"):
        start(home)
    assert not control.status(home).running
    until(lambda: not running_in(home))


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ("{", {}, r"config\.json"),
        ('{"bus": {"server_binary": "/no/such/server"}}', {}, "no such file"),
        ("{}", {"host": "0.0.0.0"}, "--access lan"),
        ("{}", {"token": ""}, "token is empty"),
        ("{}", {"token": "two words"}, "no spaces"),
        ("{}", {"port": 70_000}, "not a port"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(home, config, options, complaint):
    (home.path / "config.json").write_text(config)
    with pytest.raises(HolonError, match=complaint):
        start(home, **options)
    assert not (home.path / "run").exists()


def test_a_home_that_is_a_file_is_refused(home):
    (home.path / "file").touch()
    with pytest.raises(HolonError, match="file"):
        start(Home(home.path / "file"))


def test_a_server_that_was_replaced_by_an_older_one_is_not_restarted(home, tmp_path):
    async def create_streams(url):
        async with Bus.connect(url):
            pass

    require("current-nats")
    with BusProcess(home) as server:
        asyncio.run(create_streams(server.url))
    (link := tmp_path / "nats-server").symlink_to(server_binary())
    set_setting(home, "bus.server_binary", str(link))
    start(home)
    link.unlink()
    link.write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\necho "nats-server: v2.10.27"\n')
    link.chmod(0o755)
    members(home)["bus"].send(signal.SIGKILL)

    def refused_at():
        lines = (home.path / "logs" / "daemon.log").read_text().split("\n")[:-1]
        records = (json.loads(line) for line in lines if "2.10.27" in line)
        return [datetime.fromisoformat(record["time"]) for record in records]

    until(lambda: len(refused_at()) >= 5)
    first, *_, fifth = refused_at()[:5]
    assert (fifth - first).total_seconds() > 0.4  # The tries back off, and do not flood the log.
    assert set((tmp_path / "calls").read_text().split()) == {"--version"}
