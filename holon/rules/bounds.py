"""An agent's policy, and how it binds the agents that it has made."""

from collections.abc import Callable

from holon import inputs
from holon.events import AgentChanged
from holon.policy import Policy
from holon.rules import peers
from holon.rules.delivery import wake
from holon.rules.operator_inbox import close_ask
from holon.step import Step


def set_policy(step: Step, policy: Policy) -> None:
    """Work that is still over its budget stops again, with no model call."""
    step.emit(AgentChanged(agent=step.agent.but(policy=policy)))
    for ask in [ask for ask in step.state.asks.values() if ask.over]:
        close_ask(step, ask)
    pass_down(step)


def amend(step: Step, how: Callable[[Policy], Policy]) -> None:
    """For this agent and those below it: its makers keep their own policies as they are."""
    agent = step.agent
    bounds = tuple(b.but(policy=how(b.policy)) if b.policy else b for b in agent.bounds)
    own = agent.own_policy
    step.emit(AgentChanged(agent=agent.but(policy=how(own) if own else None, bounds=bounds)))
    pass_down(step)


def rebind(step: Step, sender: str, order: inputs.Rebind) -> None:
    if step.state.exists and step.agent.makers[-1:] == (sender,):
        pays = {bound.agent_id: bound.work_item_id for bound in step.agent.bounds}
        bounds = tuple(b.but(work_item_id=pays.get(b.agent_id)) for b in order.bounds)
        step.emit(AgentChanged(agent=step.agent.but(bounds=bounds)))
        pass_down(step)


def pass_down(step: Step) -> None:
    """Policy or limits have changed, here and so for every agent below."""
    for thread in list(step.state.threads.values()):
        if thread.wait and thread.wait.over_budget:
            wake(step, thread.id, "its budget changed")
    children = [task.child for task in step.state.tasks.values() if task.child]
    for agent_id in (*children, *(step.agent.made or ())):
        peers.post(step, agent_id, inputs.Rebind(bounds=step.agent.chain()))
