"""Lists, opens, changes, aborts and closes WorkItems, and explains why one is waiting."""

import builtins
from collections.abc import Sequence
from typing import Literal

from holon.display.transcript import JournalEvent
from holon.domain.agents import RepositoryGrant
from holon.domain.records import HolonError, Record
from holon.domain.work import MAX_PREREQUISITES, Ask, ItemRef, Task, Verification, WorkState
from holon.engine import inputs
from holon.engine.views import Activity, WorkView
from holon_bus.client.asks import command_for
from holon_bus.client.base import Cursor, Limit, check_text
from holon_bus.client.history import History
from holon_bus.client.work_review import WorkReview
from holon_bus.store import index_keys

_SEARCHED_EVENTS = 2000
_FAILED = ("failed", "interrupted")


class Why(Record):
    """What an item waits for, since when, and what arrived for it lately."""

    item: WorkView
    asks: tuple[Ask, ...]
    commands: dict[str, str]
    """The command that answers each ask, by the ask's id."""
    tasks: tuple[Task, ...]
    parked: str | None
    agent_status: str
    arrived: tuple[JournalEvent, ...]


class ItemEvidence(Record):
    """Everything that a WorkItem ran, and what the workspace's `verify` said of its result."""

    work_item_id: str
    verifications: tuple[Verification, ...]
    """Empty if no `verify` has run. An open item has the latest failure, if there was one."""
    commands: tuple[Task, ...]
    """All of its tasks: the failures, then those that are running or were stopped, then the rest.

    Each group has the newest first.
    """
    failed: int


