"""The operator and the outside world, who reach Holon through its gateways alone.

Each agent has several WorkItems at once, and is given another whenever one ends. An item gets
bursts of input, and after each burst nothing more is sent to it until the model has had all of it:
so no later input can hide a stall. Some of its turns are aborted, and some items of any agent
depend on it.
"""

import asyncio
import contextlib
import itertools
import json
import random
import re
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass, field

from chaos import coverage
from chaos.ledger import GENERAL, RESULTS, Changes, Sent, agent_names
from chaos.model import ASK_RULE
from holon_bus.server.embedded_config import HOST

WAYS = {"prompt": 58, "event": 40, "enqueue": 2}
ORDERS = {
    "note": 908,
    "command": 10,
    "write": 12,
    "edit": 12,
    "connect": 5,
    "block": 3,
    "background": 10,
    "timer": 12,
    "approve": 10,
    "deny": 8,
    "child": 10,
}
BURSTS, BURST = (2, 4), (1, 48)
ABORTED_BURSTS, ROUNDS_WITH_DEPENDENT, CANCELLED_ROUNDS = 0.3, 0.6, 0.15
LOOK_SECONDS = 10
_DECISIONS = {"approve": "approve", "deny": "deny", "connect": "approve", "block": "deny"}
_TO_ANSWER = re.compile("Workers keep dying|^Aborted|was to start after it|was waiting for it")


class GaveUp(Exception):
    pass


@dataclass
class Item:
    opening: Sent
    id: str
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def path(self):
        return f"/api/control/agents/{self.opening.agent}/work-items/{self.id}"


def is_excused(view, before):
    """An item that changes, or waits for another's directory, has five times the patience.

    On a busy machine, a move to a worktree and the calls after it can take minutes.
    """
    return view.get("held_by") is not None or before not in (None, view)


