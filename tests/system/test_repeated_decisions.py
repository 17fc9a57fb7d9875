"""A gateway can die between a decision and its receipt, and the decision is then sent again."""

import pytest

from holon.records import HolonError
from holon_bus.client import Client
from support.scripted_model import call, say
from support.waiting import eventually


async def test_the_repeat_of_a_decision_gets_the_first_answer(shared, client, agent):
    shared.model.script = lambda r: say("OK.") if r.calls else call("ExecCommand", cmd="true")
    await client.agents.set_policy(agent, {"rules": [{"tool": "ExecCommand", "action": "ask"}]})
    await client.agents.prompt(agent, "Go")
    (ask,) = await eventually(lambda: client.asks.list(agent))

    first = await Client(client.bus, key="one").asks.deny(ask.id)
    assert first.status == "denied"
    assert await Client(client.bus, key="one").asks.deny(ask.id) == first
    with pytest.raises(HolonError, match="already denied"):
        await Client(client.bus, key="another").asks.approve(ask.id)
