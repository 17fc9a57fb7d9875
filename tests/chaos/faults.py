"""Strikes a run. The seed fixes the faults' kinds, order and lengths; timing is the machine's."""

import asyncio
import contextlib
import random
import signal
import time

from chaos import partitions
from chaos.ledger import Fault, agent_names
from holon.domain.records import HolonError
from holon.protocol.jobs import FindDirectory, Read
from holon_bus.transport import layout

WEIGHTS = {
    "agent kill": 280,
    "agent freeze": 70,
    "agent long freeze": 25,
    "gateway kill": 110,
    "gateway freeze": 60,
    "gateway long freeze": 8,
    "router kill": 160,
    "router freeze": 60,
    "router long freeze": 15,
    "host kill": 110,
    "host freeze": 55,
    "host long freeze": 5,
    # These stop all work for seconds, and faults that strike an idle system prove little.
    "bus kill": 15,
    "bus freeze": 15,
    "bus long freeze": 2,
}
CLOCK_WEIGHTS = {"clock jump forward": 15, "clock jump back": 10, "laptop sleep": 5}
FORWARD_SECONDS, BACK_SECONDS, SLEEP_SECONDS = (600, 3600), (2, 20), (1, 6)
"""A jump back delays the timers that are set by its length, so it must be short of a stall."""
MOST_AHEAD = 5 * 86_400
"""The bus's clock does not move, so beyond this, retention would take the run's history for old."""
SECONDS = {"kill": (0, 0.4), "freeze": (0.1, 1.5), "long freeze": (5, 11)}
"""How long a process stays away. A long freeze outlasts the ack wait, and so causes takeovers."""
HOLDER_FREEZE, LONE_KILL = "agent freeze of a holder", "agent kill, alone"
STAGED_EVERY = 100
LASTING_SECONDS = 5
"""By then, what was under way when a partition began is done."""
_ANY_READ = Read(agent_id="main", query=FindDirectory(path="/"))
RECOVERY_SECONDS = 15
SETTLE_SECONDS = 6
"""The time until the requests that earlier faults swallowed have timed out."""
STARVED_SECONDS = 25
"""No further fault begins while an agent has made no model call for this long."""
AT_ONCE, GAP = 4, 0.45
SHORTEST_LIFE = 1.5
LED = (layout.JOURNAL,) * 3 + (layout.INBOX,) * 3 + (layout.JOBS, layout.EVENTS, "KV_workitems")


def weights(options):
    chosen = WEIGHTS | ({} if options.steady_clock else CLOCK_WEIGHTS)
    chosen |= partitions.WEIGHTS if options.network else {}
    return {kind: weight for kind, weight in chosen.items() if (options.only or "") in kind}


def plan(seed, count, weights=WEIGHTS):
    """Begins with the staged faults and each kind but freezes, so that a short run has them too."""
    dice = random.Random(seed)
    kinds = dice.choices([*weights], weights.values(), k=count)
    kills = [kind for kind in weights if kind.endswith("kill")]
    others = [kind for kind in weights if kind not in WEIGHTS]
    kinds[2:2] = dice.sample(kills, len(kills)) + dice.sample(others, len(others))
    if "agent kill" in weights:
        for start in range(0, count, STAGED_EVERY):
            kinds[start] = LONE_KILL
        kinds[1:2] = [HOLDER_FREEZE]
    return [(kind, dice.random(), dice.random()) for kind in kinds[:count]]


