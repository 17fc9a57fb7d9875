"""Starting commands, sending them input and stopping them, also across crashes."""

import asyncio
import contextlib
import os
import signal
import sys
import time

import psutil
import pytest
import time_machine

from holon.protocol.jobs import Ending, ReadOutput, RunCommand, SendInput, StopCommand
from holon_workers.host.commands import lifecycle
from holon_workers.host.commands.spool import Spool
from support.host import until

AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"
WORKER = """
import asyncio, pathlib, sys
from holon.protocol.jobs import Job
from holon_bus.local.home import Home
from holon_workers.host.job_runner import JobRunner
async def main():
    machine = JobRunner(Home(pathlib.Path(sys.argv[1])), lambda *_: asyncio.sleep(0))
    async for _ in machine.perform(Job.model_validate_json(sys.argv[2])):
        pass
asyncio.run(main())
"""


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def result(task):
    [outcome] = [outcome async for outcome in task]
    return outcome.output


async def sleeper(host):
    """Start a task. Return it with the pids of its supervisor, that one's child, and its shell."""
    task = await host.start("echo $$ up; exec sleep 600")
    shell = int((await host.shows("up")).split()[0])
    top = Spool(host.home.path / "spool/task_1").shell()
    return task, psutil.Process(top).ppid(), top, shell


@pytest.mark.parametrize(
    ("cmd", "text", "status", "code"),
    [
        ("echo out; echo err >&2", "out\nerr\n", "completed", 0),
        ("exit 3", "", "failed", 3),
        ("kill -9 0", "", "failed", 137),
        ("cat", "", "completed", 0),
        ("yes | head -1", "y\n", "completed", 0),
        ("exec >&- 2>&-; sleep 0.1", "", "completed", 0),
    ],
)
async def test_a_quick_command_gives_one_outcome(host, cmd, text, status, code):
    output = await host.run(cmd)
    assert (output.text, output.ending) == (text, Ending(status=status, exit_status=code))


async def test_environment_and_directory(host, monkeypatch):
    for name in ("HOLON_CONTROL_TOKEN", "HOLON_BUS_URL", "HOLON_HOME", "PAGER", "MINE"):
        monkeypatch.setenv(name, "set")
    (host.root / "sub").mkdir()
    cmd = "echo $HOLON_CONTROL_TOKEN$HOLON_BUS_URL$HOLON_HOME $PAGER $MINE; pwd"
    assert (await host.run(cmd, workdir="sub")).text == f"cat set\n{host.root}/sub\n"
    job = host.job(RunCommand(cmd="pwd", yield_time_ms=60_000)).but(root=None)
    assert (await host.outcomes(job))[0].output.text == f"{host.home.agent_home('main')}\n"


@pytest.mark.parametrize(
    ("options", "id", "reason"),
    [
        ({"cmd": "true", "workdir": "nowhere"}, "task_1", "does not exist"),
        ({"cmd": "a\0b"}, "task_1", "NUL"),
        ({"cmd": "echo \ud800"}, "task_1", "could not start"),
        ({"cmd": "x" * 200_000}, "task_1", "Write it to a file"),
        ({"cmd": "true", "timeout_ms": -1}, "task_1", "timeout_ms"),
        ({"cmd": "true"}, "../task", "not a valid id"),
    ],
)
async def test_a_command_that_cannot_start_fails_with_the_reason(host, options, id, reason):
    outcome = await host.do(RunCommand(yield_time_ms=60_000, **options), id)
    assert not outcome.ok
    assert outcome.output.ending.status == "failed"
    assert reason in outcome.output.ending.detail


async def test_a_failure_to_start_is_final(host):
    command = RunCommand(cmd="touch ran", workdir="later")
    first = await host.do(command, "task_1")
    (host.root / "later").mkdir()
    assert await host.do(command, "task_1") == first
    assert not (host.root / "later/ran").exists()


