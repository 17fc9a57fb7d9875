"""Creates, inspects and controls agents, and sends them messages."""

import asyncio
import builtins
import contextlib
import json
import mimetypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from holon.config.policy_toml import editable_toml, parse, with_comments
from holon.domain.agents import DEFAULT_HOST, Workspace, model_revision, valid_name
from holon.domain.messages import Attachment, Origin, Priority, RunOptions
from holon.domain.model_calls import Call, Effort, ModelName
from holon.domain.policy import Family, Policy, Sandbox, strictest
from holon.domain.records import HolonError, Record, revision_of
from holon.domain.text import clip
from holon.domain.work import GENERAL, Ask, Task, Timer, item_id
from holon.engine import inputs, views
from holon.engine.state import State, Turn
from holon.engine.views import AgentStatus, AgentView, AskPreview, Preview, WorkView
from holon.protocol.guidance import FindTemplate, PrepareHome, ReadGuidance
from holon.protocol.jobs import Read
from holon_bus.bus import Bus
from holon_bus.client import base
from holon_bus.client.base import ClientPart, Cursor, Limit, Name, Queued
from holon_bus.host_and_settings_owner import require_known_host
from holon_bus.local import image_conversion, model_providers
from holon_bus.local.plugins import installed_tools
from holon_bus.store import index_keys
from holon_bus.transport import layout
from holon_bus.transport.connection import Unreachable

SHOWN_PAYLOAD_BYTES = 64_000
MAX_UNREAD = 10_000
MAX_UPLOAD_BYTES = 25 * 2**20
MAX_UPLOADS = 20
_HISTORY_STAYS = "The transcript keeps everything."

Focus = Annotated[str, Field(max_length=2000)]


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes
    media_type: str | None = None


class RunningCall(Call):
    """A tool call that has no result yet."""

    task_id: str | None = None
    """The task of a command that has started."""


class TurnView(Record):
    """A turn that is running or parked."""

    id: str
    work_item_id: str | None
    """None for the general conversation."""
    parked: str | None
    """Why it cannot go on for now."""
    calls: tuple[RunningCall, ...]


class AgentState(AgentView):
    """An agent with its turns, and its open WorkItems, tasks, timers and asks."""

    turns: tuple[TurnView, ...] = ()
    work_items: tuple[WorkView, ...]
    tasks: tuple[Task, ...]
    timers: tuple[Timer, ...]
    asks: tuple[Ask, ...]
    external_triggers: tuple[dict[str, str], ...] = ()


class ModelChange(AgentView):
    """An agent whose model has just been set."""

    warning: str | None = None
    """Why the model's name may be mistyped."""


class PolicyView(Policy):
    toml: str
    revision: str = ""
    """Pass it to `set_policy`, which then refuses the edit if the policy has changed since."""
    bounded_by: tuple[str, ...]
    """The agent's ancestors, whose policies apply to it as well."""
    sandbox_in_force: Sandbox
    network_in_force: bool
    families_in_force: tuple[Family, ...] | None
    """Each `_in_force` field is the strictest of the agent's own policy and its ancestors'."""
    network_asks: bool = False
    """Whether the network in force is `"ask"`."""


class ConversationChange(Record):
    agent_id: str
    work_item_id: str | None
    """None for the general conversation."""
    text: str
    """What has happened or will, in a sentence for the operator."""


class WorkspaceView(Workspace):
    active: bool


async def recheck(bus: Bus, status: AgentStatus) -> None:
    """Wake the agents that have this status, because the pause, settings or keys changed."""
    order = await bus.agents.ordered(index_keys.agents)
    for agent_id in [view.identity.agent_id for view in order.ascending("by status", status)]:
        await base.send_as_runtime(bus, agent_id, inputs.Recheck())


