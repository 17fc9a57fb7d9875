"""This machine, as a host: it performs jobs once each, and answers reads."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

from holon import github
from holon.jobs import (
    ApplyPatch,
    EditFile,
    FindDirectory,
    Job,
    Outcome,
    Output,
    Read,
    ReadFile,
    ReadOutput,
    RunCommand,
    SendInput,
    StopCommand,
    WriteFile,
)
from holon.mcp import CallMcp
from holon_bus.home import Home
from holon_workers.host.commands import Command, unstarted
from holon_workers.host.failures import EXPECTED, clip, failure
from holon_workers.host.files import changes, disk
from holon_workers.host.files.reading import read_file
from holon_workers.host.handlers import Handlers
from holon_workers.host.once import Begin, locked, once
from holon_workers.host.paths import Place, folder_name

OUTPUT_CAP = 64_000_000


class Machine:
    """It remembers nothing that matters: any number of them may share a home, or follow another."""

    def __init__(
        self,
        home: Home,
        on_output: Callable[[Job, str], Awaitable[None]],
        output_cap: int = OUTPUT_CAP,
        handlers: Handlers | None = None,
    ) -> None:
        self._handlers = handlers or Handlers()
        self._home, self._on_output, self._output_cap = home, on_output, output_cap
        self._queues: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def perform(self, job: Job) -> AsyncGenerator[Outcome]:
        """One outcome; two for a command that outlasts its yield time.

        It raises OSError only when the home's own disk fails under a command that has started.
        """
        if isinstance(job.action, RunCommand):
            try:
                command = Command(self._place(job), job.id)
                send = partial(self._on_output, job)
                outcomes = await command.start(job.action, self._output_cap, send)
            except EXPECTED as error:
                ending = unstarted(error)
                yield Outcome(ok=False, text=ending.detail, output=Output(ending=ending))
                return
            async with contextlib.aclosing(outcomes):
                async for outcome in outcomes:
                    yield outcome
            return
        try:
            async with self._queue(job):
                folder = self._home.folder("jobs", folder_name(job.agent_id))
                outcome = await once(folder / folder_name(job.id), partial(self._answer, job))
        except EXPECTED as error:
            outcome = failure(error)
        yield outcome

    async def read(self, read: Read) -> Outcome:
        try:
            place = self._place(read)
            match query := read.query:
                case ReadFile():
                    outcome = await read_file(place, query)
                case ReadOutput():
                    outcome = await Command(place, query.task_id).read(query)
                case FindDirectory():
                    found = str(await asyncio.to_thread(place.directory, query.path))
                    outcome = Outcome(text=found, directory=found.encode().decode())
                case _:
                    outcome = await self._handlers.queries[type(query)](place, query)
        except EXPECTED as error:
            return failure(error)
        return outcome.but(text=clip(outcome.text))

    def _place(self, request: Job | Read) -> Place:
        job_id = request.id if isinstance(request, Job) else ""
        return Place(
            self._home, folder_name(request.agent_id), request.root, request.confinement, job_id
        )

    def _queue(self, job: Job) -> asyncio.Lock:
        """Keeps an agent's file changes, and each task's input, in the order they were given."""
        lane = "files"
        if isinstance(job.action, SendInput | StopCommand):
            lane = f"{job.action.op} {job.action.task_id}"
        elif isinstance(job.action, CallMcp | github.Actions):
            lane = job.id
        return self._queues.setdefault((job.agent_id, lane), asyncio.Lock())

    async def _answer(self, job: Job, begin: Begin) -> Outcome:
        try:
            outcome = await self._act(job, begin)
        except EXPECTED as error:
            return failure(error)
        changed = tuple(clip(path) for path in outcome.changed)
        return outcome.but(text=clip(outcome.text), changed=changed)

    async def _act(self, job: Job, begin: Begin) -> Outcome:
        place = self._place(job)
        match action := job.action:
            case SendInput():
                return await Command(place, action.task_id).send(action, begin)
            case StopCommand():
                return await Command(place, action.task_id).stop()
            case WriteFile() | EditFile() | ApplyPatch():
                # Held from the reading to the writing, so that no edit overwrites another.
                async with locked(self._home.folder("jobs") / ".files.lock"):
                    files, text = await asyncio.to_thread(changes.prepare, place, action)
                    await begin()
                    await asyncio.to_thread(disk.commit, files)
                return Outcome(text=text, changed=tuple(map(str, files)))
        return await self._handlers.actions[type(action)](place, action, begin)
