"""Work on a GitHub repository that nobody gave a directory: it first waits for a clone."""

from holon.events import TaskChanged, Waiting
from holon.github import CloneRepository
from holon.jobs import Outcome
from holon.rules import work_items, workspaces
from holon.rules.delivery import tell, wake
from holon.step import Step
from holon.work import Task, Wait


def begin(step: Step, work_item_id: str, repository: str) -> None:
    task = Task(
        id=step.new_id("task"),
        agent_id=step.agent.id,
        work_item_id=work_item_id,
        kind="clone",
        status="running",
        summary=f"Clone {repository}",
        background=True,
        created_at=step.now,
    )
    step.emit(TaskChanged(task=task))
    step.send_job(CloneRepository(repository=repository), job_id=task.id)
    wait = Wait(
        wake="task_result", resource=task.id, reason=task.summary, since=step.now, held=True
    )
    step.emit(Waiting(thread=work_item_id, wait=wait))


def end(step: Step, task: Task, outcome: Outcome) -> None:
    path = outcome.directory if outcome.ok else None
    status, detail = ("completed", "") if path else ("failed", outcome.text)
    step.emit(TaskChanged(task=task.but(status=status, detail=detail, ended_at=step.now)))
    if (item := step.state.items.get(task.work_item_id or "")) is None:
        return
    if path:
        work_items.change(step, item, workspace=workspaces.attach(step, path).path)
    else:
        tell(step, item.id, f"{task.summary} failed, so you have no checkout of it: {detail}")
    if (wait := step.state.threads[item.id].wait) and wait.resource == task.id:
        wake(step, item.id, "its repository is ready" if path else "its clone failed")
