"""The input: rounds of 1,000 in a fixed mix, and two items that sleep through all of them."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from benchmarks.rig import eventually
from benchmarks.soak.model import ANSWER, EARLY, LATE, MISSED, Model
from benchmarks.user_daemon import UserDaemon, execute
from benchmarks.webhook_sender import WebhookSender
from holon.engine.inputs import Schedule, WorkFields
from holon_bus.transport import layout

MIX = {
    "unmatched events": 888,
    "unmatched events of 300 kB": 1,
    "events that an item follows": 100,
    "events for a subscription": 3,
    "events that open an item": 1,
    "events that an item waits for": 1,
    "items from the operator": 1,
    "prompts": 4,
    "timers": 1,
}
ROUND = sum(MIX.values())
FOLLOWERS, SOURCES, OPEN_ROUNDS, SSE_CLIENTS = 4, 3, 3, 6
PATIENCE = 300
"""Seconds after which work counts as stalled."""
_STREAMS = ("/api/changes/stream", "/api/events/stream", "/api/agents/dev/events/stream?live=true")
_LISTS = ("/api/agents/list", "/api/agents/dev/work-items", "/api/agents/dev/tasks", "/api/events")


class Workload:
    def __init__(self, holon: UserDaemon, model: Model, http: httpx.AsyncClient, seed: int) -> None:
        self._holon, self._client, self._model, self._http = holon, holon.client, model, http
        self._random, self._numbers = random.Random(seed), itertools.count()
        self._senders: list[WebhookSender] = []
        self._long_lived: dict[str, str] = {}
        self._open_rounds = asyncio.Semaphore(OPEN_ROUNDS)
        self._streams: list[httpx.Response] = []
        self._stream_paths = itertools.cycle(_STREAMS)

    @property
    def refusals(self) -> int:
        return sum(sender.refusals for sender in self._senders)

    async def set_up(self) -> None:
        client, repository = self._client, self._holon.rig.home.path.parent / "repository"
        repository.mkdir()
        for number in range(50):
            (repository / f"module_{number}.py").write_text(f"value = {number}\n" * 50)
        git = "git", "-C", str(repository), "-c", "user.name=Soak", "-c", "user.email=a@example.com"
        for command in ("init -q", "add .", "commit -qm start"):
            await execute(self._holon.rig, *git, *command.split())
        for agent_id in ("dev", "ops", "watch"):
            await client.agents.create(agent_id)
        await client.agents.attach_workspace("dev", str(repository))
        await client.subscriptions.add("dev", "issue:*", open_work_item="{resource}")
        await client.subscriptions.add("ops", "alert:*")
        for number in range(SOURCES):
            self._senders.append(await WebhookSender.add_source(self._holon, f"source-{number}"))
        followers = {f"follower:{number}": "watch" for number in range(FOLLOWERS)}
        for name, agent_id in ({"waiter:0": "ops", "sleeper:0": "ops"} | followers).items():
            item = await client.work.create(agent_id, WorkFields(objective=name))
            self._long_lived[name] = item.id
            await _within_patience(self._model.waits[name].wait(), f"{name} to wait")
        await self._publish("release:early", EARLY)

    async def run(self, rounds: int, after_round: Callable[[int], Awaitable[None]]) -> None:
        """Send rounds as fast as they are routed, with a few rounds' items open at a time."""
        bus, ends = self._client.bus, [0, 0]

        async def has_caught_up() -> bool:
            return await bus.routed_until() >= ends[-2]

        async with asyncio.TaskGroup() as group:
            for number in range(1, rounds + 1):
                await self._open_rounds.acquire()
                await eventually(has_caught_up, PATIENCE)
                group.create_task(self._work(number))
                await asyncio.gather(self._send_events(), self._act_as_operator())
                ends = [ends[-1], await bus.events_end()]
                await after_round(number * ROUND)
        for stream in self._streams:
            await stream.aclose()

    async def finish(self, rounds: int) -> list[str]:
        """Wake the two items that have slept throughout. Return all that went wrong."""
        client, model, faults = self._client, self._model, []
        await _within_patience(self._holon.until_at_rest(), "the last input")
        for name in ("waiter:0", "sleeper:0"):
            if model.calls[name] != 1:
                faults.append(f"{name} was woken {model.calls[name] - 1} times for nothing.")
        is_dropped = (await client.bus.connection.state(layout.EVENTS))["first_seq"] > 1
        await self._publish("release:late", LATE)
        await client.agents.prompt("ops", ANSWER, work_item_id=self._long_lived["waiter:0"])
        await self._publish("deploy:quiet", self._expected())
        for name in ("waiter:0", "sleeper:0"):
            await _within_patience(model.completes[name].wait(), f"{name} to wake")

        async def only_followers_are_open() -> bool:
            items = (await client.bus.work_items.all()).values()
            return sum(item.state == "open" for item in items) == FOLLOWERS and not model.unheard

        with contextlib.suppress(TimeoutError):
            await eventually(only_followers_are_open, 60)
        if not await only_followers_are_open():
            faults.append(f"Items are still open, or {len(model.unheard)} inputs were not heard.")
        if model.waiter_saw != {ANSWER, LATE, MISSED if is_dropped else EARLY}:
            faults.append(f"The item that waited for the operator saw {sorted(model.waiter_saw)}.")
        wanted = Counter(change=rounds, issue=rounds, child=rounds, commands=5 * rounds)
        if any(model.done[name] != count for name, count in wanted.items()):
            faults.append(f"The work done is {dict(model.done)}, and should be {dict(wanted)}.")
        for name, messages in [*model.lacking.items()][:3]:
            faults.append(f"{name} lacks a command's output. It was last sent: {messages}")
        return faults + ["No item used a worktree."] * (not model.done["in worktrees"])

    async def _work(self, number: int) -> None:
        """Open two items in one repository, one by the operator and one by an event."""
        model, names = self._model, [f"{kind}:{number}" for kind in ("change", "issue", "child")]
        await self._post("/api/control/agents/dev/work-items", objective=names[0])
        await self._publish(names[1], "It is broken.")
        await _within_patience(model.waits[names[0]].wait(), f"{names[0]} to wait")
        await self._publish(f"review:{number}", "Approved.")
        for name in names:
            await _within_patience(model.completes[name].wait(), f"{name} to complete")
        self._open_rounds.release()

    async def _send_events(self) -> None:
        def some(kind: str, resource: Callable[[], str], text: Callable[[], str]) -> None:
            for _ in range(MIX[kind]):
                events.append({"resource": resource(), "id": next(self._numbers), "text": text()})

        def build() -> str:
            return f"build:{next(self._numbers)}"

        events, chance = list[dict[str, Any]](), self._random
        some("unmatched events", build, lambda: "x" * chance.randint(200, 1800))
        some("unmatched events of 300 kB", build, lambda: chance.randbytes(150_000).hex())
        feeds = [f"feed:{number}" for number in range(FOLLOWERS)]
        some("events that an item follows", lambda: chance.choice(feeds), self._expected)
        some("events for a subscription", lambda: f"alert:{next(self._numbers)}", self._expected)
        chance.shuffle(events)
        shared = iter(events)
        await asyncio.gather(*(sender.send(shared, connections=6) for sender in self._senders))

    async def _act_as_operator(self) -> None:
        """Ask questions, set a timer, read lists, and replace the oldest of the SSE clients."""
        for _ in range(MIX["prompts"]):
            await self._post("/api/control/agents/main/prompt", text=self._expected())
        await self._client.timers.create("main", self._expected(), Schedule(duration_ms=1000))
        (await self._http.get(self._random.choice(_LISTS))).raise_for_status()
        request = self._http.build_request("GET", next(self._stream_paths))
        # These never read, like the tab of a laptop that has been closed.
        self._streams.append((await self._http.send(request, stream=True)).raise_for_status())
        if len(self._streams) > SSE_CLIENTS:
            await self._streams.pop(0).aclose()

    def _expected(self) -> str:
        """Return a text that the model must be sent."""
        self._model.unheard.add(number := next(self._numbers))
        return f"input-{number} is something to look at."

    async def _publish(self, resource: str, text: str) -> None:
        await self._senders[0].send(iter([{"resource": resource, "text": text}]), connections=1)

    async def _post(self, path: str, **body: str) -> None:
        (await self._http.post(path, json=body)).raise_for_status()


async def _within_patience(waiting: Awaitable[object], what: str) -> None:
    try:
        await asyncio.wait_for(waiting, PATIENCE)
    except TimeoutError:
        raise TimeoutError(f"It took over {PATIENCE} s for {what}.") from None
