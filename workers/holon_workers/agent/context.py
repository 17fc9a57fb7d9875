"""Gathering from the bus what a model request is made of."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from cachetools import LRUCache

from holon import conversation, tools
from holon.briefing import briefing
from holon.events import Commit, Opening, Shown
from holon.exchange import ModelInfo, Prompt
from holon.records import HolonError
from holon.rules.delivery import next_batch
from holon.settings import Settings
from holon.state import State
from holon_bus.bus import Bus, now
from holon_bus.journal import Loaded

CACHED_COMMITS = 5000
_READS_AT_ONCE = 32


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    shown: tuple[Shown, ...]
    opening: Opening | None
    """Set when this request is the one that opens the turn."""


class Context:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._system = resources.files("holon").joinpath("prompts/system.md").read_text("utf-8")
        self._commits: LRUCache[tuple[str, int], Commit] = LRUCache(CACHED_COMMITS)
        self._blobs: LRUCache[str, str] = LRUCache(200)
        self._blob_names: LRUCache[str, str] = LRUCache(200)

    def remember(self, loaded: Loaded) -> None:
        if loaded.head:
            self._commits[loaded.state.agent_id, loaded.head.prev] = loaded.head

    async def request(self, state: State, settings: Settings, limits: ModelInfo) -> Request:
        turn = state.turn
        assert turn is not None
        share = limits.window_tokens // 2  # in bytes, and so about a sixth of the window
        batch = next_batch(state.threads[turn.thread], share)
        shown = tuple(Shown(id=unread.id, address=unread.address) for unread in batch)
        home = state.threads.get(turn.home)
        history = home.history if home else turn.addresses
        commits = await self._load(state, history)
        past = conversation.rounds(history, commits)
        visible = [s for round_ in past for s in round_.replied.shown] + list(shown)
        commits |= await self._load(state, {s.address for s in visible})

        opening = next((r.replied.opening for r in past if r.address == turn.opened), None)
        new = None
        if opening is None:
            system = await self._store(self._system.replace("{agent_id}", state.agent_id))
            text = briefing(state, turn.thread, now(), {s.id for s in visible}, share)
            opening = new = Opening(system=system, briefing=text)
        entries = conversation.entries(past, commits, turn.opened)
        messages = (conversation.find_message(s, commits) for s in shown)
        entries += conversation.told(new.briefing if new else "", messages)
        prompt = Prompt(
            system=await self._text(opening.system),
            entries=tuple(entries),
            tools=tools.specs(settings),
        )
        return Request(prompt, shown, new)

    async def _load(self, state: State, addresses: Iterable[int]) -> dict[int, Commit]:
        cached = {address: self._commits.get((state.agent_id, address)) for address in addresses}
        found = {address: commit for address, commit in cached.items() if commit}
        missing = [address for address in cached if address not in found]
        for start in range(0, len(missing), _READS_AT_ONCE):
            group = missing[start : start + _READS_AT_ONCE]
            reads = (self._bus.journal.after(state.agent_id, address) for address in group)
            for address, entry in zip(group, await asyncio.gather(*reads), strict=True):
                if entry is None or entry.commit.prev != address:
                    raise HolonError("not_found", f"The journal lacks the commit after {address}.")
                found[address] = self._commits[state.agent_id, address] = entry.commit
        return found

    async def _store(self, text: str) -> str:
        if (name := self._blob_names.get(text)) is None:
            name = self._blob_names[text] = await self._bus.codec.put_blob(text.encode())
        self._blobs[name] = text
        return name

    async def _text(self, name: str) -> str:
        if (text := self._blobs.get(name)) is None:
            text = self._blobs[name] = (await self._bus.codec.get_blob(name)).decode()
        return text
