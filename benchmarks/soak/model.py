"""The scripted model. It knows a conversation by its objective, and notes what it is sent."""

import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from benchmarks.model_server import Delta, call, say, wait_for

_OBJECTIVE = re.compile(r"for WorkItem work_\w+\..*?Objective: ([a-z]+):(\d+)")
_INPUT = re.compile(r"input-(\d+)")
_COMMANDS = {"change": 2, "issue": 2, "child": 1}
ANSWER, EARLY, LATE = "the-answer", "the-early-event", "the-late-event"
MISSED = "may have missed events on release:early"


class Model:
    def __init__(self) -> None:
        self.unheard: set[int] = set()
        """The numbers of the inputs that should reach it, and have not."""
        self.calls = Counter[str]()
        """How often each open WorkItem has called it, by objective."""
        self.waits: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.completes: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.done = Counter[str]()
        """How many items of each kind completed, and how many commands ran, and in worktrees."""
        self.waiter_saw: set[str] = set()
        self.lacking: dict[str, list[str]] = {}
        """The last messages of each item that completed without the output of all its commands."""

    async def script(self, request: str) -> AsyncIterator[Delta]:
        if '"tools":' not in request:
            yield say("A summary: input came, and was dealt with.")
            return
        self.unheard.difference_update(map(int, _INPUT.findall(request)))
        if not (objectives := _OBJECTIVE.findall(request)):
            yield say("Noted. " * 30)
            return
        kind, number = objectives[-1]
        name = f"{kind}:{number}"
        self.calls[name] += 1
        steps = self._steps(kind, number, request)
        if self.calls[name] <= len(steps) or kind == "follower":
            yield (step := steps[min(self.calls[name], len(steps)) - 1])
            if step["tool_calls"][0]["function"]["name"] == "WaitFor":
                self.waits[name].set()
            return
        if self.calls[name] == len(steps) + 1:
            self.done[kind] += 1
            self.done["commands"] += (outputs := request.count(f"ran-{number}-in"))
            if outputs < _COMMANDS.get(kind, 0):
                messages = json.loads(request)["messages"][-8:]
                self.lacking[name] = [str(one.get("content"))[:400] for one in messages]
            self.done["in worktrees"] += len(
                re.findall(rf"ran-{number}-in \S*/worktrees/", request)
            )
        yield call("CompleteWorkItem", report=f"{name} is done. " + "It was checked. " * 30)
        self.completes[name].set()

    def _steps(self, kind: str, number: str, request: str) -> list[Delta]:
        """Return the replies that come before the one that completes the item."""
        # Only a command that ran prints "ran-N-in".
        show = f"n={number}; echo ran-$n-in $PWD; seq 300"
        write = _command(f"head -c 2000 /dev/urandom | od >{kind}-{number}.txt && {show}")
        remove = _command(f"rm {kind}-{number}.txt && {show}")
        match kind:
            case "follower":
                return [wait_for(f"feed:{number}")]
            case "sleeper":
                return [wait_for("deploy:quiet")]
            case "change":
                return [write, wait_for(f"review:{number}"), remove]
            case "issue":
                timer = call("CreateTimer", summary="Look again.", after_ms=500)
                child = call("SpawnAgent", initial_message=f"child:{number}")
                waits = [call("WaitFor", wake=on, reason="it") for on in ("timer", "task_result")]
                return [write, timer, waits[0], remove, child, waits[1]]
            case "waiter":
                self.waiter_saw |= {one for one in (ANSWER, EARLY, MISSED, LATE) if one in request}
                question = call("WaitFor", wake="operator_input", reason="May I release?")
                return [question, wait_for("release:early"), wait_for("release:late")]
        return [_command(show)]


def _command(cmd: str) -> Delta:
    return call("ExecCommand", cmd=cmd, yield_time_ms=120_000)
