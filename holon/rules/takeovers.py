"""Workers that die holding a claim, and finding the message that kills them.

One crash ends every turn on that worker, so it proves nothing of any one. With each further crash a
turn runs among fewer others, and at last alone, as a suspect. If that dies too it takes one
message, then two, then four. Only a message that kills by itself, again and again, is set aside.
"""

from math import inf

from holon.events import TakenOver
from holon.rules import turns
from holon.rules.delivery import next_batch, set_aside
from holon.state import State
from holon.step import Step

COMPANY = (inf, inf, inf, 32, 8)
"""By crashes. Were all that died together to run alone at once, they would take hours to."""
CRASHES_TO_SUSPECT = len(COMPANY)
CRASHES_ALONE = 3


def company(state: State) -> float:
    """How many agents may be at work on the worker that runs this turn."""
    thread = state.threads.get(state.turn.thread) if state.turn else None
    return 1 if thread and thread.suspect else COMPANY[min(state.crashes, len(COMPANY) - 1)]


def take_over(step: Step) -> None:
    thread = step.state.threads.get(step.turn.thread) if step.state.turn else None
    if thread is None:
        return
    crashes = step.state.crashes + 1
    taken = TakenOver(thread=thread.id, crashes=0, suspect=True, sifting=thread.suspect)
    if not thread.suspect:
        soon = crashes < CRASHES_TO_SUSPECT
        step.emit(taken.but(crashes=crashes, suspect=False) if soon else taken)
        return
    if thread.at_once != 1 and len(thread.unread) > 1:
        step.emit(taken)
        return
    step.emit(taken.but(crashes=crashes % CRASHES_ALONE))
    if crashes < CRASHES_ALONE:
        return
    batch = () if step.turn.calls else next_batch(thread, 0)
    if not batch:
        turns.fail(step, "Workers keep dying on this turn. `holon daemon logs` may say why.")
        return
    why = "A worker died each time it was tried: `holon daemon logs` may say why."
    set_aside(step, thread.id, batch[0].id, why)
