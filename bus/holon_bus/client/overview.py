"""The top of long lists, with their lengths. Each takes one pass, and sorts only what it gives."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from holon.views import Activity, WorkView
from holon.work import Ask, Task
from holon_bus.client.sender import Sender
from holon_bus.client.tokens import GENERATED

T = TypeVar("T")


@dataclass(frozen=True)
class Top(Generic[T]):
    rows: list[T]
    total: int


class Overview:
    def __init__(self, sender: Sender) -> None:
        self._bus = sender.bus

    async def board(
        self, limit: int, skip: int = 0, *, agent_id: str = "", words: str = ""
    ) -> dict[Activity, Top[WorkView]]:
        """Latest change first. All `words` must be in an item's objective, id or resources."""
        columns: dict[Activity, list[WorkView]] = {name: [] for name in get_args(Activity)}
        wanted = words.casefold().split()
        for item in (await self._bus.work_items.all()).values():
            if agent_id in ("", item.agent_id) and (not wanted or _mentions(item, wanted)):
                columns[item.activity].append(item)
        return {name: _top(items, _changed, limit, skip) for name, items in columns.items()}

    async def reports(self, limit: int) -> list[WorkView]:
        """The latest completed items, but for private children's, which go to their parents."""
        private = {id for id, a in (await self._bus.agents.all()).items() if a.identity.parent}
        items = (await self._bus.work_items.all()).values()
        done = (i for i in items if i.state == "completed" and i.agent_id not in private)
        return _top(done, _changed, limit).rows

    async def asks(self, limit: int, agent_id: str = "") -> Top[Ask]:
        """The open ones, those that have waited longest first."""
        asks = (await self._bus.asks.all()).values()
        found = (a for a in asks if a.status == "open" and agent_id in ("", a.agent_id))
        return _top(found, lambda ask: -ask.created_at.timestamp(), limit)

    async def tasks(self, keep: Callable[[Task], bool], limit: int, skip: int = 0) -> Top[Task]:
        """Those that still run, and then the newest."""
        tasks = filter(keep, (await self._bus.tasks.all()).values())
        return _top(tasks, lambda task: (task.ended_at is None, task.created_at), limit, skip)

    async def items(self, owned: Iterable[tuple[str, str | None]]) -> dict[str, WorkView]:
        """By id, given as pairs of an agent and an item."""
        items = await self._bus.work_items.all()
        found = (items.get(f"{agent_id}.{id}") for agent_id, id in owned)
        return {item.id: item for item in found if item}


def _top(rows: Iterable[T], key: Callable[[T], Any], limit: int, skip: int = 0) -> Top[T]:
    # Records come oldest first, which is a heap's worst order.
    newest_first = list(rows)[::-1]
    return Top(heapq.nlargest(skip + limit, newest_first, key)[skip:], len(newest_first))


def _changed(item: WorkView) -> Any:
    return item.wait.since if item.wait else item.updated_at


def _mentions(item: WorkView, words: list[str]) -> bool:
    text = " ".join((item.objective, item.id, *item.follows)).casefold()
    # Or a viewer could guess a secret in an objective, a digit at a time.
    text = GENERATED.sub(b"", text.encode(errors="replace")).decode()
    return all(word in text for word in words)
