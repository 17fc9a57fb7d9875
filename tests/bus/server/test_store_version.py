"""Which server may open a store, and the backup that comes before a newer one or a newer format."""

import asyncio
import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from holon.config.settings import Settings
from holon.domain.records import HolonError
from holon.engine.views import agent_view
from holon_bus.backup import rotation
from holon_bus.backup.archive import open_archive
from holon_bus.backup.untouched import connect_untouched
from holon_bus.bus import Bus
from holon_bus.local.backup_folder import backups_in
from holon_bus.local.config_files import set_setting
from holon_bus.local.home import Home
from holon_bus.server.embedded_config import prepare_server
from holon_bus.server.nats_binary import server_version
from holon_bus.server.store_version import SERIES_FILE, STORE, format_of, series_of
from holon_bus.store import disk_guard
from holon_bus.store.stream_setup import stream_configs
from holon_bus.transport import layout
from holon_bus.transport.sequence_repair import refuse_faulty_cluster
from holon_gateways.daemon import before_upgrade, upgrade_backup
from release.test_mid_turn_home import FILE as FORMAT_1_HOME
from support.bus import (
    BusProcess,
    OutsideBus,
    old_server_binary,
    server_binary,
)
from support.cluster import Cluster
from support.desk import Desk
from support.needs import require


def reporting(tmp_path, version):
    (path := tmp_path / version).write_text(f"#!/bin/sh\necho 'nats-server: v{version}'\n")
    path.chmod(0o755)
    return path


def with_store(home, **metadata):
    folder = home.folder(STORE, "HOLON", "streams", layout.JOURNAL)
    (folder / "meta.inf").write_text(json.dumps({"metadata": metadata}))


def test_a_series_that_is_known_or_guessed_decides_whether_a_backup_is_due(tmp_path):
    home, current = Home(tmp_path / "home"), reporting(tmp_path, "2.15.1")
    assert series_of(home) == () and not before_upgrade.is_due(home, current)
    with_store(home, holon_format="2")
    assert series_of(home) == (2, 10) and before_upgrade.is_due(home, current)
    with_store(home, holon_format="2", **{"_nats.req.level": "0"})
    assert series_of(home) == (2, 11)
    (home.path / SERIES_FILE).write_text("2.15\n")
    assert not before_upgrade.is_due(home, current)
    with_store(home, holon_format="1")
    assert before_upgrade.is_due(home, current)


def test_an_earlier_series_is_never_started_on_a_later_ones_store(tmp_path):
    home = Home(tmp_path / "home")
    prepare_server(home, reporting(tmp_path, "2.15.1"))
    with_store(home)
    prepare_server(home, reporting(tmp_path, "2.15.0"))
    with pytest.raises(HolonError, match=r"2\.15 .*2\.14\.5") as refusal:
        prepare_server(home, reporting(tmp_path, "2.14.5"))
    assert refusal.value.code == "conflict" and series_of(home) == (2, 15)


async def contents(home, binary):
    """Return each stream's end and messages, and where its consumers are, without writing."""
    found = {}
    with BusProcess(home, binary) as server:
        async with connect_untouched(server.url) as bus:
            connection = bus.connection
            for name in (await connection.api("STREAM.NAMES"))["streams"]:
                # Entries of the others expire, and the repair may note a floor.
                if "max_age" not in stream_configs()[name] and name != "KV_retention":
                    consumers = (await connection.api(f"CONSUMER.LIST.{name}"))["consumers"] or ()
                    acked = {one["name"]: one["ack_floor"]["consumer_seq"] for one in consumers}
                    stored = [(m.seq, m.subject, m.data) for m in await connection.scan(name, ">")]
                    found[name] = await connection.end(name), stored, acked
    return found


@pytest.mark.long
async def test_the_first_releases_store_is_backed_up_as_it_is_and_opens_whole(tmp_path):
    require("current-nats")
    with tarfile.open(FORMAT_1_HOME) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(tmp_path)
    home = Home(tmp_path / "holon")
    before = await contents(home, old_server_binary())
    (home.path / SERIES_FILE).write_text("2.10\n")

    await asyncio.to_thread(before_upgrade.prepare, home, server_binary(), print)
    assert (format_of(home), series_of(home)) == (1, (2, 10))
    (made,) = backups_in(home.path / "backups")
    with open_archive(Path(made.file)) as archive:
        assert (made.reason, archive.manifest.record_format) == ("upgrade", 1)
        assert archive.manifest.hosts.keys() == {"local"} and len(archive.manifest.agents) > 1
        for name, (end, stored, _) in before.items():
            assert archive.manifest.streams[name].last_seq == end
            assert [(m.seq, m.subject, m.data) for m in archive.messages(name)] == stored
    assert await contents(home, server_binary()) == before
    assert series_of(home) == server_version(server_binary())[:2]


@pytest.mark.long
async def test_no_upgrade_goes_on_without_its_backup_unless_backups_are_off(tmp_path):
    require("current-nats")
    home = Home(tmp_path / "home")
    with BusProcess(home, old_server_binary()) as server:
        async with Bus.connect(server.url):
            pass
    (tmp_path / "file").touch()
    set_setting(home, "backup.folder", str(tmp_path / "file"))
    with pytest.raises(HolonError, match=r"backup\.enabled"):
        await asyncio.to_thread(before_upgrade.prepare, home, server_binary(), print)
    assert series_of(home) == (2, 10)
    set_setting(home, "backup.enabled", False)
    await asyncio.to_thread(before_upgrade.prepare, home, server_binary(), print)


@pytest.mark.long
async def test_neither_an_absent_host_nor_a_tight_disk_holds_up_an_upgrade(tmp_path, monkeypatch):
    home = Home(tmp_path / "home")
    with BusProcess(home) as server:
        async with Bus.connect(server.url) as bus:
            for agent_id, host in (("main", "local"), ("far", "never-ran")):
                view = agent_view(Desk().state)
                identity = view.identity.but(agent_id=agent_id, host=host)
                await bus.agents.put(agent_id, view.but(identity=identity))
    usage = shutil.disk_usage(home.path)
    tight = usage._replace(free=2 * disk_guard.floor(usage.total, Settings().storage))
    monkeypatch.setattr(rotation, "shutil", SimpleNamespace(disk_usage=lambda _: tight))

    await asyncio.to_thread(upgrade_backup.take, home, server_binary(), print)
    (made,) = backups_in(home.path / "backups")
    with open_archive(Path(made.file)) as archive:
        manifest = archive.manifest
    assert (list(manifest.hosts), manifest.hosts_left_out) == (["local"], ("never-ran",))


@pytest.mark.long
async def test_a_cluster_that_can_reuse_sequences_is_refused_untouched(tmp_path):
    with Cluster(tmp_path, old_server_binary()) as cluster:
        with pytest.raises(HolonError, match=r"cluster of nats-server 2\.10\.27.*2\.14\.0"):
            async with Bus.connect(cluster.url):
                pass
        async with connect_untouched(cluster.url) as bus:
            assert layout.JOURNAL not in (
                (await bus.connection.api("STREAM.NAMES"))["streams"] or ()
            )


async def test_an_old_single_server_that_only_calls_itself_a_cluster_is_accepted(tmp_path):
    with OutsideBus(tmp_path, binary=old_server_binary()) as server:
        async with Bus.connect(server.url) as bus:
            bus.connection.nats._server_info["cluster"] = "leaf"  # As one with leaf nodes does.
            await refuse_faulty_cluster(bus.connection)
            assert bus.connection.in_cluster
