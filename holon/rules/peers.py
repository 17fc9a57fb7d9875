"""Input that one agent sends to another, or to itself. It never has an operator's authority."""

from holon import inputs
from holon.effects import SendInputTo
from holon.jobs import RESULT_CHARS, Ending, Outcome, Output
from holon.messages import Origin, Priority
from holon.rules.operator_inbox import ask
from holon.step import Step
from holon.text import clip
from holon.work import WorkItem, item_id

CHILDS_REPORT_BYTES = RESULT_CHARS - 6000
MAX_HOPS = 16
"""Messages in a row that agents may cause one another with no word from outside."""


def post(step: Step, agent_id: str, body: inputs.Body) -> None:
    origin = Origin(kind="agent", name=step.state.agent_id)
    given = inputs.Input(id=step.new_id("msg"), created_at=step.now, origin=origin, body=body)
    step.effects.append(SendInputTo(agent_id=agent_id, input=given))


def say(step: Step, agent_id: str, text: str, priority: Priority = "normal") -> str | None:
    """An answer goes to the work that last wrote. Returns why the message was not sent."""
    thread = step.state.threads[step.turn.thread]
    if thread.hops >= MAX_HOPS:
        why = f"agents have passed {MAX_HOPS} messages in a row with no word from outside"
        ask(step, thread.id, "ping_pong", f"Messages are held back: {why}. Answer this to go on.")
        return f"Not sent: {why}. The operator has been told. Finish without it, or wait for them."
    message = inputs.Say(
        text=text,
        work_item_id=None if agent_id == step.agent.id else thread.peers.get(agent_id),
        priority=priority,
        hops=thread.hops + 1,
        reply_to=item_id(thread.id),
        outside=thread.outside,
    )
    post(step, agent_id, message)
    return None


def report_to_parent(step: Step, item: WorkItem) -> None:
    """A private child's closed item is the result of its parent's task."""
    parent = step.agent.parent
    assert parent is not None and item.report is not None and item.state != "open"
    lines = [clip(item.report.text, CHILDS_REPORT_BYTES)]
    if changed := item.report.changed_files:
        lines.append(clip(f"Changed: {', '.join(changed)}", 3000))
    if tree := parent.worktree:
        lines.append(f"It worked on the branch {tree.branch} of {tree.repository}.")
    output = Output(text="\n".join(lines), ending=Ending(status=item.state))
    outcome = Outcome(output=output, data={"still_running": bool(item.report.still_running)})
    done = inputs.JobDone(job_id=parent.task_id, outcome=outcome)
    post(step, parent.agent_id, done)
