"""Lists, sets and cancels an agent's timers."""

import builtins

from holon.domain.records import HolonError
from holon.domain.work import Timer
from holon.engine import inputs
from holon.engine.rules.timers import first_fire, zone_named
from holon_bus.bus import now
from holon_bus.client.base import ClientPart, Cursor, Limit
from holon_bus.local.time_zone import local_zone_name


class Timers(ClientPart):
    async def list(
        self, agent_id: str | None = None, *, limit: Limit = 100, cursor: Cursor = None
    ) -> builtins.list[Timer]:
        """List timers, newest first."""
        return await self._sender.page(self._bus.timers, agent_id, limit, cursor)

    async def get(self, id: str, agent_id: str | None = None) -> Timer:
        """Return a timer by its id or a unique prefix."""
        return await self._sender.find(self._bus.timers, "timer", id, agent_id)

    async def create(
        self,
        agent_id: str,
        summary: str,
        schedule: inputs.Schedule,
        *,
        work_item_id: str | None = None,
        open_work_item: bool = False,
    ) -> Timer:
        """Set a timer, by default in this machine's zone. A time in the past is refused."""
        agent_id, asked_at = await self._sender.agent_id(agent_id), now()
        if (first := first_fire(schedule, asked_at)) < asked_at:
            zone = zone_named(schedule.timezone)
            text = f"{first.astimezone(zone):%Y-%m-%d %H:%M:%S} {zone.key} is in the past."
            raise HolonError("invalid", text, "Give a later time.")
        schedule = schedule.but(timezone=schedule.timezone or local_zone_name())
        if work_item_id:
            work_item_id = (await self._sender.open_item(work_item_id, agent_id)).id
        command = inputs.SetTimer(
            summary=summary,
            schedule=schedule.but(at=first) if schedule.at else schedule,
            work_item_id=work_item_id,
            open_work_item=open_work_item,
        )
        return await self.get(await self._sender.command(agent_id, command), agent_id)

    async def cancel(self, id: str, agent_id: str | None = None) -> Timer:
        """Cancel a timer."""
        timer = await self.get(id, agent_id)
        await self._sender.command(timer.agent_id, inputs.CancelTimerCommand(timer_id=timer.id))
        return await self.get(timer.id, timer.agent_id)
