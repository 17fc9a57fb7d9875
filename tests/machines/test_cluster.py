"""Streams on a real cluster of three servers."""

import asyncio

import pytest

from holon_bus import layout
from holon_bus.bus import Bus
from holon_bus.setup import stream_configs
from support.cluster import Cluster
from support.waiting import eventually

pytestmark = pytest.mark.long


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path / "cluster") as started:
        yield started


async def replicas_after_joining(url):
    async with Bus.connect(url) as bus:
        infos = [await bus.connection.api(f"STREAM.INFO.{name}") for name in stream_configs()]
    return {info["config"]["num_replicas"] for info in infos}


async def test_workers_that_join_during_the_first_election_make_three_replicas(cluster):
    joined = await asyncio.gather(*(replicas_after_joining(node.url) for node in cluster.nodes))
    assert joined == [{3}] * 3


async def test_single_replicas_are_raised_and_then_outlive_their_server(cluster, monkeypatch):
    monkeypatch.setenv("HOLON_BUS_REPLICAS", "1")
    async with Bus.connect(cluster.url) as bus:
        await bus.connection.append(layout.journal("a"), b"kept")
    assert await replicas_after_joining(cluster.url) == {1}
    first = cluster.leader(layout.JOURNAL)
    monkeypatch.delenv("HOLON_BUS_REPLICAS")
    assert await replicas_after_joining(cluster.url) == {3}

    async with Bus.connect(cluster.url) as bus:

        async def copied():
            info = await bus.connection.api(f"STREAM.INFO.{layout.JOURNAL}")
            peers = info["cluster"].get("replicas", ())
            return [peer["current"] and not peer.get("lag") for peer in peers] == [True, True]

        await bus.connection.append(layout.journal("b"), b"later")
        await eventually(copied)
    first.kill()
    async with Bus.connect(cluster.url) as bus:
        assert (await bus.connection.last(layout.JOURNAL, layout.journal("a"))).data == b"kept"
