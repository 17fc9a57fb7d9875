"""Creates, spawns, stops, deletes and restores agents."""

from holon.domain.agents import MAIN, Agent
from holon.domain.records import HolonError
from holon.domain.work import GENERAL
from holon.engine import events, inputs
from holon.engine.rules import (
    dependencies,
    policy_changes,
    tasks,
    timers,
    turns,
    work_items,
    workspaces,
    worktree_setup,
)
from holon.engine.rules.delivery import deliver, send_to_agent, tell
from holon.engine.rules.operator_inbox import close_asks
from holon.engine.state import Thread
from holon.engine.step import Step
from holon.engine.tool_answers import AgentDetails
from holon.protocol.guidance import RetireHome
from holon.protocol.jobs import Outcome, as_data


def create(step: Step, agent: Agent) -> None:
    if step.state.exists:
        raise HolonError("conflict", f"The agent {step.state.agent_id} already exists.")
    if step.state.agent:
        step.effects.append(events.Forget())
    step.emit(events.AgentCreated(agent=agent))


def spawn(step: Step, given: inputs.Input, order: inputs.Spawn) -> None:
    """Create this agent for another, which learns of a refusal as the outcome of its job."""
    spawner, agent, old = given.origin.name, order.agent, step.state.agent
    done = inputs.JobDone(job_id=order.job_id, outcome=Outcome())
    try:
        if old and old.temporary:
            raise HolonError("conflict", f"{agent.id} names an agent whose records are kept.")
        create(step, agent)
    except HolonError as error:
        if not (old and step.state.exists and spawner in old.ancestors):
            send_to_agent(step, spawner, inputs.Leave())
        send_to_agent(step, spawner, done.but(outcome=Outcome(ok=False, text=str(error))))
        return
    thread = GENERAL
    if agent.parent:
        start = Thread(id=agent.parent.work_item_id, began=given.events_seq)
        fields = inputs.WorkFields(objective=order.message.text)
        thread = work_items.create(step, fields, agent.active_workspace, start).id
    else:
        tell(step, GENERAL, f"The agent {spawner} made you, and sends your first task.")
        data = as_data(AgentDetails(agent_id=agent.id))
        send_to_agent(step, spawner, done.but(outcome=Outcome(data=data)))
    if agent.active_workspace:
        worktree_setup.start(step, thread, agent.active_workspace, order.setup)
    say = order.message
    text = "Start on this WorkItem." if agent.parent else say.text
    message = given.message(text, hops=say.hops, reply_to=say.reply_to, outside=say.outside)
    deliver(step, thread, message, events_seq=given.events_seq)


def call_off(step: Step, given: inputs.Input) -> None:
    """Stop a private child at its parent's request, and through its tasks all below it."""
    parent = step.agent.parent if step.state.exists else None
    if parent and parent.agent_id == given.origin.name:
        _wind_up(step, f"Stopped by {parent.agent_id}.")


def delete(step: Step) -> None:
    if step.agent.id == MAIN:
        raise HolonError("conflict", "The default agent cannot be deleted.", "Stop it instead.")
    _wind_up(step, "The operator deleted the agent.")
    _retire(step)
    step.effects.append(events.Forget())


def retire_if_done(step: Step) -> None:
    """Delete a temporary agent once it has worked and has nothing left. Its records stay."""
    state, general = step.state, step.state.threads[GENERAL]
    if not (state.exists and step.agent.temporary):
        return
    if state.is_over and (state.items or state.timers or state.turns or general.wait):
        _wind_up(step, "Its agent has reported to its parent.", keep_commands=True)
        general = state.threads[GENERAL]
    busy = state.turns or state.items or state.tasks or state.timers or state.asks
    worked = general.history or general.summary or general.unread or state.closed
    if worked and not (busy or general.ready or general.wait or workspaces.is_cleaning_up(state)):
        _retire(step)


def _wind_up(step: Step, why: str, *, keep_commands: bool = False) -> None:
    """Cancel all of the agent's work, tasks, timers and asks."""
    turns.interrupt_all(step, why)
    dependencies.await_nothing(step)
    for item in list(step.state.items.values()):
        work_items.close(step, item, "cancelled", why)
    for task in list(step.state.tasks.values()):
        if task.status != "cancelling" and (task.child or not keep_commands):
            tasks.stop(step, task.id, quiet=True)
    for timer_id in list(step.state.timers):
        timers.cancel(step, timer_id)
    close_asks(step, GENERAL)
    if step.agent.made:
        # Descendants that waited behind one of those budget asks now open their own.
        policy_changes.propagate(step)
    unread = tuple(u.id for u in step.state.threads[GENERAL].unread)
    step.emit(events.MessagesQuieted(thread=GENERAL, message_ids=unread, rests=True))


def _retire(step: Step) -> None:
    policy_changes.leave(step)
    step.send_job(RetireHome(born=step.agent.created_at), answered=False)
    step.change_agent(status="deleted")


def on_restored(step: Step, restored: inputs.Restored) -> None:
    """Warn active threads of the restore, and update paths if the AgentHome has moved."""
    if not step.state.exists:
        return
    text = (
        f"Holon was restored from a backup of {restored.cut_at:%F %T} UTC. You may have gone on "
        "working after that, with no record of it here: check before you repeat anything that "
        "changes the outside world."
    )
    if restored.old_home != restored.new_home:
        old, new = (f"{home}/agents/" for home in (restored.old_home, restored.new_home))
        _move(step, old, new)
        text += f" Your AgentHome is now {new}{step.agent.id}: use no path under {old}."
    checkouts = (f"{restored.old_home}/clones/", f"{restored.old_home}/worktrees/")
    if any(workspace.path.startswith(checkouts) for workspace in step.agent.workspaces):
        text += (
            " The backup holds no clones or worktrees. If yours is missing or hidden, make it "
            "again with GitClone and CreateWorktree, and redo what you had not pushed."
        )
    for thread in list(step.state.threads.values()):
        if thread.id != GENERAL or step.state.is_active(GENERAL):
            tell(step, thread.id, text)


def _move(step: Step, old: str, new: str) -> None:
    def moved(path: str) -> str:
        return new + path.removeprefix(old) if path.startswith(old) else path

    agent = step.agent
    attached = tuple(w.but(path=moved(w.path)) for w in agent.workspaces)
    if attached != agent.workspaces:
        step.change_agent(workspaces=attached)
    workspaces.activate(step, agent.active_workspace and moved(agent.active_workspace))
    for item in list(step.state.items.values()):
        if item.workspace and item.workspace.startswith(old):
            work_items.change(step, item, workspace=moved(item.workspace))
    if (run := step.state.threads[GENERAL].run.workspace) and run.startswith(old):
        workspaces.redirect_run(step, moved(run))
