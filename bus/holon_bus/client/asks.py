"""The operator's inbox."""

import builtins
import uuid

from holon import inputs
from holon.agents import MAIN
from holon.messages import RUNTIME
from holon.records import HolonError
from holon.work import Ask
from holon_bus.bus import now
from holon_bus.client.sender import Queued, Sender, page


class Asks:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._bucket = sender, sender.bus.asks

    async def list(
        self, agent_id: str | None = None, *, limit: int = 100, cursor: str | None = None
    ) -> builtins.list[Ask]:
        asks = await self._sender.records(self._bucket, agent_id)
        return page(asks, limit, cursor, lambda ask: ask.status == "open")

    async def get(self, id: str) -> Ask:
        return await self._sender.find(self._bucket, "ask", id, None)

    async def answer(self, id: str, text: str) -> Queued:
        ask = await self._open(id)
        say = inputs.Say(text=text, work_item_id=ask.work_item_id, ask_id=ask.id)
        return await self._sender.say(ask.agent_id, say)

    async def dismiss(self, id: str) -> Ask:
        """Take a notice out of the inbox. One that work is waiting on cannot be dismissed."""
        ask = await self._open(id)
        await self._sender.command(ask.agent_id, inputs.DismissAsk(ask_id=ask.id))
        return await self.get(ask.id)

    async def notice(self, topic: str, text: str | None, agent_id: str = MAIN) -> None:
        """Put word of a fault in the inbox, where a topic stands once. None takes it out."""
        body = inputs.Notice(topic=topic, text=text)
        given = inputs.Input(id=uuid.uuid4().hex, created_at=now(), origin=RUNTIME, body=body)
        await self._sender.bus.send(agent_id, given)

    async def _open(self, id: str) -> Ask:
        ask = await self.get(id)
        if ask.status != "open":
            by = f" by {ask.decided_by}" if ask.decided_by else ""
            hint = "To say more, use `holon prompt`."
            raise HolonError("conflict", f"{ask.id} was already {ask.status}{by}.", hint)
        return ask
