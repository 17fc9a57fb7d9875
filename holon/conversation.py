"""A thread's conversation, rebuilt from the commits that hold it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from holon import events as ev
from holon.envelopes import defuse, envelope
from holon.exchange import CallResult, Entry, Reply, Told
from holon.messages import Message

Commits = Mapping[int, ev.Commit]
"""By address."""


@dataclass
class Round:
    """What the model was told, its reply, and the results of the reply's calls."""

    address: int
    replied: ev.Replied
    results: dict[str, CallResult] = field(default_factory=dict)


def rounds(history: Iterable[int], commits: Commits) -> list[Round]:
    found: list[Round] = []
    for address in history:
        for event in commits[address].events:
            if isinstance(event, ev.Replied):
                found.append(Round(address, event))
            elif isinstance(event, ev.CallFinished) and found:
                found[-1].results[event.result.call_id] = event.result
    return found


def find_message(shown: ev.Shown, commits: Commits) -> Message:
    admitted = (e for e in commits[shown.address].events if isinstance(e, ev.MessageAdmitted))
    return next(event.message for event in admitted if event.message.id == shown.id)


def told(briefing: str, messages: Iterable[Message]) -> list[Told]:
    parts = [briefing] if briefing else []
    parts += [envelope(m.origin, m.text, at=f"{m.created_at:%FT%TZ}") for m in messages]
    return [Told(text="\n".join(parts))] if parts else []


def entries(past: Iterable[Round], commits: Commits, opened: int | None) -> list[Entry]:
    """Only the current turn, `opened` at that address, keeps its briefing: older ones are stale."""
    found: list[Entry] = []
    for round_ in past:
        replied = round_.replied
        briefing = ""
        if replied.opening:
            stale = "" if replied.shown else "(A new turn began.)"
            briefing = replied.opening.briefing if round_.address == opened else stale
        found += told(briefing, (find_message(shown, commits) for shown in replied.shown))
        found += _answered(replied.reply, round_.results)
    return found


def _answered(reply: Reply, results: Mapping[str, CallResult]) -> list[Entry]:
    if not reply.calls and not reply.text.strip():
        return []
    ordered = (results[call.id] for call in reply.calls)
    return [reply, *(result.but(text=defuse(result.text)) for result in ordered)]