class Agents(ClientPart):
    async def status(self, agent_id: str) -> AgentView:
        """Return what an agent is doing, and what it has used."""
        return await self._with_model(await self._sender.agent(agent_id))

    async def state(self, agent_id: str) -> AgentState:
        """Return an agent with its turns, and its open WorkItems, tasks, timers and asks."""
        state = await self._sender.state(agent_id)
        return AgentState(
            **dict(await self._with_model(views.agent_view(state))),
            turns=tuple(_turn_view(state, turn) for turn in state.turns.values()),
            work_items=tuple(views.work_view(state, item) for item in state.items.values()),
            tasks=tuple(state.tasks.values()),
            timers=tuple(state.timers.values()),
            asks=tuple(state.asks.values()),
        )

    async def create(
        self,
        agent_id: str,
        *,
        host: str = DEFAULT_HOST,
        temporary: bool = False,
        template: Name | None = None,
        engine: Name | None = None,
        new_host: bool = False,
    ) -> AgentView:
        """Create an agent. With a template its host must be running, and makes its AgentHome.

        A host whose worker has never run is refused as mistyped, unless `new_host` is true.
        """
        agent_id, host = valid_name(agent_id), valid_name(host, "host name")
        if not new_host:
            await require_known_host(self._bus, host)
        engine = None if engine is None else (await self._bus.engine(engine)).name
        proposed, text = None, ""
        if template is not None:
            read = Read(agent_id=agent_id, query=FindTemplate(template=template))
            if not (found := await self._bus.ask_host(host, read)).ok:
                raise HolonError("invalid", found.text)
            template, text = found.text, found.data.get("policy") or ""
            proposed = installed_tools().check_policy(parse(text)) if text else None
        command = inputs.CreateAgent(
            host=host, temporary=temporary, template=template, policy=proposed, policy_source=text
        )
        view = await self._command(agent_id, command.but(engine=engine), check=False)
        home = PrepareHome(born=view.identity.created_at, template=template)
        with contextlib.suppress(Unreachable):  # Otherwise its first turn makes the home.
            read = Read(agent_id=agent_id, query=ReadGuidance(home=home, limit=0))
            await self._bus.ask_host(host, read, patience=2 if host == DEFAULT_HOST else 0)
        return view

    async def ensure(self, agent_id: str) -> None:
        """Create an agent, unless it exists."""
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
        """`delete` saves the conversation in `conversations/` on the host, and erases the rest."""
        return await self._command(agent_id, inputs.ControlAgent(action=action))

    async def abort(self, agent_id: str, *, work_item_id: Name | None = None) -> AgentView:
        """End an agent's running turns, if it has any, and stop the commands that they wait for.

        With `work_item_id`, or `general` there, only that turn ends. It is a conflict if none runs.
        """
        thread = work_item_id
        if thread is not None and thread != GENERAL:
            thread = (await self._sender.open_item(thread, agent_id)).id
        return await self._command(agent_id, inputs.ControlAgent(action="abort", thread=thread))

    async def compact(
        self, agent_id: str, *, work_item_id: Name | None = None, focus: Focus = ""
    ) -> ConversationChange:
        """Have the model summarize the general conversation, or an open WorkItem's.

        An idle conversation is summarized at once, and any other before its next reply. `focus`
        says what the summary should dwell on.
        """
        item = item_id(await self._thread(agent_id, work_item_id) or GENERAL)
        command = inputs.CompactConversation(work_item_id=item, focus=focus.strip())
        agent_id = (await self._command(agent_id, command)).identity.agent_id
        text = (
            f"The model will go on from a summary of {item or 'the conversation'}. {_HISTORY_STAYS}"
        )
        return ConversationChange(agent_id=agent_id, work_item_id=item, text=text)

    async def clear(self, agent_id: str, *, work_item_id: Name | None = None) -> ConversationChange:
        """Let the general conversation, or an open WorkItem's, go on without its earlier turns.

        The transcript and the agent's memory keep them. It is a conflict while a turn runs there.
        """
        item = item_id(await self._thread(agent_id, work_item_id) or GENERAL)
        view = await self._command(agent_id, inputs.ClearConversation(work_item_id=item))
        start = (
            f"{item} goes on from its plan and your messages"
            if item
            else "The conversation starts afresh"
        )
        text = f"{start}. {_HISTORY_STAYS}"
        return ConversationChange(agent_id=view.identity.agent_id, work_item_id=item, text=text)

    async def set_model(
        self,
        agent_id: str,
        model: ModelName | None,
        effort: Effort | None = None,
        *,
        revision: Name | None = None,
    ) -> ModelChange:
        """Set an agent's model and effort. None, for either, goes back to the settings' default.

        If `revision` is no longer the agent's `model_revision`, the change is refused. So is a
        model whose provider is neither built in nor in the settings.
        """
        command = inputs.SetModel(model=model, effort=effort, revision=revision)
        settings, warning = await self._bus.settings(), None
        if command.model:
            warning = await asyncio.to_thread(model_providers.check_name, settings, command.model)
        return ModelChange(**dict(await self._command(agent_id, command)), warning=warning)

    async def policy(self, agent_id: str) -> PolicyView:
        """Return an agent's policy, and the limits in force once its ancestors' are applied."""
        agent = (await self._sender.state(agent_id)).agent
        assert agent is not None
        toml, in_force = editable_toml(agent), strictest(agent.policies)
        return PolicyView(
            **dict(agent.editable_policy),
            toml=toml,
            revision=revision_of(toml),
            bounded_by=agent.ancestors,
            sandbox_in_force=in_force.sandbox,
            network_in_force=bool(in_force.network),
            families_in_force=in_force.families,
            network_asks=in_force.network == "ask",
        )

    async def set_policy(
        self, agent_id: str, policy: Policy | str | dict[str, Any], *, revision: str | None = None
    ) -> PolicyView:
        """Replace a policy. Text is TOML, whose comments are kept. Any fault refuses all of it.

        With the `revision` that was read, it is also refused if the policy has changed since.
        """
        source = policy if isinstance(policy, str) else None
        base.check_text(source or "", may_be_empty=True)
        parsed = policy if isinstance(policy, Policy) else parse(policy)
        policy = installed_tools().check_policy(parsed)
        source = source and with_comments(policy, source)
        command = inputs.SetPolicy(policy=policy, source=source, revision=revision)
        await self._command(agent_id, command)
        return await self.policy(agent_id)

    async def pause(self) -> None:
        """Stop all agents from calling models and tools. Running commands go on."""
        await self._bus.change_shared_config(paused=True)
        await recheck(self._bus, "running")

    async def resume(self) -> None:
        await self._bus.change_shared_config(paused=False)
        await recheck(self._bus, "parked")

    async def preview(self, agent_id: str, *, work_item_id: str | None = None) -> Preview:
        """Return the model request for the next reply of a WorkItem or the general conversation."""
        agent_id = await self._sender.agent_id(agent_id)
        thread = await self._thread(agent_id, work_item_id) or GENERAL
        asked = AskPreview(agent_id=agent_id, thread=thread)
        preview = await self._bus.ask(layout.PREVIEWS, asked, Preview, timeout=45)
        if preview.error:
            raise HolonError("unavailable", preview.error)
        return preview

    async def workspaces(self, agent_id: str) -> builtins.list[WorkspaceView]:
        """List the directories that are attached to an agent."""
        agent = await self._sender.agent(agent_id)
        active = agent.active_workspace
        return [WorkspaceView(**dict(w), active=w.path == active) for w in agent.workspaces]

    async def list(self, *, limit: Limit = 1000, cursor: Cursor = None) -> builtins.list[AgentView]:
        """List the agents by id. The cursor is the last id of the previous page."""
        default = (await self._bus.settings()).model.default
        order = await self._bus.agents.ordered(index_keys.agents)
        page = islice(order.ascending("by id", after=(cursor,) if cursor else ()), limit)
        return [_with_model(view, default) for view in page]

    async def attach_workspace(self, agent_id: str, path: inputs.Line) -> AgentView:
        """Attach a directory, and make it the agent's active workspace."""
        path = await self._sender.directory(agent_id, path)
        return await self._command(agent_id, inputs.UseWorkspace(path=path))

    async def exit_workspace(self, agent_id: str) -> AgentView:
        """Send an agent back to its AgentHome. The workspace stays attached."""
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
        attachments: Sequence[Upload] = (),
        run: RunOptions | None = None,
    ) -> Queued:
        """Send a message as the operator. With `run`, the message's id names the run for `runs`.

        With no `work_item_id` it answers the agent's open question, if there is just one. With
        `general` it never does. A message to a closed WorkItem reopens it.
        """
        view, work_item_id, events_seq = await asyncio.gather(
            self._sender.agent(agent_id, saved=True),
            self._thread(agent_id, work_item_id, or_closed=True),
            self._bus.events_end(),
        )
        agent_id = view.identity.agent_id
        if view.identity.parent and not view.open_work_items:
            raise HolonError("conflict", f"{agent_id} has reported to its parent, and is done.")
        if run and run.engine is not None:
            run = run.but(engine=(await self._bus.engine(run.engine)).name)
        if run and run.workspace:
            run = run.but(workspace=await self._sender.directory(agent_id, run.workspace))
        base.check_text(text, may_be_empty=bool(attachments))
        say = inputs.Say(
            text=text,
            work_item_id=work_item_id,
            priority=priority,
            attachments=await _store_uploads(self._bus, attachments),
            run=run,
        )
        return await self._sender.say(agent_id, say, events_seq=events_seq)

    async def enqueue(
        self, agent_id: str, text: str, *, priority: Priority = "normal", source: str = ""
    ) -> Queued:
        """Send an integration's message, which never has an operator's authority."""
        agent_id = await self._recipient(agent_id, priority)
        say = inputs.Say(text=text, priority=priority)
        return await self._send_as_integration(agent_id, say, source)

    async def enqueue_json(
        self, agent_id: str, data: Any, *, priority: Priority = "normal", source: str = ""
    ) -> Queued:
        """Enqueue a JSON value. One too long for a model is attached, and shown shortened."""
        agent_id = await self._recipient(agent_id, priority)  # Refuse before storing anything.
        text, attachments = json.dumps(data, ensure_ascii=False), []
        if len(whole := text.encode(errors="replace")) > SHOWN_PAYLOAD_BYTES:
            await self._bus.disk_guard.require(len(whole))
            attachments = [await _attachment(self._bus, "payload.json", "application/json", whole)]
        text = clip(text, SHOWN_PAYLOAD_BYTES)
        say = inputs.Say(text=text, priority=priority, attachments=tuple(attachments))
        return await self._send_as_integration(agent_id, say, source)

    async def _thread(
        self, agent_id: str, given: str | None, *, or_closed: bool = False
    ) -> str | None:
        if not given or given == GENERAL:
            return given or None
        if or_closed:
            items = self._bus.work_items
            return (await self._sender.find(items, "WorkItem", given, agent_id, saved=True)).id
        return (await self._sender.open_item(given, agent_id, saved=True)).id

    async def _recipient(self, agent_id: str, priority: Priority) -> str:
        if priority == "interject":
            raise HolonError("forbidden", "Only an operator's prompt may interject.", "Use `next`.")
        view = await self._sender.agent(agent_id)
        agent_id = view.identity.agent_id
        if view.pending >= MAX_UNREAD:
            error = f"{agent_id} has {MAX_UNREAD} unread messages, which is the limit."
            raise HolonError("busy", error, "`holon agent status` says why it does not read them.")
        return agent_id

    async def _send_as_integration(self, agent_id: str, say: inputs.Say, source: str) -> Queued:
        return await self._sender.say(agent_id, say, Origin(kind="integration", name=source[:200]))

    async def _command(self, agent_id: str, command: inputs.Body, check: bool = True) -> AgentView:
        agent_id = await self._sender.agent_id(agent_id) if check else agent_id
        await self._sender.command(agent_id, command)
        return await self._with_model(await self._sender.agent(agent_id, or_deleted=True))

    async def _with_model(self, view: AgentView) -> AgentView:
        return _with_model(view, (await self._bus.settings()).model.default)


