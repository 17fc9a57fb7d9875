"""Appends one agent's commits to the journal, and performs each one's effects before the next.

A commit is "settled" once its effects are done and its KV records are written. The next commit
takes that for granted. The one exception is a commit that only starts a turn: its records just say
"running", so writing them is deferred, and skipped if the model's reply replaces them in time.
"""

import asyncio
import uuid
from typing import Any

from holon.config.settings import SharedConfig
from holon.display.transcript import markdown, markdown_title
from holon.display.turn_grouping import TurnGrouper
from holon.domain.records import derive_id
from holon.domain.text import visible
from holon.engine import events as ev
from holon.engine.events import Commit
from holon.engine.state import Claim, State
from holon.engine.step import Step
from holon.engine.views import changed_records
from holon.protocol.guidance import SaveConversation
from holon.protocol.jobs import Job
from holon_bus.bus import Alarm, Bus, now
from holon_bus.client import Client
from holon_bus.client.history import all_events
from holon_bus.fault_points import reach
from holon_bus.local.plugins import installed_tools
from holon_bus.store.buckets import Bucket
from holon_bus.store.journal import SNAPSHOT_EVERY, LoadedAgent
from holon_bus.store.recent_views import ViewBucket, can_rebuild
from holon_bus.transport import layout
from holon_workers.agent import work_item_dependencies
from holon_workers.agent.commit_cache import CommitCache
from holon_workers.agent.lease import Lease

_TURN_START = (ev.MessageAdmitted, ev.Woken, ev.TurnStarted)
_WRITES_AT_ONCE = 50


class Committer:
    """Holds an agent's latest known state, and knows whether its last commit is settled."""

    def __init__(
        self, bus: Bus, cache: CommitCache, lease: Lease, agent_id: str, settled: LoadedAgent | None
    ) -> None:
        self._bus, self._cache, self._lease = bus, cache, lease
        self.settled = settled
        """The latest commit whose effects this worker knows to be done."""
        self._loaded = settled or LoadedAgent(State(agent_id=agent_id))

    @property
    def state(self) -> State:
        return self._loaded.state

    @property
    def is_settled(self) -> bool:
        return self.settled is self._loaded

    def empty_step(self) -> Step:
        seed = uuid.uuid4().hex
        return Step(self.state, now().astimezone(), seed, SharedConfig(), installed_tools())

    async def load(self) -> None:
        """Catch up with the journal, unless no other worker seems to have had the agent's input.

        If one has committed all the same, the fence stops this one, which loads on the redelivery.
        """
        if self.is_settled and self.state.claim is None and self._lease.follows_on(self.state):
            return
        self._loaded = await self._bus.journal.load(self.state.agent_id, self._loaded)

    async def append(self, step: Step, claim: Claim | None) -> None:
        """Commit the step with this claim. Raises Fenced if another worker committed first."""
        self._lease.expect(claim)
        try:
            commit = step.commit(claim)
            self._loaded = await self._bus.journal.append(self.state, commit, step.state)
            self._cache.remember(self._loaded)
        finally:
            self._lease.confirm(self.state.claim)

    async def settle(self) -> None:
        """Perform the latest commit's effects and write its records, unless that is done."""
        if self.is_settled:
            return
        await perform_effects(self._bus, self._loaded)
        # Whoever loads the agent repeats its last commit's effects. Days later the bus no longer
        # drops a duplicate message, so an empty commit marks those that send messages as done.
        pending = self._loaded.head.effects if self._loaded.head else ()
        sending = ev.AddRoute | ev.OfferEventAgain | ev.SendInputTo | ev.DependencyEffect
        sends = any(isinstance(effect, sending) for effect in pending)
        if sends and self.state.claim is None:
            await self.append(self.empty_step(), None)
        self.settled = self._loaded

    async def settle_unless_deferred(self) -> None:
        if not (self._lease.claim and self._starting_thread()):
            await self.settle()

    async def settle_before(self, step: Step) -> None:
        """Settle the latest commit, unless the records of this next step replace all of its own."""
        replied = {e.thread for e in step.events if isinstance(e, ev.Replied)}
        if self._starting_thread() not in replied:
            await self.settle()

    def _starting_thread(self) -> str | None:
        """Return the thread whose turn the latest commit starts, if it does nothing else."""
        commit = self._loaded.head
        if not commit or commit.effects or self.state.commits % SNAPSHOT_EVERY == 0:
            return None
        threads = {e.thread if isinstance(e, _TURN_START) else None for e in commit.events}
        thread = threads.pop() if len(threads) == 1 else None
        return thread if thread and self.state.in_turn(thread) else None


