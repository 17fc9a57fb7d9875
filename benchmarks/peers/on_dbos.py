"""DBOS on a PostgreSQL of its own: a send, one step, and a receive again."""

import argparse
import asyncio
import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbos import DBOS, SetWorkflowID

from benchmarks.probe import SLEEPERS, Figures, free_port, parser, probe, report, running


@DBOS.step()
async def step(sleeper: int) -> None:
    probe.step_started(sleeper)


@DBOS.workflow()
async def sleep_and_step(sleeper: int) -> None:
    while await DBOS.recv_async(timeout_seconds=3600):
        await step(sleeper)


@contextlib.contextmanager
def postgres(folder: str) -> Iterator[str]:
    debian = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not (initdb := debian or shutil.which("initdb")):
        raise SystemExit("PostgreSQL's `initdb` is not on PATH. Debian has it in postgresql.")
    programs, port = Path(initdb).resolve().parent, str(free_port())
    how: dict[str, Any] = {"cwd": folder}
    if os.geteuid() == 0:  # As which it will not run.
        shutil.chown(folder, how.setdefault("user", "nobody"))
    made = [initdb, "-D", "data", "-A", "trust", "-U", "postgres"]
    subprocess.run(made, check=True, capture_output=True, **how)
    where = ("-h", "127.0.0.1", "-p", port)
    with running(f"{programs}/postgres", "-D", "data", *where, "-k", "", end=signal.SIGQUIT, **how):
        while subprocess.run([programs / "pg_isready", "-q", *where]).returncode:
            time.sleep(0.1)
        yield f"postgresql://postgres:unused@127.0.0.1:{port}/bench"


async def run(url: str, options: argparse.Namespace) -> Figures:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "log_level": "CRITICAL",
            "enable_otlp": False,
            "notification_listener_polling_interval_sec": 0.001,
        }
    )
    DBOS.launch()
    for sleeper in range(SLEEPERS):
        with SetWorkflowID(f"sleeper-{sleeper}"):
            await DBOS.start_workflow_async(sleep_and_step, sleeper)
    return await probe.measure(lambda n: DBOS.send_async(f"sleeper-{n}", "event"), options)


if __name__ == "__main__":
    given = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, postgres(name) as address:
        report(asyncio.new_event_loop().run_until_complete(run(address, given)))
    os._exit(0)  # The workflows never end.