def _turn_view(state: State, turn: Turn) -> TurnView:
    calls = (
        RunningCall(**dict(one.call), task_id=one.job_id if one.job_id in state.tasks else None)
        for one in turn.calls
    )
    parked = turn.parked.text if turn.parked else None
    return TurnView(
        id=turn.id, work_item_id=item_id(turn.thread), parked=parked, calls=tuple(calls)
    )


def _with_model(view: AgentView, default: str | None) -> AgentView:
    revision = model_revision(view.model_override, view.effort)
    return view.but(model=view.model_override or default, model_revision=revision)


async def _store_uploads(bus: Bus, uploads: Sequence[Upload]) -> tuple[Attachment, ...]:
    if len(uploads) > MAX_UPLOADS:
        raise HolonError("too_large", f"A prompt takes at most {MAX_UPLOADS} attachments.")
    for upload in uploads:
        if len(upload.data) > MAX_UPLOAD_BYTES:
            raise HolonError("too_large", f"{upload.name[:80]} is over the limit of 25 MB.")
    await bus.disk_guard.require(sum(len(upload.data) for upload in uploads))
    return tuple([await _store_upload(bus, upload) for upload in uploads])


async def _store_upload(bus: Bus, upload: Upload) -> Attachment:
    name, media_type = upload.name[-200:], upload.media_type or ""
    if not re.fullmatch(r"[\w.+-]{1,60}/[\w.+-]{1,100}", media_type):
        media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    picture = await asyncio.to_thread(image_conversion.for_model, upload.data)
    whole = await _attachment(bus, name, media_type, upload.data)
    return whole.but(picture=await _attachment(bus, name, *picture)) if picture else whole


async def _attachment(bus: Bus, name: str, media_type: str, data: bytes) -> Attachment:
    blob = await bus.codec.put_blob(data)
    return Attachment(name=name, media_type=media_type, size=len(data), blob=blob)