async def test_a_slow_command_yields_and_a_repeat_gets_the_same_outcomes(host):
    cmd = f"echo x >> runs; echo early; {AWAIT_GO}; echo late"
    job = host.job(RunCommand(cmd=cmd, yield_time_ms=100), "task_1")
    outcomes = host.machine.perform(job)
    first, rest = await anext(outcomes), asyncio.create_task(result(outcomes))
    await until(lambda: host.live == ["early\n"])
    (host.root / "go").touch()
    last = await rest
    assert first.output.ending is None
    assert (last.text, last.ending.status) == ("early\nlate\n", "completed")
    host.restart()
    assert [outcome.output for outcome in await host.outcomes(job)] == [first.output, last]
    assert "".join(host.live) == "early\nlate\n"
    assert (host.root / "runs").read_text() == "x\n"


async def test_concurrent_repeats_run_once(host):
    outputs = await asyncio.gather(*(host.run("echo x >> f; echo $$", "task_1") for _ in range(5)))
    assert len(set(outputs)) == 1
    assert (host.root / "f").read_text() == "x\n"


@pytest.mark.needs("bubblewrap")
async def test_a_command_that_kills_its_worker_runs_once_and_reports(host):
    cmd = f"echo x >> runs; until [ -s pid ]; do sleep 0.02; done; kill -9 $(cat pid); {AWAIT_GO}"
    job = host.job(RunCommand(cmd=f"{cmd}; echo done; exit 3", yield_time_ms=60_000))
    arguments = ("-c", WORKER, host.home.path, job.model_dump_json())
    worker = await asyncio.create_subprocess_exec(sys.executable, *arguments)
    (host.root / "pid").write_text(str(worker.pid))
    assert await worker.wait() == -signal.SIGKILL
    (host.root / "go").touch()
    [outcome] = await host.outcomes(job)
    assert (outcome.output.text, outcome.output.ending.exit_status) == ("done\n", 3)
    assert (host.root / "runs").read_text() == "x\n"


async def test_cancelling_the_worker_leaves_the_command(host):
    running = asyncio.create_task(host.run(f"echo up; {AWAIT_GO}", "task_1"))
    await host.shows("up")
    running.cancel()
    await asyncio.wait([running])
    (host.root / "go").touch()
    outcome = await host.read(ReadOutput(task_id="task_1", wait_ms=20_000))
    assert outcome.output.ending.status == "completed"


async def test_a_killed_supervisor_interrupts_and_the_command_can_still_be_stopped(host):
    task, supervisor, top, shell = await sleeper(host)
    os.kill(supervisor, signal.SIGKILL)
    ending = (await result(task)).ending
    assert ending.status == "interrupted"
    assert f"(pid {top})" in ending.detail
    await host.do(StopCommand(task_id="task_1"))
    assert not alive(shell)


async def test_after_a_reboot_a_reused_pid_is_not_the_command(host):
    folder = host.home.folder("spool", "task_1")
    (folder / "started").write_text('{"at": 1}')
    (folder / "process").write_text(f'[{os.getpid()}, "another boot/1"]')
    outcomes = await host.outcomes(host.job(RunCommand(cmd="touch ran"), "task_1"))
    assert outcomes[-1].output.ending.status == "interrupted"
    assert "machine restarted" in outcomes[-1].output.ending.detail
    assert not (host.root / "ran").exists()


async def test_a_shutdown_marks_the_command_interrupted(host):
    task, *pids = await sleeper(host)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert (await result(task)).ending.status == "interrupted"


async def test_a_timeout_fails_the_command(host):
    ending = (await host.run("sleep 600", timeout_ms=100)).ending
    assert ending.status == "failed" and "timed out" in ending.detail and "100 ms" in ending.detail


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
async def test_stop_ends_the_whole_tree(host):
    task = await host.start(
        "(setsid sleep 600 & echo $!); (trap '' TERM; echo $BASHPID; touch deaf; exec sleep 600) &"
        "until [ -e deaf ]; do sleep 0.02; done; trap 'echo bye; exit' TERM; echo $$ up; wait"
    )
    pids = [int(pid) for pid in (await host.shows("up")).split()[:3]]
    assert all(map(alive, pids))
    assert (await host.do(StopCommand(task_id="task_1"))).ok
    assert not any(map(alive, pids))
    output = await result(task)
    assert output.ending.status == "cancelled"
    assert output.text.endswith("bye\n")


async def test_a_command_that_is_stopped_early_never_starts(host):
    assert (await host.do(StopCommand(task_id="task_1"))).ok
    assert (await host.run("touch ran", "task_1")).ending.status == "cancelled"
    assert not (host.root / "ran").exists()


