"""Which tasks stay whatever their age: those of open work, and those behind a report."""

from holon.events import WorkClosed
from holon.work import Report
from holon_bus.bus import Bus


async def reports(bus: Bus, agent_id: str) -> list[Report]:
    return [item.report for item in await bus.work_items.under(agent_id) if item.report]


class Evidence:
    """It remembers its answers, so each pass makes its own."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._tasks: dict[str, set[str]] = {}

    async def tasks(self, agent_id: str) -> set[str]:
        if agent_id not in self._tasks:
            # In this order, so that an item that closes meanwhile is seen one way or the other.
            loaded = await self._bus.journal.load(agent_id)
            latest = loaded.head.events if loaded.head else ()
            found = [e.item.report for e in latest if isinstance(e, WorkClosed) and e.item.report]
            found += await reports(self._bus, agent_id)
            ids = {id for report in found for id in (*report.task_ids, *report.still_running)}
            if loaded.state.exists:
                threads = loaded.state.threads.values()
                ids.update(loaded.state.tasks, *(thread.task_ids for thread in threads))
            self._tasks[agent_id] = ids
        return self._tasks[agent_id]
