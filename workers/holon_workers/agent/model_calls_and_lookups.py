"""Runs an agent's operations between commits: its turns' model calls and lookups."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from holon.config.settings import Settings, SharedConfig
from holon.domain.model_calls import ModelFailure, Prompt, Reply, Usage
from holon.domain.records import HolonError
from holon.domain.text import clip
from holon.engine import decide, tool_answers
from holon.engine.decide import HostUnavailable, OperationResult, Postponed
from holon.engine.events import Compacted
from holon.engine.inputs import PLAN_CHARS
from holon.engine.pending_operations import Pending, PendingOperation
from holon.engine.state import RequestSizeLimit, State, Turn
from holon.engine.tool_answers import AnyLookup
from holon.prompt.context_window import prompt_size, tokens
from holon.protocol.jobs import Outcome
from holon_bus.bus import Bus, HostAbsent, Live
from holon_bus.fault_points import reach
from holon_bus.local.home import Home
from holon_bus.transport.connection import Unreachable
from holon_workers.agent import bus_lookups, engine_prompts, work_item_dependencies
from holon_workers.agent.budget_reservations import Reservations
from holon_workers.agent.commit_cache import MissingCommit
from holon_workers.agent.image_tools import image_tool
from holon_workers.agent.request_builder import RequestBuilder, prompt_file
from holon_workers.models.client import Models
from holon_workers.models.concurrency_limit import PausedWhileWaiting
from holon_workers.models.limits_and_prices import UsageMeter

log = logging.getLogger(__name__)

Results = dict[PendingOperation, OperationResult]
_HISTORY_DROPPED = "There are none: the earlier turns were past the storage limits, and are gone."


@dataclass(frozen=True)
class Operation:
    """A model call or lookup that is being run."""

    key: PendingOperation
    state: State
    """The agent's state when it began."""
    meter: UsageMeter
    reservations: Reservations
    draft: list[str] = field(default_factory=list)
    """The pieces of text that its model call has written so far."""

    @property
    def turn(self) -> Turn:
        return self.state.turns[self.key.turn_id]