async def perform_effects(bus: Bus, loaded: LoadedAgent) -> None:
    state, commit = loaded.state, loaded.head
    if commit is None:
        return
    agent_id = state.agent_id
    for effect in commit.effects:
        match effect:
            case ev.SendJob(host=host, job=job):
                await bus.store(layout.jobs_queue(host).subject, job, job.id)
            case ev.SendInputTo():
                await bus.send(effect.agent_id, effect.input.but(events_seq=await bus.events_end()))
            case ev.SetAlarm(at=at):
                await bus.store(layout.TIMERS_SUBJECT, Alarm(agent_id=agent_id, at=at), commit.id)
            case ev.AddRoute():
                await _add_route(bus, loaded, effect)
            case ev.DropRoute():
                await bus.routes.drop(effect)
            case ev.OfferEventAgain():
                await bus.matcher.offer_again(agent_id, effect.work_item_id, effect.seq)
            case ev.SendReport():
                await work_item_dependencies.send_report(bus, commit, effect)
            case ev.CheckForCycle():
                await work_item_dependencies.check_for_cycle(bus, state, commit, effect)
            case ev.Forget():
                await export_conversation(bus, state, commit)
                subscriptions = (bus.subscriptions, bus.matcher.openings)
                for bucket in (bus.work_items, bus.tasks, bus.timers, bus.asks, *subscriptions):
                    await bucket.forget(agent_id, state.seq)
                await bus.journal.forget_before(state)
        reach("effect.after")
    await _write_records(bus, state, commit)
    if state.commits % SNAPSHOT_EVERY == 0:
        await bus.journal.snapshot(state)


async def _add_route(bus: Bus, loaded: LoadedAgent, route: ev.AddRoute) -> None:
    """Add a route, but undo that if this worker was frozen and a successor has since dropped it."""
    agent_id = loaded.state.agent_id
    await bus.routes.add(agent_id, route)
    thread = (await bus.journal.load(agent_id, loaded)).state.threads.get(route.thread)
    if thread is None or all(follow.id != route.follow_id for follow in thread.follows):
        await bus.routes.drop(ev.DropRoute(follow_id=route.follow_id, resource=route.resource))


async def _write_records(bus: Bus, state: State, commit: Commit) -> None:
    """Write the changed records, the agent's own last, so that a client that sees it sees all."""
    records = changed_records(state, commit)
    writes = [(*bus.locate(state.agent_id, id, record), record) for id, record in records.items()]
    others, own = writes[:-1], writes[-1:]
    write: Any = ViewBucket.advance_in_memory if can_rebuild(commit, records) else Bucket.advance
    groups = [others[n : n + _WRITES_AT_ONCE] for n in range(0, len(others), _WRITES_AT_ONCE)]
    for group in (*groups, own):
        each = [write(bucket, key, record, state.seq) for bucket, key, record in group]
        await (each[0] if len(each) == 1 else asyncio.gather(*each))
        reach("record.after")


async def export_conversation(bus: Bus, state: State, commit: Commit) -> None:
    """Have the host save the conversation as a text file, before the journal is erased.

    It is safe to repeat: the job's id is fixed, and the host never overwrites the file.
    """
    agent = state.agent
    assert agent is not None
    parts, is_worth_keeping = [markdown_title(agent.id, None)], False
    turns = TurnGrouper()
    async for event in all_events(Client(bus).history, agent.id, None):
        # A `holon run` that failed before the first reply has nothing that its caller lacks.
        is_message = event.type == "message_admitted" and event.provenance["origin"] != "runtime"
        is_worth_keeping |= event.type == "replied" or (is_message and not agent.temporary)
        if event.type != "call_finished":  # Tool output is left out, since it may be gigabytes.
            parts += [markdown(ready, visible) for ready in turns.add(event)]
    parts += [markdown(held, visible) for held in turns.rest()]
    if is_worth_keeping:
        blob = await bus.codec.put_blob("".join(parts).encode(errors="replace"))
        action = SaveConversation(blob=blob, name=f"{commit.at:%Y%m%d-%H%M%S-%f}")
        job_id = derive_id("job", commit.id, action.op)
        job = Job(id=job_id, agent_id=agent.id, action=action, answered=False)
        await bus.store(layout.jobs_queue(agent.host).subject, job, job.id)