class Faults:
    def __init__(self, options, fleet, bus, model, ledger):
        self._options, self._fleet, self._bus = options, fleet, bus
        self._model, self._ledger = model, ledger
        self.done = False

    async def strike(self, accepted):
        """Spreads the faults over the inputs, once every agent is at work."""
        options, running = self._options, set()
        calls = self._ledger.calls
        while set(agent_names(options)) - {c.agent for c in calls if c.item and c.answered}:
            await asyncio.sleep(0.1)
        planned = plan(options.seed, options.faults, weights(options))
        async with asyncio.TaskGroup() as group:
            for n, (kind, which, length) in enumerate(planned):
                while accepted() < n * options.inputs / options.faults or len(running) >= AT_ONCE:
                    await asyncio.sleep(0.05)
                while self._is_starved():
                    await asyncio.sleep(0.2)
                if kind in (HOLDER_FREEZE, LONE_KILL):
                    await asyncio.gather(*running)
                    if n >= STAGED_EVERY:
                        await self._settle()
                    await self._strike_holder(kind)
                    continue
                if "lasting" in kind:
                    await asyncio.gather(*running)
                    await self._outlast(kind, which)
                    continue
                if kind in CLOCK_WEIGHTS:
                    self._move_clock(kind, which, length)
                    await asyncio.sleep(GAP * length)
                    continue
                strike = self._impair if kind in partitions.WEIGHTS else self._strike
                running.add(task := group.create_task(strike(kind, which, length)))
                task.add_done_callback(running.discard)
                await asyncio.sleep(GAP * (0.5 + length))
        self.done = True

    async def freeze_holders(self):
        while True:
            await asyncio.sleep(SETTLE_SECONDS)
            await self._strike_holder(HOLDER_FREEZE)

    def _is_starved(self):
        """Faults that come faster than a busy machine recovers would stop all work for good."""
        if time.monotonic() < self._ledger.pause_until:
            return True
        since, silent = time.monotonic() - STARVED_SECONDS, set(agent_names(self._options))
        for call in reversed(self._ledger.calls):
            if call.received < since or not silent:
                break
            silent.discard(call.agent)
        return bool(silent)

    async def _settle(self):
        """Wait until earlier faults delay no agent, since that would delay others in turn."""
        since, due = len(self._ledger.calls), self._due(time.monotonic())
        await asyncio.sleep(SETTLE_SECONDS)
        await self._called_again(due, since, self._options.patience)

    def _due(self, at):
        return {agent for agent, start, end in self._ledger.dues() if start <= at < end}

    async def _strike(self, kind, which, length):
        role, how = kind.split(" ", 1)
        members = self._fleet.of(role)
        is_cluster = role == "bus" and len(members) > 1
        while True:
            now = time.monotonic()
            ready = [m for m in members if not m.struck and now - m.born > SHORTEST_LIFE]
            if is_cluster:
                leader = await self._leader(LED[int(which * len(LED))])
                whole = len(ready) == len(members) and not any(m.struck for m in members)
                ready = [m for m in ready if whole and m.name == leader]
            if ready:
                break
            await asyncio.sleep(0.1)
        kind = f"bus leader {how}" if is_cluster else kind
        with self._away(ready[int(which * len(ready))], kind):
            await asyncio.sleep(_between(SECONDS[how], length))

    async def _impair(self, kind, which, length):
        with self._impaired(kind, which):
            await asyncio.sleep(_between(SECONDS["long " * ("long" in kind) + "freeze"], length))

    async def _outlast(self, kind, which):
        """Keep a partition until agents, hosts and routing have gone on in spite of it."""
        give_up = time.monotonic() + self._options.patience
        # A replica that is still catching up cannot stand in for the server that is cut off.
        while not await self._is_whole():
            if time.monotonic() > give_up:
                self._ledger.stalls.append("The cluster's replicas did not catch up")
                return
            await asyncio.sleep(0.5)
        with self._impaired(kind, which):
            await asyncio.sleep(LASTING_SECONDS)
            since, give_up = len(self._ledger.calls), time.monotonic() + self._options.patience
            while silent := await self._silent_since(since):
                if time.monotonic() > give_up:
                    self._ledger.stalls.append(f"{sorted(silent)} did not go on during a {kind}")
                    break
                await asyncio.sleep(0.5)

    @contextlib.contextmanager
    def _impaired(self, kind, which):
        impaired, links = partitions.impair(kind, self._fleet.network, random.Random(which))
        with self._noted(kind, " ".join(map(">".join, links))), impaired:
            yield

    async def _is_whole(self):
        with contextlib.suppress(HolonError):
            listed = await self._bus.connection.api("STREAM.LIST")
            groups = [stream.get("cluster", {}) for stream in listed["streams"]]
            replicas = [one for group in groups for one in group.get("replicas", ())]
            is_led = not listed.get("missing") and all(group.get("leader") for group in groups)
            return is_led and all(one["current"] for one in replicas)
        return False

    async def _silent_since(self, since):
        calls, sent = self._ledger.calls, self._ledger.sent
        silent = set(agent_names(self._options)) - {call.agent for call in calls[since:]}
        before, after = ({n for c in some for n in c.inputs} for some in (calls[:since], calls))
        if not any(sent[number].way == "event" for number in after - before):
            silent.add("routing")
        for host in self._fleet.hosts:
            try:
                await self._bus.ask_host(host, _ANY_READ, 2)
            except HolonError:
                silent.add(host)
        return silent

    def _move_clock(self, kind, size, length):
        clock, seconds = self._fleet.clock, _between(FORWARD_SECONDS, size)
        if kind == "clock jump back":
            seconds = -_between(BACK_SECONDS, size)
        elif clock.ahead_seconds > MOST_AHEAD:
            seconds = FORWARD_SECONDS[0] / 10
        with self._noted(kind, f"{seconds:+.0f} s"), contextlib.ExitStack() as stack:
            if kind == "laptop sleep":
                stack.enter_context(self._fleet.asleep())
                time.sleep(_between(SLEEP_SECONDS, length))  # The senders and the model sleep too.
            clock.move(seconds)

    async def _leader(self, stream):
        with contextlib.suppress(HolonError):
            info = await self._bus.connection.api(f"STREAM.INFO.{stream}")
            return info.get("cluster", {}).get("leader")

    async def _strike_holder(self, kind):
        """Kill or freeze a worker in a model call, with no other fault until that work resumes."""
        while True:
            async with self._model.holding(_gives_a_round_a_command) as (call, socket):
                if (holder := self._fleet.caller(*socket)) is None:
                    continue
                since = len(self._ledger.calls)
                with self._away(holder, kind):
                    if kind == HOLDER_FREEZE:
                        # It thaws to a reply with a command, which its successor has had too.
                        return await self._taken_over(call, since)
                death = self._ledger.faults[-1].began
            await asyncio.sleep(0.2)  # For the model server to see its callers hang up.
            return await self._called_again(self._due(death), since, RECOVERY_SECONDS + 1)

    async def _taken_over(self, held, since):
        """Wait for a call of the same item. Those of others may still be the frozen worker's."""
        deadline, calls = time.monotonic() + self._options.patience, self._ledger.calls
        while time.monotonic() < deadline and all(c.talk != held.talk for c in calls[since:]):
            await asyncio.sleep(0.1)

    async def _called_again(self, agents, since, seconds):
        deadline, calls = time.monotonic() + seconds, self._ledger.calls
        while time.monotonic() < deadline and agents - {call.agent for call in calls[since:]}:
            await asyncio.sleep(0.1)

    @contextlib.contextmanager
    def _noted(self, kind, detail):
        self._ledger.faults.append(fault := Fault(kind, time.monotonic()))
        with (self._fleet.logs / "faults.log").open("a") as log:
            moved = f"({self._fleet.clock.now():%T} on the moved clock)"
            print(time.strftime("%T"), moved, kind, detail, file=log)
        try:
            yield
        finally:
            fault.ended = time.monotonic()

    @contextlib.contextmanager
    def _away(self, member, kind):
        with self._noted(kind, member.name):
            member.struck = True
            if "kill" in kind:
                member.kill()
            else:
                member.signal(signal.SIGSTOP)
            try:
                yield
            finally:
                member.signal(signal.SIGCONT)
                if member.process is None:
                    member.start()
                member.struck = False


def _gives_a_round_a_command(call):
    return call.issued and call.talk.startswith("round")


def _between(bounds, fraction):
    return bounds[0] + fraction * (bounds[1] - bounds[0])
