"""What an agent and its kin have used, for holding a model call against their budgets.

Calls that run side by side are each checked beforehand, so a limit can be passed by one call each.
"""

from holon.budgets import first_reached
from holon.exchange import Usage
from holon.inputs import OverBudget
from holon.policy import Bound
from holon.state import State
from holon.views import agent_view
from holon.work import item_id
from holon_bus.bus import Bus, now


async def over_budget(bus: Bus, state: State) -> OverBudget | None:
    agent, today = state.agent, now().astimezone().date().isoformat()
    assert agent is not None
    assert state.turn is not None
    chain = agent.chain(item_id(state.turn.thread))
    has_kin = bool(agent.bounds) or agent.made is not None
    views = (await bus.agents.all() if has_kin else {}) | {agent.id: agent_view(state)}
    items = {item.id: item.usage for item in state.items.values()}
    for bound in agent.bounds:
        key = f"{bound.agent_id}.{bound.work_item_id}"
        if bound.work_item_id and (item := await bus.work_items.get(key)):
            items[item.id] = item.usage

    def used(bound: Bound, daily: bool) -> Usage:
        owner = bound.agent_id
        if not daily:
            paid_for = (v for v in views.values() if v.charged_to.get(owner) == bound.work_item_id)
            return sum(
                (v.token_usage for v in paid_for), items.get(bound.work_item_id or "", Usage())
            )
        days = [v.today for name, v in views.items() if name == owner or owner in v.charged_to]
        return sum((u for d in days if d and d.date >= today for u in d.models.values()), Usage())

    if (over := first_reached(chain, today, used)) is None:
        return None
    is_there = over.owner in views and views[over.owner].status != "deleted"
    return OverBudget(over=over, tell=over.owner if is_there else agent.id)
