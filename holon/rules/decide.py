"""One step of an agent: state and what has happened go in, events and effects come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from holon.events import Opening, Shown
from holon.exchange import Failure, Reply
from holon.inputs import Input
from holon.jobs import Outcome
from holon.messages import Lane
from holon.rules import admission, commands, parking, takeovers, turns
from holon.rules.turns import Want
from holon.settings import Settings
from holon.state import State
from holon.step import Step


@dataclass(frozen=True)
class Arrival:
    lane: Lane
    seq: int
    content: Input | str
    """Text says why the message could not be read."""


@dataclass(frozen=True)
class Thought:
    """A reply, with what the request told the model that the journal does not hold yet."""

    reply: Reply
    shown: tuple[Shown, ...] = ()
    opening: Opening | None = None


@dataclass(frozen=True)
class HostAway:
    text: str


Result = Thought | Failure | Outcome | HostAway


def decide(
    state: State,
    now: datetime,
    seed: str,
    settings: Settings,
    arrivals: Sequence[Arrival] = (),
    results: Mapping[Want, Result] | None = None,
    holder_died: bool = False,
) -> Step:
    step = Step(state, now, seed, settings)
    if holder_died:
        takeovers.take_over(step)
    # Input comes first, so that an abort beats the reply that it raced with.
    for arrival in arrivals:
        if isinstance(arrival.content, Input):
            admission.admit(step, arrival.lane, arrival.seq, arrival.content)
        else:
            admission.refuse(step, arrival.lane, arrival.seq, arrival.content)
    for want, result in (results or {}).items():
        if want in turns.wanted(step.state):
            _take(step, want, result)
    turns.advance(step)
    commands.retire_if_done(step)
    return step


def _take(step: Step, want: Want, result: Result) -> None:
    match result:
        case Thought():
            turns.on_reply(step, result.reply, result.shown, result.opening)
        case Failure():
            turns.on_failure(step, result)
        case HostAway(text=text):
            parking.park(step, "host", text)
        case Outcome():
            assert want.call_id is not None
            turns.on_lookup(step, want.call_id, result)
