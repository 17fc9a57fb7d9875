"""Agents: making and steering them, and speaking to them."""

import builtins
import contextlib
import uuid
from collections.abc import Sequence
from typing import Literal

from holon import inputs
from holon.agents import DEFAULT_HOST, valid_name
from holon.messages import Attachment, Origin, Priority, RunOptions
from holon.records import HolonError, Record
from holon.views import AgentView, RunStatus, WorkView, agent_view, run_status, serves, work_view
from holon.work import Ask, Task, Timer
from holon_bus import layout
from holon_bus.bus import now
from holon_bus.client.history import History
from holon_bus.client.sender import Queued, Sender
from holon_bus.client.work import Work


class AgentState(AgentView):
    """An agent with all that is open."""

    work_items: tuple[WorkView, ...]
    tasks: tuple[Task, ...]
    timers: tuple[Timer, ...]
    asks: tuple[Ask, ...]


class Run(Record):
    agent_id: str
    final_status: RunStatus
    final_text: str
    ask_id: str | None = None
    """What to answer for the work to go on."""
    work_item_id: str | None = None


class Agents:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bus = sender, sender.bus

    async def list(self, limit: int = 1000, cursor: str | None = None) -> builtins.list[AgentView]:
        """By id. The cursor is the last id of the page before."""
        views = await self._bus.agents.all()
        ids = sorted(i for i in views if views[i].status != "deleted" and i > (cursor or ""))
        page = [views[i] for i in ids[:limit]]
        default = (await self._bus.settings()).model.default
        return [view.but(model=view.model_override or default) for view in page]

    async def status(self, agent_id: str) -> AgentView:
        return await self._with_model(await self._sender.agent(agent_id))

    async def state(self, agent_id: str) -> AgentState:
        state = (await self._bus.journal.load(await self._sender.agent_id(agent_id))).state
        return AgentState(
            **dict(await self._with_model(agent_view(state))),
            work_items=tuple(work_view(state, item) for item in state.items.values()),
            tasks=tuple(state.tasks.values()),
            timers=tuple(state.timers.values()),
            asks=tuple(state.asks.values()),
        )

    async def create(
        self, agent_id: str, *, host: str = DEFAULT_HOST, temporary: bool = False
    ) -> AgentView:
        agent_id = valid_name(agent_id)
        command = inputs.CreateAgent(host=valid_name(host, "host name"), temporary=temporary)
        return await self._command(agent_id, command, check=False)

    async def ensure(self, agent_id: str) -> None:
        try:
            await self._sender.agent(agent_id)
        except HolonError:
            try:
                await self.create(agent_id)
            except HolonError as error:
                if error.code != "conflict":
                    raise

    async def control(
        self, agent_id: str, action: Literal["start", "stop", "abort", "delete"]
    ) -> AgentView:
        return await self._command(agent_id, inputs.Control(action=action))

    async def set_model(self, agent_id: str, model: str | None) -> AgentView:
        return await self._command(agent_id, inputs.SetModel(model=model))

    async def attach_workspace(self, agent_id: str, path: str) -> AgentView:
        """The directory also becomes the agent's active workspace."""
        path = await self._sender.directory(agent_id, path)
        return await self._command(agent_id, inputs.UseWorkspace(path=path))

    async def exit_workspace(self, agent_id: str) -> AgentView:
        return await self._command(agent_id, inputs.UseWorkspace(path=None))

    async def detach_workspace(self, agent_id: str, id_or_path: str) -> AgentView:
        if id_or_path.startswith(("/", "~")):
            with contextlib.suppress(HolonError):  # It may have been deleted since.
                id_or_path = await self._sender.directory(agent_id, id_or_path)
        return await self._command(agent_id, inputs.DropWorkspace(workspace=id_or_path))

    async def prompt(
        self,
        agent_id: str,
        text: str,
        *,
        work_item_id: str | None = None,
        priority: Priority = "normal",
        attachments: Sequence[Attachment] = (),
        run: RunOptions | None = None,
    ) -> Queued:
        """Speak as the operator. With `run`, the message's id names the run for `Agents.run`."""
        agent_id = await self._sender.agent_id(agent_id)
        if work_item_id:
            work_item_id = (await Work(self._sender).get_open(work_item_id, agent_id)).id
        if run and run.workspace:
            run = run.but(workspace=await self._sender.directory(agent_id, run.workspace))
        say = inputs.Say(
            text=text,
            work_item_id=work_item_id,
            priority=priority,
            attachments=tuple(attachments),
            run=run,
        )
        return await self._sender.say(agent_id, say)

    async def enqueue(
        self, agent_id: str, text: str, *, priority: Priority = "normal", source: str = ""
    ) -> Queued:
        """Pass on an integration's message, which never has an operator's authority."""
        if priority == "interject":
            raise HolonError("forbidden", "Only an operator's prompt may interject.")
        origin = Origin(kind="integration", name=source[:200])
        say = inputs.Say(text=text, priority=priority)
        return await self._sender.say(await self._sender.agent_id(agent_id), say, origin)

    async def recheck_parked(self) -> None:
        """Have parked agents look again now, because settings or keys changed."""
        for agent_id, view in builtins.list((await self._bus.agents.all()).items()):
            if view.status == "parked":
                origin, body = Origin(kind="runtime"), inputs.Recheck()
                given = inputs.Input(
                    id=uuid.uuid4().hex, created_at=now(), origin=origin, body=body
                )
                await self._bus.send(agent_id, given)

    async def run(self, agent_id: str, message_id: str) -> Run:
        """How the work stands that a prompt with `run` started."""
        agent_id = await self._sender.agent_id(agent_id, or_deleted=True)
        # Input leaves the inbox only after its commit, so the inbox must be looked at first.
        queued = await self._bus.connection.last(layout.INBOX, layout.lane(agent_id, "operator"))
        state = (await self._bus.journal.load(agent_id)).state
        admitted = queued is None or state.covers("operator", queued.seq)
        status = run_status(state, message_id) if admitted else "running"
        if status == "running":
            return Run(agent_id=agent_id, final_status=status, final_text="")
        threads = [t for t in state.threads.values() if serves(t, message_id)]
        asks = [a for a in state.asks.values() if any(a.thread == t.id for t in threads)]
        briefs = await History(self._sender).briefs(agent_id, limit=50)
        texts = [brief.text for brief in briefs if brief.run_id == message_id][:1]
        if status != "completed":
            waits = [f"Waiting for: {t.wait.reason}" for t in threads if t.wait]
            parked = [state.parked.text] if state.parked else []
            texts = parked or [ask.text for ask in asks] or [*texts, *waits]
        return Run(
            agent_id=agent_id,
            final_status=status,
            final_text="\n\n".join(texts),
            ask_id=asks[0].id if asks else None,
            work_item_id=next((t.id for t in threads if t.id in state.items), None),
        )

    async def _command(self, agent_id: str, command: inputs.Body, check: bool = True) -> AgentView:
        agent_id = await self._sender.agent_id(agent_id) if check else agent_id
        await self._sender.command(agent_id, command)
        return await self._with_model(await self._sender.agent(agent_id, or_deleted=True))

    async def _with_model(self, view: AgentView) -> AgentView:
        return view.but(model=view.model_override or (await self._bus.settings()).model.default)
