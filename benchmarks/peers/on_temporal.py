"""Temporal's development server on a SQLite file: a signal, one activity, and a wait again."""

import argparse
import asyncio
import contextlib
import shutil
import tempfile
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.probe import SLEEPERS, Figures, free_port, parser, probe, report, running

TUNING = (
    "frontend.enableServerVersionCheck=false",
    "system.enableActivityEagerExecution=true",
    "history.transferProcessorMaxPollRPS=1000",
)


@activity.defn
async def step(sleeper: int) -> None:
    probe.step_started(sleeper)


@workflow.defn
class Sleeper:
    def __init__(self) -> None:
        self.events = 0

    @workflow.signal
    def event(self) -> None:
        self.events += 1

    @workflow.run
    async def run(self, sleeper: int) -> None:
        while True:
            await workflow.wait_condition(lambda: self.events > 0)
            self.events -= 1
            await workflow.execute_activity(
                step, sleeper, start_to_close_timeout=timedelta(seconds=60)
            )


async def connect(port: int) -> Client:
    async with asyncio.timeout(120):
        while True:
            with contextlib.suppress(RuntimeError):
                return await Client.connect(f"127.0.0.1:{port}")
            await asyncio.sleep(0.2)


async def run(port: int, options: argparse.Namespace) -> Figures:
    client = await connect(port)
    await asyncio.sleep(2)  # Its namespace comes a moment after its port.
    async with Worker(
        client,
        task_queue="wakes",
        workflows=[Sleeper],
        activities=[step],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=1000,
    ):
        handles = [
            await client.start_workflow(Sleeper.run, n, id=f"sleeper-{n}", task_queue="wakes")
            for n in range(SLEEPERS)
        ]
        return await probe.measure(lambda n: handles[n].signal(Sleeper.event), options)


def main() -> None:
    options, port = parser(__doc__).parse_args(), free_port()
    if not (temporal := shutil.which("temporal")):
        raise SystemExit("`temporal` is not on PATH. conda-forge has it as temporalio-cli.")
    with tempfile.TemporaryDirectory() as folder:
        command = [temporal, "server", "start-dev", "--headless", "--ip=127.0.0.1"]
        command += [f"--port={port}", f"--db-filename={folder}/temporal.db", "--log-level=error"]
        command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
        command += [f"--dynamic-config-value={value}" for value in TUNING]
        env = {"HOME": folder, "TMPDIR": folder, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with running(*command, env=env):
            report(asyncio.run(run(port, options)))


if __name__ == "__main__":
    main()
