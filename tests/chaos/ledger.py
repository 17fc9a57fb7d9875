"""What the run itself saw, apart from anything that Holon says of it. Times are monotonic."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

ITEM_STARVED_SECONDS, PAUSE_SECONDS = 45, 12
"""The pause outlasts the time between two looks at an item."""
GENERAL = "general"
CONNECTIONS = ("connect", "block")
"""The orders whose command makes a connection, which the operator allows or denies."""
COMMANDS = ("command", "background", "child", "approve", "deny", "write", *CONNECTIONS)
"""The orders that lead to a command."""
WRITES = ("write", "edit")
"""The orders that make a file, by a command or by a file tool."""
RESULTS = (*COMMANDS, "edit", "timer")
"""The orders whose outcome the model must be told."""


def agent_names(options):
    return [f"a{n:02}" for n in range(options.agents)]


@dataclass
class Sent:
    """One input. Its number is in its text, and in all that comes of it."""

    number: int
    agent: str
    talk: str
    """The conversation that it is meant for."""
    way: str
    """item, prompt, event, enqueue, chat, decision, abort, or engine for a step of its script."""
    order: str = "note"
    accepted: float | None = None
    needs: tuple[int, ...] = ()
    """For an item that depends on others, the numbers of the inputs that opened those."""


@dataclass
class Call:
    """One request that the model server received."""

    agent: str
    talk: str
    item: str | None
    received: float
    inputs: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    unknown: tuple[int, ...] = ()
    """Those of the results that say that the outcome is not known."""
    issued: tuple[tuple[int, str], ...] = ()
    """The commands of the reply, each with a nonce that no other reply has."""
    hung_up: float | None = None
    answered: float | None = None
    reports: tuple[int, ...] = ()
    """The items whose report it holds."""
    traces_of: frozenset[str] = frozenset()
    """The conversations whose briefings or replies it holds."""


@dataclass
class Fault:
    kind: str
    """Such as "agent kill"."""
    began: float
    ended: float | None = None


@dataclass
class Changes:
    """The change set of a closed item."""

    files: dict[str, list[str]]
    """The lines of each file's diff, with their signs."""
    notes: tuple[str, ...] = ()


@dataclass
class EngineRun:
    """What the engine's own log says of one item."""

    prompts: int
    ran: list[int]
    free: int
    asking: int
    """The numbers of the command that needs no approval, and of the one that does."""
    report: str | None


@dataclass
class Ledger:
    sent: dict[int, Sent] = field(default_factory=dict)
    """In the order of sending."""
    calls: list[Call] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    approved: set[int] = field(default_factory=set)
    """The calls that had left no mark when their approval was sent."""
    called_off: set[int] = field(default_factory=set)
    """The approved calls that, as the model was told, an abort or a prompt kept from starting."""
    reported: list[str] = field(default_factory=list)
    """The text of each entry of the operator's inbox that asked for attention."""
    reached: list[tuple[int, bool]] = field(default_factory=list)
    """Each command's connection that arrived, and whether it had been allowed by then."""
    change_sets: dict[str, Changes] = field(default_factory=dict)
    engine_runs: dict[str, EngineRun] = field(default_factory=dict)
    """Both by conversation."""
    cards: list[str] = field(default_factory=list)
    """For each ask and report that the chat must show, a text that only it has."""
    posted: list[str] = field(default_factory=list)
    """The messages that the chat shows at the end."""
    cron_fires: int = 0
    never_happened: list[str] = field(default_factory=list)
    stalls: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    longest_wait: float = 0
    pause_until: float = 0
    """No fault begins before then, since an item with work due has been silent for long."""
    counts: Counter = field(default_factory=Counter)
    """Things that are allowed, but worth knowing."""

    def note_silence(self, seconds):
        if seconds > ITEM_STARVED_SECONDS:
            self.pause_until = time.monotonic() + PAUSE_SECONDS

    def dues(self):
        """Who had work due, from when until when: a call that was cut off, or an unread prompt."""
        heard = {number: call.received for call in reversed(self.calls) for number in call.inputs}
        found = [(call.agent, call.received, call.hung_up) for call in self.calls if call.hung_up]
        return found + [
            (sent.agent, sent.accepted, heard.get(sent.number, math.inf))
            for sent in self.sent.values()
            if sent.way == "prompt" and sent.accepted is not None
        ]