class WorkItems(WorkReview):
    async def list(
        self,
        agent_id: str | None = None,
        *,
        state: WorkState | None = None,
        activity: Activity | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> builtins.list[WorkView]:
        """List WorkItems, newest first."""
        # The index has one tag to look up. Only for done items is the state the narrower one.
        tag = state if state and activity == "done" else activity or state or ""
        found = await self._sender.page(self._bus.work_items, agent_id, limit, cursor, tag)
        return [i for i in found if state in (None, i.state) and activity in (None, i.activity)]

    async def get(self, id: str, agent_id: str | None = None) -> WorkView:
        """Return a WorkItem by its id or a unique prefix."""
        return await self._sender.find(self._bus.work_items, "WorkItem", id, agent_id)

    async def create(
        self,
        agent_id: str,
        fields: inputs.WorkFields,
        *,
        workspace: str | None = None,
        clone: str | None = None,
        grant: RepositoryGrant | None = None,
        after: Sequence[str] = (),
    ) -> WorkView:
        """Open a WorkItem. With `clone`, a repository, it works in Holon's own clone.

        It may then use that repository without approval, or else the one that `grant` names.
        It starts once the items in `after`, which may be any agent's, have completed.
        """
        agent_id = await self._sender.agent_id(agent_id)
        await self._bus.disk_guard.require()
        workspace = await self._sender.directory(agent_id, workspace) if workspace else None
        command = inputs.OpenWork(
            fields=fields,
            workspace=workspace,
            clone=clone,
            grant=grant,
            after=await self._prerequisites(after),
        )
        return await self._command(agent_id, command)

    async def update(
        self,
        id: str,
        fields: inputs.WorkFields,
        agent_id: str | None = None,
        *,
        workspace: str | None = None,
        revision: int | None = None,
    ) -> WorkView:
        """Change a WorkItem. With `workspace`, its next commands run in that directory.

        With the `revision` that was read, it is refused if the item has changed since.
        """
        item = await self._sender.open_item(id, agent_id)
        workspace = await self._sender.directory(item.agent_id, workspace) if workspace else None
        command = inputs.ChangeWork(
            work_item_id=item.id, fields=fields, workspace=workspace, revision=revision
        )
        return await self._command(item.agent_id, command)

    async def pick(self, id: str, agent_id: str | None = None) -> WorkView:
        """Have the agent take this WorkItem up next."""
        item = await self._sender.open_item(id, agent_id)
        return await self._command(item.agent_id, inputs.PickWork(work_item_id=item.id))

    async def abort(self, id: str, agent_id: str | None = None) -> WorkView:
        """End a WorkItem's running turn, and no other. The item then waits for the operator."""
        item = await self._sender.open_item(id, agent_id)
        command = inputs.ControlAgent(action="abort", thread=item.id)
        await self._sender.command(item.agent_id, command)
        return await self.get(item.id, item.agent_id)

    async def close(
        self,
        id: str,
        state: Literal["completed", "cancelled"],
        report_text: str = "",
        agent_id: str | None = None,
    ) -> WorkView:
        check_text(report_text, may_be_empty=True)
        item = await self._sender.open_item(id, agent_id)
        command = inputs.CloseWork(work_item_id=item.id, state=state, report_text=report_text)
        return await self._command(item.agent_id, command)

    async def reopen(
        self, id: str, text: str | None = None, agent_id: str | None = None
    ) -> WorkView:
        """Let a completed or cancelled WorkItem go on with its history. `text` says what to do."""
        check_text(text or "", may_be_empty=True)
        item = await self.get(id, agent_id)
        await self._sender.require_agent_of(item)
        await self._bus.disk_guard.require()
        command = inputs.ReopenWork(
            work_item_id=item.id, text=text if text and text.strip() else ""
        )
        return await self._command(item.agent_id, command)

    async def evidence(self, id: str, agent_id: str | None = None) -> ItemEvidence:
        """Return all that a WorkItem ran, failures first, with the result of `verify`."""
        item = await self.get(id, agent_id)
        cited, verified = (
            (item.report.task_ids, item.report.verifications) if item.report else ((), ())
        )
        if item.report is None:
            state = (await self._bus.journal.load(item.agent_id)).state
            if thread := state.threads.get(item.id):
                cited, verified = (
                    thread.evidence.task_ids,
                    thread.evidence.failed_verifications[-1:],
                )
        everyone = await self._bus.tasks.all()
        own = everyone.ordered(index_keys.running_last).descending(item.id, "")
        # What the general conversation ran just before it opened the item is only cited.
        others = (everyone.get(f"{item.agent_id}.{one}") for one in cited)
        tasks = list({task.id: task for task in (*own, *others) if task}.values())
        tasks.sort(
            key=lambda task: (task.status in _FAILED, task.status != "completed", task.created_at),
            reverse=True,
        )
        return ItemEvidence(
            work_item_id=item.id,
            verifications=verified,
            commands=tuple(tasks),
            failed=sum(task.status in _FAILED for task in tasks),
        )

    async def why(self, id: str, agent_id: str | None = None) -> Why:
        """Return what a WorkItem waits for, and what arrived for it lately."""
        item = await self.get(id, agent_id)
        state = (await self._bus.journal.load(item.agent_id)).state
        latest = await History(self._sender).events(item.agent_id, limit=_SEARCHED_EVENTS)
        admitted = (event for event in latest.events if event.type == "message_admitted")
        arrived = [event for event in admitted if event.work_item_id == item.id]
        asks = tuple(ask for ask in state.asks.values() if ask.work_item_id == item.id)
        return Why(
            item=item,
            asks=asks,
            commands={ask.id: command_for(ask) for ask in asks},
            tasks=tuple(t for t in state.tasks.values() if t.work_item_id == item.id),
            parked=parked.text if (parked := state.parked(item.id)) else None,
            agent_status=state.agent.status if state.agent else "deleted",
            arrived=tuple(arrived[:10]),
        )

    async def _prerequisites(self, ids: Sequence[str]) -> tuple[ItemRef, ...]:
        if isinstance(ids, str) or len(ids) > MAX_PREREQUISITES:
            raise HolonError("invalid", f"`after` is a list of at most {MAX_PREREQUISITES} ids.")
        items = {item.id: item for item in [await self.get(id) for id in ids]}
        return tuple(ItemRef(agent_id=i.agent_id, work_item_id=i.id) for i in items.values())

    async def _command(self, agent_id: str, command: inputs.Body) -> WorkView:
        return await self.get(await self._sender.command(agent_id, command), agent_id)
