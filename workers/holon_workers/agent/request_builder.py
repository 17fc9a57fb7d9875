"""Builds or previews a model request, from the journal and the guidance on the agent's host."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from typing import NamedTuple

from cachetools import LRUCache

from holon.config.policy_toml import as_toml
from holon.config.settings import SharedConfig
from holon.domain.agents import Agent
from holon.domain.model_calls import (
    CallResult,
    ModelInfo,
    Prompt,
    PromptEntry,
    PromptText,
    Reply,
    ToolSpec,
)
from holon.domain.policy import FileRules, strictest
from holon.domain.records import HolonError
from holon.domain.text import clip, size
from holon.engine.events import Commit, MessageRef, TurnOpening
from holon.engine.rules import tool_calls
from holon.engine.rules.delivery import next_batch
from holon.engine.rules.work_items import mirror
from holon.engine.state import State, Turn
from holon.engine.step import Step
from holon.engine.views import AskPreview, Preview, PreviewPart
from holon.prompt import context_window, conversation, turn_briefing
from holon.prompt.context_window import ContextWindow, entries_size, prompt_size, tokens, tools_size
from holon.prompt.conversation import Conversation, Round
from holon.prompt.worked_paths import worked_paths
from holon.protocol.guidance import (
    Guidance,
    PrepareHome,
    ReadGuidance,
    ReadSubfolderGuidance,
    Section,
    SubfolderGuidance,
)
from holon.protocol.jobs import ListMcpTools, McpTools, Query, Read
from holon.tools.files import ReadFile
from holon_bus.bus import Bus, now
from holon_bus.local.plugins import installed_tools
from holon_bus.store.codec import R, Undecodable
from holon_workers.agent.commit_cache import CommitCache
from holon_workers.models.client import Models

POLICY_BYTES = 3000
CACHED_ROUND_BYTES = 16 * 2**20
_ROUND_OVERHEAD = 2000


@cache
def prompt_file(name: str) -> str:
    return resources.files("holon").joinpath(f"prompt/texts/{name}.md").read_text("utf-8")


@dataclass(frozen=True)
class ModelRequest:
    model: str
    limits: ModelInfo
    prompt: Prompt
    shown: tuple[MessageRef, ...]
    opening: TurnOpening | None
    """Set only in a turn's first request, as are `sections` and `guidance`."""
    sections: tuple[Section, ...]
    guidance: Guidance | None
    window: ContextWindow
    compaction: conversation.PendingSummary | None
    """The history that must be summarised before this request fits."""
    has_new_results: bool
    """Whether it is the first request to hold the results of the model's last calls."""
    subfolder_guidance: dict[str, str]
    """The guidance that it is the first to hold, by folder."""


@dataclass(frozen=True)
class ToolsAndPolicy:
    tools: tuple[ToolSpec, ...]
    policy: Section
    made_from: object
    """The inputs, kept alive so that no other object gets one of their `id`s."""


class _RenderedRound(NamedTuple):
    entries: list[PromptEntry]
    size: int

    def memory(self) -> int:
        """Estimate the bytes that it takes in the cache, where images count in full."""
        images = (i for one in self.entries if isinstance(one, PromptText) for i in one.images)
        return self.size + _ROUND_OVERHEAD + sum(len(image.data) for image in images)


def _render(talk: Conversation, round_: Round, briefed: bool) -> _RenderedRound:
    return _RenderedRound(entries := talk.round(round_, briefed), entries_size(entries))


def _cache_key(agent: Agent, thread_id: str) -> str:
    """Return a UUID that stands for the thread, and tells a provider nothing about it."""
    name = f"{agent.id} {agent.created_at.timestamp()} {thread_id}"
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def _read_rules(state: State, thread: str) -> FileRules:
    assert state.agent is not None
    tainted = state.threads[thread].rights.tainted
    return FileRules.of(state.agent.policies, (ReadFile.__name__,), tainted)


