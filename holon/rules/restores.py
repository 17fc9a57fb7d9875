"""An agent comes out of a backup: its AgentHome may have moved, and the world has gone on."""

from holon.events import AgentChanged
from holon.inputs import Restored
from holon.rules import work_items, workspaces
from holon.rules.delivery import tell
from holon.step import Step
from holon.work import GENERAL


def take_in(step: Step, restored: Restored) -> None:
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
    for thread in list(step.state.threads.values()):
        if thread.id != GENERAL or thread.ready or thread.wait or step.state.in_turn(GENERAL):
            tell(step, thread.id, text)


def _move(step: Step, old: str, new: str) -> None:
    def moved(path: str) -> str:
        return new + path.removeprefix(old) if path.startswith(old) else path

    agent = step.agent
    attached = tuple(w.but(path=moved(w.path)) for w in agent.workspaces)
    if attached != agent.workspaces:
        step.emit(AgentChanged(agent=agent.but(workspaces=attached)))
    workspaces.activate(step, agent.active_workspace and moved(agent.active_workspace))
    for item in list(step.state.items.values()):
        if item.workspace and item.workspace.startswith(old):
            work_items.change(step, item, workspace=moved(item.workspace))
    if (run := step.state.threads[GENERAL].run.workspace) and run.startswith(old):
        workspaces.redirect_run(step, moved(run))
