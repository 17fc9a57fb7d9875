"""Lists and answers the asks in the operator's inbox, and posts notices to it."""

import builtins

from pydantic import StrictBool

from holon.domain.agents import MAIN
from holon.domain.records import HolonError
from holon.domain.work import Ask
from holon.engine import inputs
from holon.engine.rules.budgets import amount_in
from holon_bus import allowed_hosts_setting
from holon_bus.bus import Bus
from holon_bus.client.base import ClientPart, Cursor, Limit, Queued, check_text, send_as_runtime


class Asks(ClientPart):
    async def list(
        self, agent_id: str | None = None, *, limit: Limit = 100, cursor: Cursor = None
    ) -> builtins.list[Ask]:
        """List the open asks, newest first."""
        return await self._sender.page(self._bus.asks, agent_id, limit, cursor, "open")

    async def get(self, id: str) -> Ask:
        """Return an ask, open or not."""
        return await self._sender.find(self._bus.asks, "ask", id, None)

    async def answer(self, id: str, text: str) -> Queued:
        """Answer a question, or raise a budget by an amount. An approval needs `approve`."""
        ask = await self._open(id)
        if ask.approval:
            hint = f"Use `holon approve {ask.id}`, or `holon deny {ask.id} --reason TEXT`."
            raise HolonError("invalid", f"{ask.id} is an approval.", hint)
        if ask.over:
            amount = amount_in(text, dollars=ask.over.limit.startswith("usd"))
            await self._decide(inputs.Decide(ask_id=ask.id, approve=True, amount=amount))
            return Queued(agent_id=ask.agent_id, message_id=ask.id)
        say = inputs.Say(text=text, work_item_id=ask.work_item_id, ask_id=ask.id)
        return await self._sender.say(ask.agent_id, say)

    async def approve(
        self, id: str, *, always: StrictBool = False, all_agents: StrictBool = False
    ) -> Ask:
        """Approve an ask. With `always`, the agent's policy allows the same from now on.

        With `all_agents`, an ask's hosts are added to the setting `network.allow_hosts`.
        """
        if not all_agents:
            return await self._decide(inputs.Decide(ask_id=id, approve=True, always=always))
        if not (ask := await self._open(id)).hosts:
            text = f"{ask.id} does not ask for hosts, and only those can be allowed for all agents."
            raise HolonError("invalid", text, "Approve it for this agent alone.")
        wanted = allowed_hosts_setting.AllowHosts(hosts=ask.hosts, deciding=ask.agent_id)
        await allowed_hosts_setting.request(self._bus, wanted)
        try:
            return await self._decide(inputs.Decide(ask_id=ask.id, approve=True, always=always))
        except HolonError as error:
            if (ask := await self.get(ask.id)).status == "approved":  # The new setting approved it.
                return ask
            text = f"All agents may now connect to {', '.join(ask.hosts)}. {error.error}"
            raise HolonError(error.code, text, error.hint) from None

    async def deny(self, id: str, reason: str = "") -> Ask:
        """Refuse an approval, or a higher budget. Refusing a WorkItem's budget cancels the item."""
        check_text(reason, may_be_empty=True)
        return await self._decide(inputs.Decide(ask_id=id, approve=False, reason=reason))

    async def _decide(self, decision: inputs.Decide) -> Ask:
        ask = await self._open(decision.ask_id)
        try:
            await self._sender.command(ask.agent_id, decision.but(ask_id=ask.id))
        except HolonError:
            await self._require_open(await self.get(ask.id))  # Names who decided first, if anyone.
            raise
        return await self.get(ask.id)

    async def dismiss(self, id: str) -> Ask:
        """Take a notice out of the inbox, unless work is waiting on it."""
        ask = await self._open(id)
        await self._sender.command(ask.agent_id, inputs.DismissAsk(ask_id=ask.id))
        return await self.get(ask.id)

    async def _open(self, id: str) -> Ask:
        ask = await self.get(id)
        if ask.status != "open" and not await self._sender.is_repeat(ask.agent_id):
            await self._require_open(ask)
        return ask

    async def _require_open(self, ask: Ask) -> None:
        if ask.status == "open":
            return
        latest = ask
        while latest.replaced_by:
            unwritten = latest.but(id=latest.replaced_by, status="open", replaced_by=None)
            latest = await self._bus.asks.get(f"{ask.agent_id}.{unwritten.id}") or unwritten
        by = f" by {latest.decided_by}" if latest.decided_by else ""
        text, hint = f"{ask.id} was already {ask.status}{by}.", "To say more, use `holon prompt`."
        if latest is not ask:
            text = f"{ask.id} was replaced by {latest.id}, which asks for more hosts."
            hint = f"Nothing was decided. See `holon inbox`, then `holon approve {latest.id}`."
            hint = hint if latest.status == "open" else f"That one was {latest.status}{by}."
        raise HolonError("conflict", text, hint)


class Notices:
    """Posts notices about faults in Holon's own parts to the operator's inbox."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def post(self, topic: str, text: str | None, agent_id: str = MAIN) -> None:
        """Post a notice, which replaces any other on its topic. No text removes the notice."""
        await send_as_runtime(self._bus, agent_id, inputs.Notice(topic=topic, text=text))


def command_for(ask: Ask) -> str:
    """Return the command that an operator types to answer or approve an ask."""
    return f"holon approve {ask.id}" if ask.approval or ask.over else f"holon answer {ask.id} TEXT"
