"""Model calls that see or make an image for a tool call."""

from holon.images import Lookups
from holon.jobs import Outcome
from holon.state import State
from holon_bus.bus import Bus
from holon_workers.agent.models import Models


async def perform(bus: Bus, models: Models, state: State, lookup: Lookups) -> Outcome:
    raise NotImplementedError
