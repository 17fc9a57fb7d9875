"""Tools that choose where commands and file tools work."""

from holon.jobs import FindDirectory, Outcome
from holon.records import HolonError
from holon.rules import work_items, workspaces
from holon.step import Step
from holon.tools.tool import Answer, Done, Tool, ask_host, turn_root
from holon.work import GENERAL


class WorkspaceTool(Tool):
    family = "workspaces"


def move_to(step: Step, path: str) -> Done:
    """An item moves alone, so that it never pulls other work out of its directory."""
    if item := step.state.items.get(step.turn.thread):
        work_items.change(step, item, workspace=path)
    if item is None or step.agent.active_workspace is None:
        workspaces.activate(step, path)
    if item is None and step.state.threads[GENERAL].run.workspace:
        workspaces.redirect_run(step, path)
    return Done(f"You now work in {path}.")


class GetWorkspaceState(WorkspaceTool):
    """Show the working directory and the attached workspaces."""

    only_reads = True

    def run(self, step: Step) -> Answer:
        attached = "".join(f"\n- {w.id} {w.path}" for w in step.agent.workspaces) or " none"
        return Done(f"You work in {turn_root(step) or 'your AgentHome'}.\nAttached:{attached}")


class AttachWorkspace(WorkspaceTool):
    """Attach an existing directory as a workspace, and work there from now on."""

    path: str

    def run(self, step: Step) -> Answer:
        return ask_host(step, FindDirectory(path=self.path))

    def finish(self, step: Step, outcome: Outcome) -> Answer:
        if outcome.directory is None:
            return Done(outcome.text, ok=False)
        workspace = workspaces.attach(step, outcome.directory)
        return Done(f"Attached as {workspace.id}. {move_to(step, workspace.path).text}")


class SwitchWorkspace(WorkspaceTool):
    """Work in another attached workspace, named by id or by path."""

    workspace_id: str | None = None
    path: str | None = None

    def run(self, step: Step) -> Answer:
        if self.workspace_id:
            return move_to(step, workspaces.find(step, self.workspace_id).path)
        if not self.path:
            raise HolonError("invalid", "Give workspace_id or path.")
        return ask_host(step, FindDirectory(path=self.path))

    def finish(self, step: Step, outcome: Outcome) -> Answer:
        if outcome.directory is None:
            return Done(outcome.text, ok=False)
        return move_to(step, workspaces.find(step, outcome.directory).path)


class DetachWorkspace(WorkspaceTool):
    """Forget a workspace, by default the current one. Its files stay."""

    workspace_id: str | None = None

    def run(self, step: Step) -> Answer:
        workspace = workspaces.find(step, self.workspace_id or turn_root(step) or "The AgentHome")
        workspaces.detach(step, workspace, leaving=step.turn.thread)
        where = turn_root(step) or "your AgentHome"
        return Done(f"Detached {workspace.path}. You work in {where}.")


TOOLS: tuple[type[Tool], ...] = (
    GetWorkspaceState,
    AttachWorkspace,
    SwitchWorkspace,
    DetachWorkspace,
)
