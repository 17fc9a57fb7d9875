"""A `holon run` brings its own directory, model and limit, which must touch no other work."""

from holon.inputs import WorkFields
from holon.messages import RunOptions
from holon.rules import work_items
from holon.rules.operator_inbox import QUESTION
from holon.state import State, Thread
from holon.step import Step
from holon.text import headline
from holon.work import GENERAL


def thread_for(step: Step, run: RunOptions, text: str, events_seq: int) -> str:
    """The general conversation, or a new item if the run would disturb what goes on there."""
    if not _would_disturb(step.state, run):
        return GENERAL
    start = Thread(id=step.new_id("work"), began=events_seq, ends_on_reply=True)
    fields = WorkFields(objective=headline(text, 300) or "Do what the operator asks.")
    return work_items.create(step, fields, run.workspace or step.agent.active_workspace, start).id


def _would_disturb(state: State, run: RunOptions) -> bool:
    general = state.threads[GENERAL]
    busy = state.in_turn(GENERAL) or general.ready or general.wait
    differs = general.run.but(id=run.id) != run
    asked = general.wait and general.wait.wake == "operator_input"
    return bool(asked or (busy and (differs or state.open_ask(GENERAL, QUESTION))))