class Senders:
    def __init__(self, options, fleet, model, ledger):
        self._options, self._fleet, self._model, self._ledger = options, fleet, model, ledger
        self._numbers = itertools.count(1)
        self._ports = sorted(fleet.ports)
        self._one_of_each = iter(ORDERS)
        self.agents = agent_names(options)
        model.unpaired.update(self.agents)
        self.accepted = 0
        self.decided_elsewhere = set()
        """The agents whose asks are not decided through the inbox."""
        self._rounds = []
        self._enqueuing = defaultdict(asyncio.Lock)
        self._kinds_of_dependent = itertools.cycle(
            itertools.product(("after", "await"), (True, False))
        )

    async def create_agents(self):
        policy = {"rules": [ASK_RULE], "budget": {"tokens_per_day": 10**12}}
        policy["writable"] = [str(self._model.marks_file)]
        at_once = asyncio.Semaphore(8)

        async def create(agent, host):
            path = f"/api/control/agents/{agent}"
            async with at_once:
                body = {"host": host, "new_host": True}  # Its worker may not have joined yet.
                await self._http(f"{path}/create", body, f"create-{agent}")
                await self._http(f"{path}/policy", {"policy": policy}, f"policy-{agent}")
                # Its items then move to worktrees, while the others' wait for the AgentHome.
                if self.agents.index(agent) % 2:
                    repository = await asyncio.to_thread(self._new_repository, agent)
                    await self._http(
                        f"{path}/workspace/attach", {"path": repository}, f"ws-{agent}"
                    )

        await asyncio.gather(*map(create, self.agents, itertools.cycle(self._fleet.hosts)))

    def _new_repository(self, agent):
        git = ["git", "-C", folder := self._model.marks_file.parent / "repositories" / agent]
        folder.mkdir(parents=True)
        subprocess.run([*git, "init", "-q"], check=True)
        author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        subprocess.run([*git, *author, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
        return str(folder)

    async def work(self, enough, makes_up=False):
        async with asyncio.TaskGroup() as group:
            inbox = group.create_task(self._tend_inbox(group))
            await asyncio.gather(*self.lanes(enough))
            if makes_up:
                await self._make_up()
            inbox.cancel()

    async def _make_up(self):
        """Bring about what has not happened yet, one thing at a time and with no fault."""
        ledger = self._ledger
        with contextlib.suppress(GaveUp):
            missing = coverage.missing(ledger, self.agents)
            if missing and not (ledger.stalls or ledger.refusals):
                item = await self._open(self.agents[0], "round")
                for order in filter(None, map(coverage.ORDERS.get, missing)):
                    await self._heard(item, [await self._say(item, "prompt", order)])
                if coverage.ABORT in missing:
                    await self._abort_in_a_call(item)
                await self._heard(item, [await self._say(item, "event", "finish")])
                await self._closed(item)
        ledger.never_happened = coverage.missing(ledger, self.agents)

    async def _abort_in_a_call(self, item):
        await self._until(item, "come to rest", lambda view: view["activity"] == "waiting")
        talk = item.opening.talk
        prompting = asyncio.create_task(self._say(item, "prompt", "note"))
        try:
            async with (
                asyncio.timeout(self._options.patience),
                self._model.holding(lambda call: call.talk == talk),
            ):
                await prompting
                await self._abort(item)
        except TimeoutError:
            raise self._stalled(f"{talk} has had no turn to abort") from None

    def lanes(self, enough):
        places = itertools.product(self.agents, range(self._options.items))
        return [self._keep_busy(*place, enough) for place in places]

    async def _keep_busy(self, agent, lane, enough):
        dice = random.Random(f"{self._options.seed} {agent} {lane}")
        with contextlib.suppress(GaveUp):
            while not enough():
                self._rounds.append(item := await self._open(agent, "round"))
                needed, dependent = [], None
                try:
                    # The first two have one, in their own agent and in another.
                    if dice.random() < ROUNDS_WITH_DEPENDENT or len(self._rounds) <= 2:
                        dependent, needed = await self._open_dependent(item, dice)
                    await self._round(item, dice, enough)
                finally:
                    item.ended.set()
                for one in needed:
                    await one.ended.wait()
                if dependent:
                    await self._closed(dependent)

    async def _open(self, agent, kind, needed=()):
        opening = self._new(agent, "", "item")
        opening.talk = f"{kind}-{opening.number}"
        opening.needs = tuple(one.opening.number for one in needed)
        ids, body = [one.id for one in needed], {"objective": opening.talk}
        if kind == "await":
            body["objective"] += f" {ids[0]}"
        elif kind == "after":
            body["after"] = ids
        made = await self._send(opening, f"/api/control/agents/{agent}/work-items", body)
        return Item(opening, made["id"])

    async def _open_dependent(self, item, dice):
        """Open an item that starts after this and a recent one, or whose model waits for this."""
        kind, is_own = next(self._kinds_of_dependent)
        others = [agent for agent in self.agents if agent != item.opening.agent]
        agent = item.opening.agent if is_own or not others else dice.choice(others)
        recent = dice.choice(self._rounds[-2 * len(self.agents) * self._options.items :])
        needed = [item, recent] if kind == "after" and recent is not item else [item]
        return await self._open(agent, kind, needed), needed

    async def _say(self, item, way, order):
        agent, talk = item.opening.agent, item.opening.talk
        sent = self._new(agent, GENERAL if way == "enqueue" else talk, way, order)
        text, to_item = f"input-{sent.number}-{order}", {"work_item_id": item.id}
        path, body = {
            "prompt": (f"/api/control/agents/{agent}/prompt", {"text": text} | to_item),
            "event": ("/api/events", {"resource": f"chaos:{talk}", "data": text}),
            "enqueue": (f"/api/agents/{agent}/enqueue", {"text": text}),
        }[way]
        # All of an agent's rounds share its general conversation, whose order is checked too.
        async with self._enqueuing[agent] if way == "enqueue" else contextlib.nullcontext():
            await self._send(sent, path, body)
        return sent

    async def _abort(self, item):
        abort = self._new(item.opening.agent, item.opening.talk, "abort")
        await self._send(abort, f"{item.path}/abort", {}, may_be_late=True)

    async def _round(self, item, dice, enough):
        # The first burst does not wait for the item's first turn, so it races with its WaitFor.
        for _ in range(dice.randint(*BURSTS)):
            burst = []
            for way in dice.choices([*WAYS], WAYS.values(), k=dice.randint(*BURST)):
                [order] = dice.choices([*ORDERS], ORDERS.values())
                if self._model.is_lying_in_wait and not burst:  # A staged fault needs a command.
                    order = "command"
                order = "note" if way == "enqueue" else next(self._one_of_each, order)
                burst.append(await self._say(item, way, order))
            if dice.random() < ABORTED_BURSTS:
                await self._abort(item)
            await self._heard(item, burst)
            if enough():
                break
        if dice.random() < CANCELLED_ROUNDS:
            await self._cancel(item)
        else:
            # As an event, the order to finish comes last. An operator's would pass events that are
            # still unread, after a crash, and an item may be completed without reading those.
            await self._heard(item, [await self._say(item, "event", "finish")])
        await self._closed(item)

    async def _cancel(self, item):
        """Cancel an item once it waits, since a reply that is in flight would be discarded."""
        await self._until(item, "come to rest", lambda view: view["activity"] == "waiting")
        decision = self._new(item.opening.agent, item.opening.talk, "decision")
        body = {"report_text": f"report-{item.opening.number}"}
        await self._send(decision, f"{item.path}/cancel", body)

    async def _heard(self, item, burst):
        model, agent, view = self._model, item.opening.agent, None
        began = excused = time.monotonic()

        def missing():
            unheard = [one for one in burst if one.number not in model.heard]
            owed = [one for one in burst if one.order in RESULTS and one not in unheard]
            return unheard + [one for one in owed if one.number not in model.told]

        while left := missing():
            model.changed[agent].clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await model.changed[agent].wait()
            # Calls for the agent's other items must not hide that this one has stalled.
            silence = time.monotonic() - max(excused, model.last_called[item.opening.talk])
            self._ledger.note_silence(silence)
            before, view = view, await self._view(item) if silence > LOOK_SECONDS else None
            if view and is_excused(view, before):
                excused = time.monotonic()
            elif silence > self._options.patience and (left := missing()):
                raise self._stalled(
                    f"{agent} owes {[f'{s.way} {s.number} {s.order}' for s in left]}"
                )
            self._ledger.longest_wait = max(self._ledger.longest_wait, time.monotonic() - began)
            if time.monotonic() - began > 5 * self._options.patience:
                raise self._stalled(f"{agent} is at work, but never calls the model with {left[0]}")

    async def _closed(self, item):
        view = await self._until(item, "closed", lambda view: view["state"] != "open")
        found = await self._http(f"{item.path.replace('/control', '')}/changes")
        signs = {"added": "+", "removed": "-"}
        files = {
            file["path"]: [
                signs.get(line["kind"], " ") + line["text"]
                for hunk in file["hunks"]
                for line in hunk["lines"]
            ]
            for file in found["files"]
        }
        self._ledger.change_sets[item.opening.talk] = Changes(files, tuple(found["notes"]))
        return view

    async def _until(self, item, what, holds):
        options, pause, view = self._options, 0.2, None
        began = excused = time.monotonic()
        while time.monotonic() < min(excused + options.patience, began + 5 * options.patience):
            await asyncio.sleep(pause := min(pause * 1.5, 2))
            before, view = view, await self._view(item)
            if holds(view):
                return view
            excused = time.monotonic() if is_excused(view, before) else excused
            self._ledger.note_silence(time.monotonic() - excused)
        name = f"{item.opening.talk} ({item.id} of {item.opening.agent})"
        raise self._stalled(f"{name} has not {what}: it is {view['activity']}")

    async def _view(self, item):
        return await self._http(item.path.replace("/control", ""))

    def _stalled(self, what):
        self._ledger.stalls.append(f"After {self._options.patience} s, {what}")
        return GaveUp()

    async def _tend_inbox(self, group):
        known = set()
        while True:
            with contextlib.suppress(GaveUp):
                for ask in await self._http("/api/inbox?limit=1000"):
                    if ask["id"] not in known:
                        known.add(ask["id"])
                        group.create_task(self._attend(ask))
            await asyncio.sleep(0.5)

    async def _attend(self, ask):
        path, agent = f"/api/inbox/{ask['id']}", ask["agent_id"]
        with contextlib.suppress(GaveUp):
            if ask["kind"] == "approval":
                if agent not in self.decided_elsewhere:
                    number = re.search(r"\bn=(\d+)", json.dumps(ask["approval"]))[1]
                    asked = self._ledger.sent[int(number)]
                    decision = self._new(agent, asked.talk, "decision", _DECISIONS[asked.order])
                    self._note_decision(asked)
                    # An abort that stops a command withdraws the ask about its connection.
                    is_held = asked.order != decision.order
                    await self._send(decision, f"{path}/{decision.order}", {}, may_be_late=is_held)
                return
            self._ledger.reported.append(ask["text"])
            if _TO_ANSWER.search(ask["text"]):  # A prompt to its item may have answered it by now.
                await self._http(f"{path}/answer", {"text": "Go on."}, ask["id"], may_be_late=True)

    def _note_decision(self, asked):
        is_unstarted = asked.order == "approve" and asked.number not in dict(self._model.marks())
        if is_unstarted or asked.order == "connect":
            self._ledger.approved.add(asked.number)

    def _new(self, *fields):
        sent = Sent(next(self._numbers), *fields)
        self._ledger.sent[sent.number] = sent
        return sent

    async def _send(self, sent, path, body, may_be_late=False):
        answer = await self._http(path, body, f"input-{sent.number}", may_be_late)
        sent.accepted = time.monotonic()
        self.accepted += 1
        return answer

    async def _http(self, path, body=None, key="", may_be_late=False):
        """Tries one gateway after another, with the same key, until one answers for good."""
        deadline, first = time.monotonic() + self._options.patience, random.randrange(60)
        tries = 0
        while True:
            try:
                async with asyncio.timeout(min(2 + tries, 10)):
                    port = self._ports[(first + tries) % len(self._ports)]
                    status, answer = await self._request(port, path, body, key)
            except (OSError, ValueError, IndexError) as error:
                status, answer = 503, repr(error)
            if status < 300 or (status == 409 and may_be_late):
                return answer
            if status < 500 and status != 429:
                if tries and status == 409 and re.search("already (appr|deni)", answer["error"]):
                    self._ledger.counts["retried decisions that were answered with 409"] += 1
                    return answer
                self._ledger.refusals.append(f"{path} was refused with {status}: {answer}")
                raise GaveUp
            if status == 500:
                self._ledger.counts["requests that were answered with 500"] += 1
            if time.monotonic() > deadline:
                raise self._stalled(f"no gateway takes {path}: {answer}")
            self._ledger.counts["requests sent again"] += 1
            await asyncio.sleep(min(0.05 * tries, 0.5))
            tries += 1

    async def _request(self, port, path, body, key):
        """By hand, since an HTTP library would take a tenth of the CPU that Holon needs."""
        data = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'POST' if data else 'GET'} {path} HTTP/1.0\r\nHost: {HOST}:{port}\r\n"
            f"Authorization: Bearer {self._fleet.token}\r\nIdempotency-Key: {key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(head.encode() + data)
            head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(answer)
