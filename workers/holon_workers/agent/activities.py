"""What a claim's holder does between commits: the model call, and tool calls' lookups."""

import asyncio
import contextlib
import logging

from holon.exchange import Failure
from holon.jobs import Outcome
from holon.lookups import AnyLookup, AskHost, RecallAgents, RecallModels, RecallTasks, RecallWork
from holon.rules.decide import HostAway, Result, Thought
from holon.rules.takeovers import runs_alone
from holon.state import State
from holon_bus.bus import Bus, HostAbsent, Live
from holon_bus.connection import Unreachable
from holon_bus.journal import Loaded
from holon_workers.agent import images, recall
from holon_workers.agent.context import Context
from holon_workers.agent.gate import Gate
from holon_workers.agent.models import Models

log = logging.getLogger(__name__)


class Activities:
    def __init__(self, bus: Bus, models: Models) -> None:
        self._bus, self._models = bus, models
        self._context = Context(bus)
        self.gate = Gate()

    async def perform(self, loaded: Loaded, lookup: AnyLookup | None) -> Result:
        """Never raises: whatever goes wrong is a result that the core knows how to report."""
        state = loaded.state
        self._context.remember(loaded)
        async with contextlib.nullcontext() if runs_alone(state) else self.gate.shared():
            while True:
                try:
                    return await (self._look_up(state, lookup) if lookup else self._think(state))
                except HostAbsent as error:
                    return HostAway(f"{error.error} Start its host worker.")
                except Unreachable:
                    await asyncio.sleep(0.5)
                except Exception as error:
                    log.exception("%s: a fault inside Holon", state.agent_id)
                    text = f"Holon failed: {error!r}. `holon daemon logs` has the details."
                    failed = Outcome(ok=False, text=text)
                    return failed if lookup else Failure(kind="rejected", text=text)

    async def _think(self, state: State) -> Thought | Failure:
        assert state.turn is not None
        assert state.claim is not None
        settings, model = await self._bus.settings(), state.model(state.turn.thread)
        parked = state.parked
        if parked and parked.fingerprint == self._models.fingerprint(settings, model):
            return Failure(kind="setup", text=parked.text, fingerprint=parked.fingerprint)
        limits = await self._models.describe(settings, model)
        request = await self._context.request(state, settings, limits)
        live = Live(
            kind="text", agent_id=state.agent_id, claim=state.claim.id, thread=state.turn.thread
        )

        async def on_text(text: str | None) -> None:
            await self._bus.show_live(live.but(text=text) if text else live.but(kind="discard"))

        reply = await self._models.complete(request.prompt, settings, model=model, on_text=on_text)
        if isinstance(reply, Failure):
            return reply if reply.kind == "setup" else reply.but(fingerprint="")
        return Thought(reply, request.shown, request.opening)

    async def _look_up(self, state: State, lookup: AnyLookup) -> Outcome:
        assert state.agent is not None
        match lookup:
            case AskHost(read=read):
                return await self._bus.ask_host(state.agent.host, read)
            case RecallWork():
                return await recall.work(self._bus, state, lookup)
            case RecallTasks():
                return await recall.tasks(self._bus, state, lookup)
            case RecallAgents() | RecallModels():
                raise NotImplementedError
            case _:
                return await images.perform(self._bus, self._models, state, lookup)