class RequestBuilder:
    def __init__(self, bus: Bus, models: Models) -> None:
        self._bus, self._models = bus, models
        self.cache = CommitCache(bus)
        self._tools_cache: LRUCache[tuple[int, ...], ToolsAndPolicy] = LRUCache(256)
        self._rounds = LRUCache[object, _RenderedRound](CACHED_ROUND_BYTES, _RenderedRound.memory)

    async def request(
        self, state: State, turn: Turn, config: SharedConfig, unstored: Commit | None = None
    ) -> ModelRequest:
        """Build a turn's next request. `unstored` is a commit in the state but not the journal."""
        agent = state.agent
        assert agent is not None
        model = state.model(turn.thread) or config.settings.model.default or ""
        refused = ceiling.refused if (ceiling := state.ceilings.get(model)) else None
        limits = await self._models.describe(config.settings, model or None)
        thread, history_thread = state.threads[turn.thread], state.history_thread(turn)
        addresses = history_thread.history_addresses
        commits = {unstored.prev: unstored} if unstored else {}
        commits |= await self.cache.commits(state.agent_id, {*addresses} - {*commits})
        past = conversation.rounds(history_thread.history, commits)
        # If the WorkItem that the turn began in has closed, its earlier briefings are gone.
        opened = turn.opened if turn.home in state.threads else None
        openings = conversation.standing_openings(past, history_thread, opened)
        opening = None if turn.opened is None else openings.get(turn.opened)

        mcp = await self._mcp_tools(state, thread.id, config, opening)
        offered = self._offered(config, agent, limits.sees_images)
        specs, policy = (*offered.tools, *mcp.tools), offered.policy
        own = prompt_file("system").replace("{agent_id}", state.agent_id)
        fixed = size(own + policy.text) + tools_size(specs)
        window = ContextWindow.of(limits, refused, fixed=fixed)

        batch = next_batch(thread, window.messages)
        shown = tuple(MessageRef(id=unread.id, address=unread.address) for unread in batch)
        visible = [*(s for round_ in past for s in round_.replied.shown), *shown]
        commits |= await self.cache.commits(state.agent_id, {s.address for s in visible})

        sections: tuple[Section, ...] = ()
        new = guidance = None
        if opening is None:
            guidance = await self.guidance(state, thread.id, window)
            sections = (Section(name="holon", text=own), policy, *guidance.sections)
            previous = openings[max(openings)] if openings and history_thread is thread else None
            if previous:
                self._bus.codec.note_in_use(previous.system)
            repeats = turn_briefing.RepeatFilter((previous and previous.digests) or {})
            problems = (*mcp.problems, *guidance.problems)
            said = turn_briefing.instructions(thread, {s.id for s in visible}, window.instructions)
            parts = (
                turn_briefing.briefing(state, thread.id, now(), window, repeats, problems),
                *turn_briefing.quoted_parts(repeats, guidance.withheld, said),
            )
            opening = new = await self._opening(sections, parts, guidance, mcp, repeats.digests)

        images = await self._images(past, visible, commits) if limits.sees_images else {}
        talk = Conversation(commits, window, opening.agent_home, images)
        if history_thread.summary is not None:
            commits |= await self.cache.commits(state.agent_id, [history_thread.summary])
        summary = conversation.summary_of(history_thread, commits)
        entries = conversation.summary_entries(summary, window)
        # A preview makes up the results that are not in yet.
        show = _render if unstored else partial(self._render_cached, state.agent_id)
        earlier = [show(talk, round_, round_.address in openings) for round_ in past]
        nested = await self._subfolder_guidance(state, thread.id, past, window)
        told = talk.told(new.briefing if new else "", shown, nested.values())
        system = (await self.cache.get(opening.system)).decode()
        needed = size(system) + tools_size(specs) + entries_size(entries + told)
        needed += sum(rendered.size for rendered in earlier)
        entries += [entry for rendered in earlier for entry in rendered.entries] + told
        key = _cache_key(agent, history_thread.id)
        prompt = Prompt.model_construct(
            system=system, entries=tuple(entries), tools=specs, cache_key=key
        )
        unseen, draft = turn.rounds > 0, None
        room = window.stretched if unseen and len(past) == 1 else window.room
        requested = history_thread.compaction
        if past and (requested or needed > room or len(addresses) > context_window.LONGEST_HISTORY):
            draft = conversation.plan_summary(
                history_thread.id, past, summary, talk, unseen=unseen, requested=requested
            )
        has_new_results = bool(past and past[-1].results and not past[-1].withheld)
        return ModelRequest(
            model,
            limits,
            prompt,
            shown,
            new,
            sections,
            guidance,
            window,
            draft,
            has_new_results,
            nested,
        )

    async def _opening(
        self,
        sections: tuple[Section, ...],
        briefing: tuple[str, ...],
        guidance: Guidance,
        mcp: McpTools,
        digests: dict[str, str],
    ) -> TurnOpening:
        """Store the system prompt and the MCP tools as blobs, for all of the turn's requests."""
        system = "\n\n".join(section.text.strip() for section in sections)
        return TurnOpening(
            system=await self.cache.put(system.encode()),
            briefing="\n".join(filter(None, briefing)),
            agent_home=guidance.agent_home,
            mcp_tools=await self.cache.put(mcp.model_dump_json().encode()) if mcp.tools else None,
            digests=digests,
            may_verify=guidance.has_settings,
        )

    def _render_cached(
        self, agent_id: str, talk: Conversation, round_: Round, briefed: bool
    ) -> _RenderedRound:
        """Render a past round, from the cache if an earlier request rendered it alike."""
        how = briefed, round_.withheld, talk.window, talk.agent_home, bool(talk.images)
        key = agent_id, round_.address, round_.nth_reply, len(round_.results), *how
        if (shown := self._rounds.get(key)) is None:
            shown = _render(talk, round_, briefed)
            with contextlib.suppress(ValueError):  # Too large to keep.
                self._rounds[key] = shown
        return shown

    def _offered(self, config: SharedConfig, agent: Agent, sees_images: bool) -> ToolsAndPolicy:
        """Return the tool specs and policy text, cached by the identity of their inputs."""
        made_from = (config, sees_images, *agent.policies)
        if (offered := self._tools_cache.get(key := tuple(map(id, made_from)))) is None:
            rules = tuple(dict.fromkeys(rule for one in agent.policies for rule in one.rules))
            text = as_toml(strictest(agent.policies).but(rules=rules), brief=True)
            policy = Section(name="policy", text=prompt_file("policy") + clip(text, POLICY_BYTES))
            specs = installed_tools().specs(config, agent, sees_images)
            offered = self._tools_cache[key] = ToolsAndPolicy(specs, policy, made_from)
        return offered

    async def guidance(self, state: State, thread: str, window: ContextWindow) -> Guidance:
        assert state.agent is not None
        item = state.items.get(thread)
        home = PrepareHome(born=state.agent.created_at, template=state.agent.template)
        query = ReadGuidance(home=home, plan=mirror(item) if item else None, limit=window.guidance)
        query = query.but(rules=_read_rules(state, thread))
        return await self._ask_host(state, thread, query, Guidance)

    async def _subfolder_guidance(
        self, state: State, thread: str, past: list[Round], window: ContextWindow
    ) -> dict[str, str]:
        """Return the guidance for where the last calls worked, unless the history holds it."""
        if not (
            past and state.root(thread) and (paths := worked_paths(past[-1].replied.reply.calls))
        ):
            return {}
        room, rules = window.guidance // 2, _read_rules(state, thread)
        query = ReadSubfolderGuidance(paths=paths, limit=room, rules=rules)
        found = await self._ask_host(state, thread, query, SubfolderGuidance)
        held = {k: text for one in past for k, text in one.replied.subfolder_guidance.items()}
        new = {}
        for folder, text in found.texts.items():
            if room > 0 and held.get(folder) != text:  # The rest comes with later calls.
                new[folder], room = text, room - size(text)
        return new

    async def _mcp_tools(
        self, state: State, thread: str, config: SharedConfig, opening: TurnOpening | None
    ) -> McpTools:
        assert state.agent is not None
        if opening and opening.mcp_tools:
            return McpTools.model_validate_json(await self.cache.get(opening.mcp_tools))
        wanted = state.agent.mcp and not opening
        if not (wanted and "mcp" in installed_tools().allowed_families(config, state.agent)):
            return McpTools()
        return await self._ask_host(state, thread, ListMcpTools(servers=state.agent.mcp), McpTools)

    async def _ask_host(self, state: State, thread: str, query: Query, kind: type[R]) -> R:
        assert state.agent is not None
        root, confinement = state.root(thread), state.confinement(thread)
        read = Read(agent_id=state.agent_id, root=root, query=query, confinement=confinement)
        outcome = await self._bus.ask_host(state.agent.host, read)
        if not outcome.ok:
            raise HolonError("unavailable", f"The host {state.agent.host} failed: {outcome.text}")
        return kind.model_validate(outcome.data)

    async def _images(
        self, past: list[Round], visible: list[MessageRef], commits: conversation.Commits
    ) -> dict[str, bytes]:
        messages = (conversation.find_message(one, commits) for one in visible)
        names = {picture.blob for picture in conversation.pictures(past, messages)}
        images = {}
        for name in names:
            # An image may have been collected if its host was down for hours after storing it.
            with contextlib.suppress(Undecodable):
                images[name] = await self.cache.get(name)
        return images


