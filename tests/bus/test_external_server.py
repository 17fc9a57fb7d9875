"""An external server: unsuitable ones, data of a newer format, ownership, leases and key files."""

import asyncio
import json
import re

import nats.errors
import pytest

from holon.config.settings import Settings
from holon.domain.records import HolonError
from holon_bus.bus import Bus
from holon_bus.leader_election import run_as_leader
from holon_bus.local import model_providers
from holon_bus.local.config_files import set_setting
from holon_bus.local.env_secrets import make_secret_paths_absolute
from holon_bus.local.home import Home
from holon_bus.local.known_secrets import Secrets
from holon_bus.store import stream_setup
from holon_bus.store.record_format import FORMAT
from holon_bus.transport import layout
from holon_bus.transport.connection import Connection, Unreachable
from holon_gateways.http.settings_publisher import SettingsPublisher
from support.bus import OutsideBus
from support.waiting import eventually


@pytest.fixture
async def bus(tmp_path):
    with OutsideBus(tmp_path / "bus") as server:
        async with Bus.connect(server.url) as connected:
            connected.url = server.url
            yield connected


async def refusal(url):
    with pytest.raises(HolonError) as caught:
        async with Bus.connect(url):
            pass
    return str(caught.value)


async def change(connection: Connection, stream, **changes):
    config = (await connection.api(f"STREAM.INFO.{stream}"))["config"]
    await connection.api(f"STREAM.UPDATE.{stream}", **config | changes)


async def test_a_newer_store_is_refused_untouched_and_an_older_one_is_updated(bus):
    async def configs():
        streams = (await bus.connection.api("STREAM.LIST"))["streams"]
        return {stream["config"]["name"]: stream["config"] for stream in streams}

    await bus.connection.api("STREAM.DELETE.KV_tokens")
    await change(bus.connection, layout.INBOX, max_msgs_per_subject=5, description="Ours")
    await change(bus.connection, layout.NEWS, metadata={"holon_format": str(FORMAT + 1)})
    before = await configs()
    assert re.search(rf"format '{FORMAT + 1}'.* {FORMAT}\b", await refusal(bus.url))
    assert await configs() == before

    await change(bus.connection, layout.NEWS, metadata={})
    async with Bus.connect(bus.url):
        after = await configs()
    assert {config["metadata"]["holon_format"] for config in after.values()} == {str(FORMAT)}
    assert after[layout.INBOX]["max_msgs_per_subject"] == layout.INBOX_CAPACITY
    assert after[layout.INBOX]["description"] == "Ours" and "KV_tokens" in after


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_payload": 65_536}, "max_payload of 65536 bytes"),
        ({"jetstream": {"enabled": False}}, "-js"),
        ({"accounts": {"A": {"users": [{"user": "a"}]}}, "no_auth_user": "a"}, "enable JetStream"),
    ],
)
async def test_an_unsuitable_server_is_refused_with_the_cause(tmp_path, settings, cause):
    with OutsideBus(tmp_path / "bus", **settings) as server:
        assert cause in await refusal(server.url)


async def test_a_server_that_stalls_at_a_start_is_waited_for_and_not_blamed(bus, monkeypatch):
    async def request(*args, **more):
        if stalls:
            raise stalls.pop()
        return await real(*args, **more)

    await bus.connection.api("STREAM.DELETE.KV_tokens")
    real, stalls = bus.connection.nats.request, [nats.errors.TimeoutError()]
    monkeypatch.setattr(bus.connection.nats, "request", request)
    await stream_setup.set_up(bus.connection)
    assert not stalls and await bus.connection.end("KV_tokens") == 0

    monkeypatch.setattr(stream_setup, "ELECTION_SECONDS", 0)
    stalls.append(nats.errors.TimeoutError())
    with pytest.raises(Unreachable):
        await stream_setup.set_up(bus.connection)


async def test_a_server_that_is_too_old_is_named():
    async def greet(reader, writer):
        writer.write(b"INFO %s\r\n" % json.dumps({"version": "2.10.26"}).encode())
        while line := await reader.readline():
            writer.write(b"PONG\r\n" if line.startswith(b"PING") else b"")
        writer.close()
        ended.set()

    ended = asyncio.Event()
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        said = await refusal(f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await ended.wait()
    assert "2.10.26" in said and "2.10.27" in said


async def test_one_home_publishes_the_settings(bus, tmp_path, monkeypatch):
    async def model_after_start(name, model=None):
        home = Home(tmp_path / name)
        if model:
            set_setting(home, "model.default", model)
        await (watch := SettingsPublisher(bus, home)).sync()
        return (await bus.settings()).model.default, watch.problem

    monkeypatch.delenv("HOLON_MODEL", raising=False)
    assert await model_after_start("empty") == (None, None)
    assert await model_after_start("first", "a/1") == ("a/1", None)
    assert await model_after_start("empty") == ("a/1", None)
    model, problem = await model_after_start("second", "b/1")
    assert model == "a/1" and f"come from {tmp_path / 'first'} on" in problem
    assert await model_after_start("first", "a/2") == ("a/2", None)
    monkeypatch.setenv("HOLON_TAKE_OVER", "1")
    assert await model_after_start("second") == ("b/1", None)


async def test_one_leader_runs_a_duty_and_another_takes_over(bus, monkeypatch):
    monkeypatch.setattr("holon_bus.leader_election.POLL_SECONDS", 0.01)
    started = []

    def stand_by(name):
        async def loop(_):
            started.append(name)
            await asyncio.Event().wait()

        return asyncio.create_task(run_as_leader(bus, "test", loop))

    first = stand_by("first")
    await eventually(lambda: started)
    asked = []

    async def heard(message):
        asked.append(message)

    async with bus.connection.listen("holon.leases.*", heard):
        second = stand_by("second")
        await eventually(lambda: len(asked) > 2)
    assert started == ["first"]
    first.cancel()
    await eventually(lambda: started == ["first", "second"])
    second.cancel()
    await asyncio.wait([first, second])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_provider_key_comes_from_a_file_at_a_relative_path(tmp_path, monkeypatch, encoding):
    def key():
        return model_providers.endpoint(home, Settings(), "openai").key.secret

    home, file = Home(tmp_path / "home"), tmp_path / "key"
    file.write_text("sk-first-0123456789\r\n", encoding)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY_FILE", "key")
    make_secret_paths_absolute()
    monkeypatch.chdir(home.folder())
    assert key() == "sk-first-0123456789"
    assert "sk-first" not in Secrets(home).mask(f"It is {key()}.")
    file.write_text("sk-second")
    assert key() == "sk-second"
    file.unlink()
    with pytest.raises(HolonError, match=r"read.*OPENAI_API_KEY_FILE"):
        key()