class OperationExecutor:
    def __init__(self, bus: Bus, home: Home, models: Models) -> None:
        self._bus, self._home, self._models = bus, home, models
        self.builder = RequestBuilder(bus, models)

    async def perform(
        self, operation: Operation, lookup: AnyLookup | None, config: SharedConfig
    ) -> OperationResult:
        """Run a lookup, or with None the model call. Any failure is returned as a result."""
        waited = False  # After a wait, `config` may be minutes old.
        while True:
            try:
                if lookup:
                    return await self._look_up(operation, lookup)
                config = await self._bus.shared_config() if waited else config
                return await self._call_model(operation, config)
            except PausedWhileWaiting:
                return Postponed()
            except HostAbsent as error:
                return HostUnavailable(f"{error.error} Start its host worker.")
            except Unreachable:
                await asyncio.sleep(0.5)
                waited = True
                continue
            except HolonError as error:
                text = str(error)
            except Exception as error:
                log.exception("%s: a fault inside Holon", operation.state.agent_id)
                text = f"Holon failed: {error!r}. `holon daemon logs` has the details."
            failure = ModelFailure(kind="rejected", text=text)
            return Outcome(ok=False, text=text) if lookup else failure

    async def _call_model(self, operation: Operation, config: SharedConfig) -> OperationResult:
        """Ask for a reply, or first for a summary if the context is full."""
        state, turn = operation.state, operation.turn
        settings, parked, model = config.settings, turn.parked, state.model(turn.thread)
        engine = state.engine(turn.thread)
        if (
            parked
            and not engine
            and parked.fingerprint == self._models.fingerprint(settings, model)
        ):
            return ModelFailure(kind="setup", text=parked.text, fingerprint=parked.fingerprint)
        try:
            if engine:
                over = await operation.reservations.reserve(operation.key, turn.thread, Usage())
                return over or await engine_prompts.prepare(
                    self.builder, state, turn, config, engine
                )
            request = await self.builder.request(state, turn, config)
        except MissingCommit as missing:
            # Retention can drop a closed item's history just as the item is being reopened.
            thread = state.history_thread(turn)
            if any(u.address == missing.address for u in state.threads[turn.thread].unread):
                raise
            gone = Compacted(thread=thread.id, keep_from=None, notes=_HISTORY_DROPPED)
            return decide.SummaryProduced(gone, None)
        if request.guidance and (edited := request.guidance.edited_plan) is not None:
            plan = clip(edited, PLAN_CHARS)
            if plan != (base := state.items[turn.thread].plan):
                return decide.PlanEdited(plan, base)
        draft = request.compaction
        prompt = draft.prompt(prompt_file("summary")) if draft else request.prompt
        most = request.limits.costliest_call(tokens(prompt_size(prompt)))
        if over := await operation.reservations.reserve(operation.key, turn.thread, most):
            return over
        reply = await self._complete(operation, settings, prompt, live=draft is None)
        reach("model.answered")
        if isinstance(reply, Reply):
            if draft:
                return decide.SummaryProduced(draft.with_notes(reply.text), reply)
            if opening := request.opening:  # The call may have outlasted the blobs' grace period.
                await self.builder.cache.renew(opening.system, opening.mcp_tools)
            return decide.ModelReplied(
                reply, request.shown, request.opening, request.subfolder_guidance
            )
        if draft and reply.kind in ("too_long", "rejected"):
            return decide.SummaryProduced(draft.with_notes(""), None)
        if reply.kind == "too_long":
            ceiling = RequestSizeLimit(model=request.model, refused=prompt_size(prompt))
            ceiling = ceiling.but(of_fallback=reply.of_fallback)
            earlier = state.ceilings.get(request.model)
            return decide.ContextOverflow(ceiling, reply.text, earlier.refused if earlier else None)
        if reply.kind == "rejected":
            return decide.ProviderRejected(reply.text, request.shown, request.has_new_results)
        return reply if reply.kind == "setup" else reply.but(fingerprint="")

    async def _complete(
        self, operation: Operation, settings: Settings, prompt: Prompt, *, live: bool
    ) -> Reply | ModelFailure:
        state, turn = operation.state, operation.turn
        assert state.agent and state.claim
        chunk = Live(kind="text", agent_id=state.agent_id, claim=state.claim.id)
        chunk = chunk.but(thread=turn.thread, turn_id=turn.id)

        async def on_text(text: str | None) -> None:
            if text:
                operation.draft.append(text)
            else:
                operation.draft.clear()
            update = chunk.but(text=text) if text else chunk.but(kind="discard")
            await self._bus.publish_live(update)

        try:
            return await self._models.complete(
                prompt,
                settings,
                model=state.model(turn.thread),
                effort=state.agent.effort,
                on_text=on_text if live else None,
                caller=state.agent.root_ancestor,
                meter=operation.meter,
            )
        except asyncio.CancelledError:
            # Text can follow the commit that ended the turn, and would stay on every screen.
            if operation.draft:
                with contextlib.suppress(HolonError):
                    await on_text(None)
            raise

    async def _look_up(self, operation: Operation, lookup: AnyLookup) -> Outcome:
        state, thread, meter = operation.state, operation.turn.thread, operation.meter
        assert state.agent is not None
        match lookup:
            case tool_answers.AskHost(read=read):
                return await self._bus.ask_host(state.agent.host, read)
            case tool_answers.WorkLookup():
                return await bus_lookups.work(self._bus, state, lookup)
            case tool_answers.PrerequisitesLookup():
                return await work_item_dependencies.look_up(self._bus, state, lookup)
            case tool_answers.TasksLookup():
                return await bus_lookups.tasks(self._bus, state, lookup)
            case tool_answers.AgentsLookup():
                return await bus_lookups.agents(self._bus, state, thread, lookup)
            case tool_answers.EventLookup():
                return await bus_lookups.event(self._bus, state, lookup)
            case tool_answers.ModelsLookup():
                settings = await self._bus.settings()
                return await asyncio.to_thread(bus_lookups.model_names, self._home, settings)
            case _:
                return await image_tool(self._bus, self._models, state, thread, lookup, meter)


class RunningOperations:
    """One agent's operations in flight, each with a meter of what it has cost so far."""

    def __init__(self, bus: Bus, executor: OperationExecutor, on_done: asyncio.Event) -> None:
        self._reservations = Reservations(bus)
        self._executor, self._on_done = executor, on_done
        self._tasks: dict[PendingOperation, asyncio.Task[OperationResult]] = {}
        self._operations: dict[PendingOperation, Operation] = {}
        self.keys = self._tasks.keys()

    def finished(self) -> Results:
        return {key: task.result() for key, task in self._tasks.items() if task.done()}

    def billed(self, keys: Iterable[PendingOperation]) -> dict[PendingOperation, dict[str, Usage]]:
        """Return each operation's usage by model, leaving out those that have used nothing."""
        return {key: used for key in keys if (used := self._operations[key].meter.read())}

    def drafts(self) -> dict[PendingOperation, str]:
        return {key: "".join(one.draft) for key, one in self._operations.items() if one.draft}

    def update(
        self, committed: Results, pending: Pending, state: State, config: SharedConfig
    ) -> None:
        """After a commit, drop what is finished or no longer pending, and start what is new."""
        for key in committed.keys() | (self.keys - pending.keys()):
            self._tasks.pop(key).cancel()
            del self._operations[key]
        self._reservations.after_commit(state, self.keys)
        for key in [key for key in pending if key not in self.keys]:
            operation = Operation(key, state, UsageMeter(), self._reservations)
            self._operations[key] = operation
            running = self._executor.perform(operation, pending[key], config)
            self._tasks[key] = task = asyncio.create_task(running)
            task.add_done_callback(lambda _: self._on_done.set())

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()
