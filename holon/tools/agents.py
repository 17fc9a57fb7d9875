"""Tools for working with other agents."""

from typing import Literal

from pydantic import Field

from holon import inputs
from holon.agents import Agent, Parent, Workspace, valid_name
from holon.events import TaskChanged
from holon.guidance import FindTemplate
from holon.inputs import Line
from holon.jobs import Outcome
from holon.lookups import RecallAgents, RecallModels
from holon.records import HolonError, derive_id
from holon.rules import peers
from holon.settings import ModelName
from holon.step import Step
from holon.text import headline
from holon.tools.tool import Answer, Done, Sent, Tool, ask_host, turn_root
from holon.work import GENERAL, Task, item_id
from holon.worktrees import AddWorktree

MAX_DEPTH = 3
MAX_CHILDREN = 16


class AgentTool(Tool):
    family = "agents"


class SpawnAgent(AgentTool):
    """Hand work to a new agent, which sees only your message. A private_child is a task whose
    report wakes you; a public_named agent stays, and is reached by SendMessage."""

    initial_message: Line = Field(description="The whole task, and what to report.")
    preset: Literal["private_child", "public_named"] = "private_child"
    agent_id: str | None = Field(None, description="For public_named.")
    template: str | None = None
    model: ModelName | None = None
    workspace_mode: Literal["inherit", "worktree"] = "inherit"

    def run(self, step: Step) -> Answer:
        children = sum(task.kind == "child" for task in step.state.tasks.values())
        if len(step.agent.makers) >= MAX_DEPTH:
            raise HolonError("too_large", f"Agents go {MAX_DEPTH} deep at most.", "Do it yourself.")
        if children >= MAX_CHILDREN:
            hint = "Wait for one to finish."
            raise HolonError("busy", f"At most {MAX_CHILDREN} children run at once.", hint)
        if self.preset == "public_named":
            valid_name(self.agent_id or "", "agent_id, which public_named needs")
        if self.template:
            return ask_host(step, FindTemplate(template=self.template))
        return self._make_room(step)

    def finish(self, step: Step, outcome: Outcome) -> Answer:
        if not outcome.ok:
            return Done(outcome.text, ok=False)
        if step.turn.calls[0].lookup:
            return self._make_room(step)
        if made := outcome.data.get("agent_id"):
            return Done(f"{made} exists and has your message. An answer will wake this work.")
        return self._spawn(step, outcome)

    def _make_room(self, step: Step) -> Answer:
        if self.workspace_mode == "inherit":
            return self._spawn(step, None)
        if (root := turn_root(step)) is None:
            raise HolonError("invalid", "A worktree needs a repository.", "Attach one first.")
        return Sent(step.send_job(AddWorktree(branch=f"holon/{step.new_id('child')}"), root))

    def _spawn(self, step: Step, worktree: Outcome | None) -> Answer:
        maker, job_id = step.agent, step.new_id("task")
        thread = step.state.threads.get(step.turn.thread) or step.state.threads[GENERAL]
        root = worktree.directory if worktree else turn_root(step)
        inherited = (
            () if worktree or not root else (Workspace(id=derive_id("ws", root), path=root),)
        )
        agent = Agent(
            id=(self.agent_id or "").lower(),
            host=maker.host,
            model=self.model or step.state.model(thread.id),
            effort=None if self.model else maker.effort,
            template=self.template or None,
            makers=(*maker.makers, maker.id),
            workspaces=inherited,
            active_workspace=root,
            created_at=step.now,
        )
        if self.preset == "private_child":
            parent = Parent(agent_id=maker.id, task_id=job_id, work_item_id=step.new_id("work"))
            name = f"{maker.id[:50]}-{job_id[-8:]}"
            agent = agent.but(id=name, parent=parent, temporary=True, mcp=maker.mcp)
        message = inputs.Say(
            text=self.initial_message, hops=thread.hops, reply_to=item_id(thread.id)
        )
        order = inputs.Spawn(job_id=job_id, agent=agent, message=message, worktree=worktree)
        peers.post(step, agent.id, order)
        if agent.parent is None:
            return Sent(job_id)
        task = Task(
            id=job_id,
            agent_id=maker.id,
            work_item_id=item_id(thread.id),
            kind="child",
            child=agent.id,
            status="running",
            summary=headline(self.initial_message),
            workdir=root,
            background=True,
            created_at=step.now,
        )
        step.emit(TaskChanged(task=task))
        return Done(
            f"{agent.id} works on it in {root or 'its own AgentHome'}, as your task {job_id}. Its "
            'report will come as a message; to sleep until then, call WaitFor(wake="task_result").'
        )


class SendMessage(AgentTool):
    """Send a message to another agent. Its answer wakes this work."""

    agent_id: str
    text: Line

    def run(self, step: Step) -> Answer:
        if valid_name(self.agent_id) == step.agent.id:
            raise HolonError("invalid", "That is you.", "Enqueue leaves yourself a message.")
        return RecallAgents(id=self.agent_id.lower())

    def finish(self, step: Step, outcome: Outcome) -> Answer:
        if not outcome.ok:
            return Done(outcome.text, ok=False)
        name = self.agent_id.lower()
        if refusal := peers.say(step, name, self.text):
            return Done(refusal, ok=False)
        wait = f'WaitFor(wake="external", resource="agent:{name}")'
        return Done(f"Sent. If you need an answer, call {wait}.\n{outcome.text}")


class AgentGet(AgentTool):
    """Show how an agent stands, or list the agents."""

    only_reads = True
    agent_id: str | None = None

    def run(self, step: Step) -> Answer:
        return RecallAgents(id=valid_name(self.agent_id) if self.agent_id else None)


class Enqueue(AgentTool):
    """Leave yourself a message, for a later turn of the general conversation."""

    text: Line
    priority: Literal["next", "normal", "background"] = "normal"

    def run(self, step: Step) -> Answer:
        refusal = peers.say(step, step.agent.id, self.text, self.priority)
        return Done(refusal or "Queued.", ok=refusal is None)


class ListModels(AgentTool):
    """List the models that a new agent can use."""

    only_reads = True

    def run(self, step: Step) -> Answer:
        return RecallModels()


TOOLS: tuple[type[Tool], ...] = (SpawnAgent, SendMessage, AgentGet, Enqueue, ListModels)
