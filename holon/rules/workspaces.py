"""The directories that an agent works in."""

from holon.agents import Workspace
from holon.events import AgentChanged, RunChanged
from holon.records import HolonError, derive_id
from holon.rules import work_items
from holon.step import Step
from holon.work import GENERAL


def find(step: Step, id_or_path: str) -> Workspace:
    attached = step.agent.workspaces
    path = id_or_path.rstrip("/") or "/"
    if found := next((w for w in attached if w.id == id_or_path or w.path == path), None):
        return found
    known = ", ".join(f"{w.id} ({w.path})" for w in attached) or "none"
    raise HolonError("not_found", f"{id_or_path} is not attached.", f"Attached: {known}.")


def attach(step: Step, path: str) -> Workspace:
    workspace = Workspace(id=derive_id("ws", path), path=path)
    if workspace not in step.agent.workspaces:
        workspaces = (*step.agent.workspaces, workspace)
        step.emit(AgentChanged(agent=step.agent.but(workspaces=workspaces)))
    return workspace


def activate(step: Step, path: str | None) -> None:
    if step.agent.active_workspace != path:
        step.emit(AgentChanged(agent=step.agent.but(active_workspace=path)))


def redirect_run(step: Step, path: str) -> None:
    """A `holon run` starts in its caller's directory, but may move on like any other work."""
    run = step.state.threads[GENERAL].run.but(workspace=path)
    step.emit(RunChanged(thread=GENERAL, run=run))


def detach(step: Step, workspace: Workspace, leaving: str | None = None) -> None:
    """Refused while an item other than `leaving` works there: its next command would stray."""
    users = [item for item in step.state.items.values() if item.workspace == workspace.path]
    if others := [item.id for item in users if item.id != leaving]:
        hint = "Complete or cancel that work first."
        raise HolonError("conflict", f"{', '.join(others)} still works in {workspace.path}.", hint)
    for item in users:
        work_items.change(step, item, workspace=None)
    if step.agent.active_workspace == workspace.path:
        activate(step, None)
    workspaces = tuple(w for w in step.agent.workspaces if w != workspace)
    step.emit(AgentChanged(agent=step.agent.but(workspaces=workspaces)))