@pytest.mark.parametrize("tty", [False, True])
async def test_a_background_child_outlives_the_shell(host, tty):
    cmd = f"({AWAIT_GO}; echo serving; exec sleep 600) & echo $!"
    output = await host.run(cmd, "task_1", tty=tty)
    assert output.ending.status == "completed"
    assert "left processes running" in output.ending.detail
    (host.root / "go").touch()
    await host.shows("serving")
    assert await host.run(cmd, "task_1", tty=tty) == output
    await host.do(StopCommand(task_id="task_1"))
    assert not alive(int(output.text))


async def test_input_sent_before_the_start_arrives_in_order(host):
    inputs = [SendInput(task_id="task_1", text=f"{n}\n", close=n == 4) for n in range(5)]
    *sent, output = await asyncio.gather(
        *map(host.do, inputs), host.run("cat", "task_1", accepts_input=True)
    )
    assert all(outcome.ok for outcome in sent)
    assert output.text == "0\n1\n2\n3\n4\n"
    assert "has ended" in (await host.do(inputs[0])).text


async def test_input_that_is_not_read_waits_in_a_bounded_queue(host, monkeypatch):
    monkeypatch.setattr(lifecycle, "INPUT_WAIT", 0.05)
    task = await host.start(f"{AWAIT_GO}; head -c 2000000 | wc -c", accepts_input=True)
    much = SendInput(task_id="task_1", text="x" * 2_000_000)
    assert "Queued" in (await host.do(much)).text
    assert "earlier input" in (await host.do(much)).text
    (host.root / "go").touch()
    assert int((await result(task)).text) == 2_000_000


async def test_queued_input_keeps_its_order_when_the_clock_is_set_back(host, monkeypatch):
    monkeypatch.setattr(lifecycle, "INPUT_WAIT", 0.05)
    task = await host.start(f"{AWAIT_GO}; tr -s x", accepts_input=True)
    await host.do(SendInput(task_id="task_1", text="x" * 200_000 + "first "))
    with time_machine.travel(time.time() - 3600):
        await host.do(SendInput(task_id="task_1", text="second", close=True))
    (host.root / "go").touch()
    assert (await result(task)).text == "xfirst second"


async def test_a_command_goes_to_the_background_though_the_clock_is_behind_its_start(host):
    with time_machine.travel(time.time() - 3600):
        await (await host.start("sleep 600", yield_time_ms=50)).aclose()


async def test_input_is_refused_with_the_reason(host, monkeypatch):
    monkeypatch.setattr(lifecycle, "START_WAIT", 0.05)
    send = SendInput(task_id="task_1", text="x")
    assert "has not started" in (await host.do(send)).text
    await (await host.start("sleep 600")).aclose()
    assert "accepts_input" in (await host.do(send)).text


async def test_a_command_can_use_a_terminal(host):
    task = await host.start("stty size; read name </dev/tty; echo hi $name; cat", tty=True)
    await host.shows("40 120\n")
    await host.do(SendInput(task_id="task_1", text="Zoë\n"))
    await host.shows("hi Zoë\n")
    await host.do(SendInput(task_id="task_1", text="no newline", close=True))
    assert (await result(task)).ending.status == "completed"


async def test_ctrl_c_reaches_the_command_alone(host):
    task = await host.start("echo up; exec sleep 600", tty=True)
    await host.shows("up")
    await host.do(SendInput(task_id="task_1", text="\x03"))
    assert (await result(task)).ending == Ending(status="failed", exit_status=130)


async def test_a_task_belongs_to_its_agent(host):
    await host.do(StopCommand(task_id="task_1"), agent="other")
    task = await host.start("cat", accepts_input=True)
    for outcome in (
        await host.read(ReadOutput(task_id="task_1"), agent="other"),
        await host.do(SendInput(task_id="task_1", text="theirs"), agent="other"),
        await host.do(StopCommand(task_id="task_1"), agent="other"),
    ):
        assert not outcome.ok
        assert "no such task" in outcome.text
    await host.do(SendInput(task_id="task_1", text="mine", close=True))
    assert (await result(task)).text == "mine"
