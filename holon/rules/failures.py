"""A model call that brought no reply: whether the agent parks, or one thread stops or tries again.

A request that is rejected goes to the inbox. If it is rejected again, its messages are tried one,
two, then four at a time, and the first that is rejected by itself is set aside.
"""

from holon.events import CeilingSet, RequestRejected, RunChanged, Shown
from holon.exchange import Failure
from holon.rules import parking, turns
from holon.rules.delivery import set_aside
from holon.state import Ceiling, Thread
from holon.step import Step


def on_failure(step: Step, failure: Failure) -> None:
    thread = step.state.threads[step.turn.thread]
    has_answered = thread.rounds or (thread.id in step.state.items and thread.history)
    if failure.kind != "setup" and failure.kind != "unavailable":
        turns.fail(step, failure.text)
    elif _has_own_model(step, thread) and (failure.kind == "setup" or not has_answered):
        step.emit(RunChanged(thread=thread.id, run=thread.run.but(model=None)))
        note = f"{thread.run.model} was for this run alone: the agent's own model is used from now."
        turns.fail(step, f"{failure.text}\n{note}")
    else:
        parking.park(step, failure.kind, failure.text, failure.fingerprint, failure.retry_after)


def _has_own_model(step: Step, thread: Thread) -> bool:
    """Parking for it would hold up the agent's other work. A temporary agent has none."""
    usual = step.agent.model or step.settings.model.default
    return not step.agent.temporary and thread.run.model not in (None, usual)


def on_rejection(step: Step, text: str, shown: tuple[Shown, ...]) -> None:
    thread = step.state.threads[step.turn.thread]
    if not shown:
        turns.fail(step, text)
    elif not thread.rejected:
        step.emit(RequestRejected(thread=thread.id))
        turns.fail(step, f"{text}\nIf that happens again, the message to blame is set aside.")
    elif len(shown) > 1:
        step.emit(RequestRejected(thread=thread.id, sifting=True))
    else:
        set_aside(step, thread.id, shown[0].id, f"The provider rejects it: {text}")


def on_overflow(step: Step, ceiling: Ceiling, text: str) -> None:
    """The provider counts more tokens than we do: aim lower, for as long as that shortens it."""
    old = step.state.ceiling
    if old and old.model == ceiling.model and ceiling.refused >= old.refused:
        step.emit(CeilingSet(ceiling=None))
        advice = "Even without its history it does not fit: use a larger model or fewer tools."
        turns.fail(step, f"{text}\n{advice}")
    else:
        step.emit(CeilingSet(ceiling=ceiling))
