"""The cache of commits is bounded by their size, and not by their number."""

from types import SimpleNamespace

import pytest

from holon.engine.events import Commit, InputRefused
from holon.engine.state import State
from holon_bus.bus import now
from holon_bus.store.journal import LoadedAgent
from holon_workers.agent import commit_cache


@pytest.mark.parametrize(
    ("characters", "read_again"), [(10, []), (300_000, [0, 1]), (2_000_000, [0, 1, 2, 3, 4])]
)
async def test_only_the_newest_commits_that_fit_are_kept(monkeypatch, characters, read_again):
    async def at_address(agent_id, address):
        read.append(address)
        return commits[address]

    monkeypatch.setattr(commit_cache, "CACHED_COMMIT_BYTES", 1_000_000)
    event = InputRefused(input_id="input", code="invalid", error="x" * characters)
    fields = {"agent_id": "main", "at": now(), "prev_brief": 0, "cursors": {}, "events": (event,)}
    commits, read = {n: Commit(id=str(n), prev=n, **fields) for n in range(5)}, []
    cache = commit_cache.CommitCache(
        SimpleNamespace(journal=SimpleNamespace(at_address=at_address))
    )
    for commit in commits.values():
        cache.remember(LoadedAgent(State(agent_id="main"), commit))
    assert await cache.commits("main", commits) == commits
    assert sorted(read) == read_again