async def preview(bus: Bus, builder: RequestBuilder, asked: AskPreview) -> Preview:
    """Preview an agent's next model request with the code of a real call, committing nothing."""
    try:
        state, config = (await bus.journal.load(asked.agent_id)).state, await bus.shared_config()
        if not state.exists or asked.thread not in state.threads:
            return Preview(error=f"{asked.thread} is not open.")
        if engine := state.engine(asked.thread):
            return Preview(error=f"The engine {engine} builds its own requests to its model.")
        step = Step(state, now(), "preview", config, installed_tools())
        if running := state.turn_of(asked.thread):
            with step.working_on(running.id):
                tool_calls.cut_off(step, "(Its result is not in yet.)", stop_commands=False)
        new = Turn(id="", home=asked.thread, thread=asked.thread, started=state.seq)
        turn = step.state.turn_of(asked.thread) or new
        request = await builder.request(step.state, turn, config, step.commit(None))
    except HolonError as error:
        return Preview(error=str(error))
    return Preview(
        model=request.model or None,
        parts=tuple(_preview_parts(request)),
        tools=request.prompt.tools,
        tool_tokens=tokens(tools_size(request.prompt.tools)),
        total_tokens=tokens(prompt_size(request.prompt)),
        room_tokens=tokens(request.window.room),
        would_compact=request.compaction is not None,
        problems=request.guidance.problems if request.guidance else (),
    )


def _preview_parts(request: ModelRequest) -> Iterator[PreviewPart]:
    sections = [(s.name, s.text.strip()) for s in request.sections]
    for name, text in sections or [("As the running turn began", request.prompt.system)]:
        yield PreviewPart(name=name, role="system", text=text, tokens=tokens(size(text)))
    for entry in request.prompt.entries:
        match entry:
            case PromptText():
                name, role, text = "Messages", "user", entry.text
            case CallResult():
                name, role, text = entry.name, "tool", entry.text
            case Reply():
                made = (f"{call.name}({call.arguments})" for call in entry.calls)
                name, role, text = "Reply", "assistant", "\n".join([entry.text, *made]).strip()
        yield PreviewPart(name=name, role=role, text=text, tokens=tokens(entries_size([entry])))
