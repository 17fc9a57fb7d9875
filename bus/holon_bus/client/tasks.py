"""Starts, reads and stops an agent's background tasks."""

import asyncio
import builtins
import contextlib
from typing import Annotated

from pydantic import Field

from holon.domain.records import HolonError
from holon.domain.text import size
from holon.domain.work import Task, TaskStatus
from holon.engine import inputs
from holon.protocol.jobs import Ending, Output, Read, ReadOutput, RunCommand
from holon_bus.client.base import ClientPart, Cursor, Limit, Name, check_text


class TaskOutput(Output):
    id: str
    task_id: str
    kind: str
    summary: str
    status: TaskStatus
    exit_status: int | None


class Tasks(ClientPart):
    async def list(
        self,
        agent_id: str | None = None,
        *,
        foreground: bool = False,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> builtins.list[Task]:
        """List tasks, newest first. `foreground` adds commands that ended within their call."""
        tag = "" if foreground else "background"
        return await self._sender.page(self._bus.tasks, agent_id, limit, cursor, tag)

    async def get(self, id: str, agent_id: str | None = None) -> Task:
        """Return a task by its id or a unique prefix."""
        return await self._sender.find(self._bus.tasks, "task", id, agent_id)

    async def run(
        self,
        agent_id: str,
        summary: inputs.Line,
        cmd: str,
        *,
        workdir: Name | None = None,
        tty: bool = False,
        accepts_input: bool = True,
        timeout_ms: Annotated[int, Field(ge=1, le=inputs.TEN_YEARS_MS)] | None = None,
        work_item_id: Name | None = None,
    ) -> Task:
        """Start a shell command on the agent's host. The agent is told when it ends."""
        check_text(cmd)
        command = RunCommand(
            cmd=cmd, workdir=workdir, tty=tty, accepts_input=accepts_input, timeout_ms=timeout_ms
        )
        agent_id = await self._sender.agent_id(agent_id)
        await self._bus.disk_guard.require()
        if work_item_id:
            work_item_id = (await self._sender.open_item(work_item_id, agent_id)).id
        start = inputs.StartTask(summary=summary, command=command, work_item_id=work_item_id)
        return await self.get(await self._sender.command(agent_id, start), agent_id)

    async def output(
        self, id: str, agent_id: str | None = None, *, offset: int = 0, wait_ms: int = 0
    ) -> TaskOutput:
        """Read output from `offset`, and go on from `next_offset`. `wait_ms` waits for the end."""
        task = await self.get(id, agent_id)
        if task.kind != "command":
            return await self._report_as_output(task, wait_ms)
        agent = await self._sender.agent(task.agent_id, or_deleted=True)
        query = ReadOutput(task_id=task.id, offset=offset, wait_ms=wait_ms)
        read = Read(agent_id=task.agent_id, query=query)
        outcome = await self._bus.ask_host(agent.identity.host, read)
        if outcome.output is None:
            raise HolonError("not_found", outcome.text)
        return _of_task(task, outcome.output)

    async def input(
        self, id: str, text: str, agent_id: str | None = None, *, close: bool = False
    ) -> Task:
        """Write to a task's stdin, if it `accepts_input`. `close` then ends its input."""
        check_text(text, may_be_empty=True)
        task = await self.get(id, agent_id)
        feed = inputs.FeedTask(task_id=task.id, text=text, close=close)
        await self._sender.command(task.agent_id, feed)
        return await self.get(task.id, task.agent_id)

    async def stop(self, id: str, agent_id: str | None = None) -> Task:
        """Stop a task, with every process that it started."""
        task = await self.get(id, agent_id)
        await self._sender.command(task.agent_id, inputs.StopTask(task_id=task.id))
        return await self.get(task.id, task.agent_id)

    async def _report_as_output(self, task: Task, wait_ms: int) -> TaskOutput:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_ms / 1000):
                while task.ended_at is None:
                    await asyncio.sleep(0.1)
                    task = await self.get(task.id, task.agent_id)
        length = size(task.report)
        ending = Ending.model_validate({"status": task.status}) if task.ended_at else None
        report = Output(text=task.report, next_offset=length, total_bytes=length, ending=ending)
        return _of_task(task, report)


def _of_task(task: Task, output: Output) -> TaskOutput:
    known = output.ending or task
    return TaskOutput(
        **dict(output),
        id=task.id,
        task_id=task.id,
        kind=task.kind,
        summary=task.summary,
        status=known.status,
        exit_status=known.exit_status,
    )
