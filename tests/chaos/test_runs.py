"""Short seeded chaos runs, started as `scripts/chaos` starts them.

No verdict here turns on timing: recovery is not timed, and a run makes up for what chance left out.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from chaos.run import parse
from support.needs import require
from support.waiting import eventually

pytestmark = pytest.mark.timeout(1800)  # A run tells of a stall itself, and that takes a while.


@contextlib.contextmanager
def chaos(folder, flags, stderr=None):
    require("curl")
    command = [sys.executable, "-P", "-m", "chaos", "--json", "--keep", folder, *flags.split()]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    # In a session of its own, like other tests' daemons: Linux shares the CPU out by session.
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def finished(folder, flags):
    with chaos(folder, flags, stderr=subprocess.PIPE) as process:
        findings, progress = process.communicate()
    assert findings, f"The run ended early: {progress.decode().splitlines()[:-30:-1]}"
    return json.loads(findings), process.returncode


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        ("", ("bus kill", "clock jump back", "clock jump forward", "laptop sleep")),
        ("--cluster --steady-clock", ("bus leader kill",)),
    ],
)
def test_a_short_run_has_no_violation(tmp_path, flags, faults):
    if "--cluster" in flags:
        require("current-nats")
    size = "--agents 2 --items 3 --inputs 200 --faults 15 --patience 240"
    found, status = finished(tmp_path, f"--seed 1 {size} --untimed {flags}")
    assert {name: texts for name, texts in found["violations"].items() if texts} == {}
    assert status == 0 and found["inputs"]["total"] >= 200 and found["faults"]["total"] == 15
    assert all(found["faults"][f"{role} kill"] for role in ("agent", "gateway", "router", "host"))
    assert all(found["faults"][kind] for kind in faults)
    done = ("command", "background", "child", "approve", "deny", "timer", "takeovers")
    done += ("dependencies within an agent", "dependencies across agents", "aborted turns")
    done += ("held connections let through", "files in them", "items on an engine")
    done += ("messages posted to the chat", *["fires of the cron timer"] * (not flags))
    assert all(found["work"][what] for what in done)


@pytest.mark.long
def test_a_run_without_fenced_appends_finds_violations(tmp_path):
    flags = "--seed 1 --agents 2 --items 2 --inputs 60 --faults 2 --patience 240 --without-fence"
    found, status = finished(tmp_path, flags)
    assert status == 1 and found["violations"]["the journal is one chain"]


@pytest.mark.long
async def test_ctrl_c_leaves_no_process_behind_not_even_a_frozen_one(tmp_path):
    def status(process):
        try:
            return process.status() if process.is_running() else psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return psutil.STATUS_ZOMBIE

    with chaos(
        tmp_path, "--seed 1 --agents 1 --items 2 --inputs 1 --only freeze --patience 240"
    ) as process:
        top = psutil.Process(process.pid)
        await eventually(lambda: psutil.STATUS_STOPPED in map(status, top.children(True)), 900)
        started = top.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and len(started) > 9
    await eventually(lambda: set(map(status, started)) == {psutil.STATUS_ZOMBIE})


@pytest.mark.parametrize(
    "flags",
    [
        "--agents 0",
        "--items 1",
        "--faults -1",
        "--inputs many",
        "--keep .",
        "--workers 1",
        "--only network",
        "--spare --network",
    ],
)
def test_wrong_flags_are_refused(flags, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        parse(flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.long
def test_the_preload_imports():
    """A fork server ignores a failed preload, and then every restart spends seconds on imports."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-P", "-c", "import chaos.warm"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
