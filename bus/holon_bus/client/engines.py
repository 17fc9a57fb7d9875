"""Adds, lists, tests and removes engines, and chooses an agent's."""

import builtins
from collections.abc import Sequence

from holon.domain import engines
from holon.domain.agents import MAIN
from holon.domain.engines import PRESETS, Engine
from holon.domain.records import HolonError, Record
from holon.engine import inputs
from holon.engine.views import AgentView
from holon.protocol.engines import TryEngine
from holon.protocol.jobs import Read
from holon_bus.bus import Bus
from holon_bus.client.agents import Agents, recheck
from holon_bus.client.base import ClientPart, Name


class EngineView(Engine):
    built_in: bool
    """It is a preset, as Holon defines it."""
    agents: tuple[str, ...]
    """The agents whose turns it takes."""


class EngineTest(Record):
    name: str
    reply: str


async def _view(bus: Bus, engine: Engine) -> EngineView:
    views = (await bus.agents.all()).values()
    users = (
        v.identity.agent_id for v in views if v.engine == engine.name and v.status != "deleted"
    )
    is_preset = engine is PRESETS.get(engine.name)
    return EngineView(**dict(engine), built_in=is_preset, agents=tuple(sorted(users)))


class Engines(ClientPart):
    async def add(
        self,
        name: Name,
        command: Sequence[str] = (),
        *,
        preset: Name | None = None,
        env: dict[str, str] | None = None,
        allow_hosts: Sequence[str] = (),
        readable: Sequence[str] = (),
        writable: Sequence[str] = (),
        silence_seconds: float = 1800,
        replace: bool = False,
    ) -> EngineView:
        """Add an engine for all agents. It extends `preset`, or else the preset of its name.

        A name that was added before needs `replace`.
        """
        given = Engine(
            name=name,
            command=tuple(command),
            env=env or {},
            allow_hosts=tuple(allow_hosts),
            readable=tuple(readable),
            writable=tuple(writable),
            silence_seconds=silence_seconds,
        )
        engine = engines.checked(given, preset)

        def added(old: dict[str, Engine]) -> dict[str, Engine]:
            if old.get(engine.name, engine) != engine and not replace:
                hint = "Choose another name, or replace it (--replace)."
                raise HolonError("conflict", f"There is another engine named {engine.name}.", hint)
            return old | {engine.name: engine}

        await self._bus.change_engines(added)
        await recheck(self._bus, "parked")
        return await _view(self._bus, engine)

    async def remove(self, name: str) -> EngineView:
        """Remove an engine that no agent has. One with a preset's name becomes the preset again."""
        view = await _view(self._bus, await self._bus.engine(name))
        if view.built_in:
            raise HolonError("conflict", f"{view.name} is built in, and has not been changed.")
        if view.agents and view.name not in PRESETS:
            hint = f"Run `holon agent engine clear {view.agents[0]}` first."
            raise HolonError("conflict", f"{', '.join(view.agents)} would have no engine.", hint)
        await self._bus.change_engines(lambda old: {n: e for n, e in old.items() if n != view.name})
        await recheck(self._bus, "parked")
        return view

    async def test(self, name: str, agent_id: Name = MAIN) -> EngineTest:
        """Send an engine one small prompt, on this agent's host and in its sandbox.

        If no reply comes, the error says why.
        """
        engine = await self._bus.engine(name)
        state = await self._sender.state(await self._sender.agent_id(agent_id))
        assert state.agent is not None
        query = TryEngine(engine=engine)
        read = Read(agent_id=state.agent_id, query=query, confinement=state.confinement())
        outcome = await self._bus.ask_host(state.agent.host, read)
        if not outcome.ok:
            raise HolonError("conflict", outcome.text)
        return EngineTest(name=engine.name, reply=outcome.text)

    async def use(self, agent_id: str, engine: Name | None) -> AgentView:
        """Have an engine take an agent's turns, from its next run on. None is Holon's own loop."""
        name = None if engine is None else (await self._bus.engine(engine)).name
        agent_id = await self._sender.agent_id(agent_id)
        await self._sender.command(agent_id, inputs.SetEngine(engine=name))
        return await Agents(self._sender).status(agent_id)

    async def list(self) -> builtins.list[EngineView]:
        """List the engines that were added, and the presets."""
        known = PRESETS | (await self._bus.shared_config()).engines
        return [await _view(self._bus, known[name]) for name in sorted(known)]
