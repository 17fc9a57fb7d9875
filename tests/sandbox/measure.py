"""Times `true` in each mode, from the call to its result, beside a bare subprocess.run.

PYTHONPATH=tests .venv/bin/python tests/sandbox/measure.py
"""

import asyncio
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from holon_bus.home import Home
from support.host import Host

BARE = {"true": ["true"], "bash -c true": ["bash", "-c", "true"]}


async def main(folder):
    subprocess.run(["git", "init", "--quiet", folder / "work"], check=True)
    host, times = Host(Home(folder / "home"), folder / "work"), defaultdict(list)
    for name in [*BARE, "off", "guarded", "workspace"] * 40:
        host.policy, began = {"sandbox": name}, time.perf_counter()
        if name in BARE:
            subprocess.run(BARE[name], check=True)
        else:
            assert (await host.run("true")).ending.exit_status == 0
        times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(taken) * 1000 for name, taken in times.items()}
    for name, ms in medians.items():
        ratios = ", ".join(f"{ms / medians[bare]:.0f} x `{bare}`" for bare in BARE)
        print(f"{name:12} {ms:6.1f} ms  {ratios}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name).resolve()))
