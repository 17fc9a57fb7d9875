"""Limits on memory, processes and free disk. Every load here ends by itself, and is small."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from holon.domain.policy import Limits
from holon.protocol.jobs import ReadOutput, RunCommand
from holon_workers.host.commands.spool import Spool
from holon_workers.host.processes import resource_limits
from support.host import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")

MB = 10**6
MODES = ["off", "guarded", "workspace", "read-only"]
PYTHON = shutil.which("python3", path="/usr/bin:/usr/local/bin") or sys.executable


def python(code):
    return f"{PYTHON} -c {shlex.quote('import mmap, os, threading, time; ' + code)}"


HOG = python("held = b'x' * 120_000_000; time.sleep(20)")
RESERVE = python("import sys; os.posix_fallocate(os.open(sys.argv[1], 66), 0, 4 * 2**20)")


def limit(host, mode="off", **chosen):
    host.policy = {"sandbox": mode, "limits": Limits(**chosen)}


def killed_by(ending):
    found = re.search(r"limit (\w+) =", ending.detail)
    assert ending.status == ("failed" if found else "completed"), ending
    return found and found[1]


def left_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


@pytest.mark.parametrize("mode", MODES)
async def test_a_memory_hog_is_killed(host, mode):
    limit(host, mode, memory_mb=80)
    assert killed_by((await host.run(HOG)).ending) == "memory_mb"


async def test_memory_is_summed_over_children(host):
    limit(host, memory_mb=80)
    child = python("held = b'x' * 30_000_000; time.sleep(20)")
    output = await host.run(f"for i in 1 2 3 4; do setsid {child} & done; sleep 20")
    assert killed_by(output.ending) == "memory_mb"
    assert not left_in(host.root)


@pytest.mark.parametrize(
    "code",
    [
        "reserved = mmap.mmap(-1, 2**40, mmap.MAP_PRIVATE, 0)",
        "held = b'x' * 40_000_000; [os.fork() for _ in range(3)]",
        "f = open('big', 'rb'); m = mmap.mmap(f.fileno(), 0, prot=1); m.find(b'x')",
        "import subprocess; held = b'x' * 50_000_000; [subprocess.run('true') for _ in range(500)]",
    ],
    ids=["reserved", "shared by forks", "a mapped file", "vfork"],
)
async def test_reserved_but_unused_memory_does_not_count(host, code):
    with open(host.root / "big", "wb") as file:
        file.truncate(120 * MB)
    limit(host, memory_mb=80)
    assert not killed_by((await host.run(python(f"{code}; time.sleep(0.35)"))).ending)


@pytest.mark.parametrize(
    "mode", ["off", pytest.param("workspace", marks=pytest.mark.needs("bubblewrap"))]
)
async def test_files_in_tmpfs_count_as_memory(host, mode):
    limit(host, mode, memory_mb=40)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        fill = f"for i in $(seq 20); do head -c 5M /dev/zero > {folder}/$i; done"
        output = await host.run(f"mkdir -p {folder}; {fill}; sleep 20")
    assert killed_by(output.ending) == "memory_mb"


async def test_other_processes_files_in_tmpfs_do_not_count(host):
    limit(host, memory_mb=40)
    task = await host.start("read; sleep 0.3", accepts_input=True, yield_time_ms=0)
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.write(bytes(80 * MB))
        (host.home.path / "spool/task_1/input/1").write_text("\n")
        Spool.of(host.context(), "task_1").wake()
        assert not killed_by((await anext(task)).output.ending)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("start", ["bash", "setsid bash"])
async def test_a_tree_of_forks_is_killed(host, mode, start):
    limit(host, mode, processes=20)
    tree = "trap '' TERM; f() { (($1)) && { f $(($1-1)) & f $(($1-1)) & }; sleep 20; }; f 5"
    output = await host.run(f"{start} -c {shlex.quote(tree)}; sleep 20")
    assert killed_by(output.ending) == "processes"
    assert not left_in(host.root)


async def test_threads_have_a_wider_limit(host):
    limit(host, processes=10)
    start = "[threading.Thread(target=time.sleep, args=({},)).start() for _ in range({})]"
    assert not killed_by((await host.run(python(start.format(0.3, 100)))).ending)
    assert killed_by((await host.run(python(start.format(20, 600)))).ending) == "processes"


async def test_processes_that_have_ended_do_not_count(host):
    limit(host, processes=10)
    assert not killed_by((await host.run("for i in $(seq 400); do /bin/true; done")).ending)


@pytest.mark.parametrize("mode", ["off", "workspace"])
async def test_a_runaway_in_the_background_is_killed_with_no_worker_watching(host, mode):
    limit(host, mode, memory_mb=80)
    cmd = f"(until test -e go; do sleep 0.02; done; {HOG}) &"
    assert not killed_by((await host.run(cmd, "task_1")).ending)
    (host.root / "go").touch()
    await until(lambda: not Spool.of(host.context(), "task_1").supervised())
    output = (await host.read(ReadOutput(task_id="task_1"))).output
    assert killed_by(output.ending) == "memory_mb" and "memory_mb" in output.text
    assert not left_in(host.root)


async def test_a_strict_command_cannot_reserve_space_uncounted(host):
    limit(host, "workspace")
    await host.run("for i in 1 2 3; do fallocate -l 4M $i; done")
    assert sum(file.stat().st_blocks for file in host.root.iterdir()) * 512 < MB
    punched = await host.run("head -c 64K /dev/zero > full; fallocate --punch-hole -l 64K full")
    assert punched.ending.exit_status == 0


def free_mb(host):
    return shutil.disk_usage(host.root).free // MB


@pytest.mark.parametrize(
    ("mode", "step"),
    [
        ("off", "head -c 4M /dev/zero >> one"),
        ("workspace", "head -c 4M /dev/zero > $i"),
        ("off", "exec 3>> one; fallocate -l $((i * 4))M one"),
        ("workspace", f"{RESERVE} $i"),
    ],
)
async def test_a_disk_filler_is_killed_and_its_neighbour_goes_on(host, mode, step):
    limit(host, mode, min_free_disk_mb=free_mb(host) + 1000)
    cmd = "until test -e done; do echo waiting | tee -a log; sleep 0.02; done"
    neighbour = await host.start(cmd, yield_time_ms=0)
    output = await host.run(f"for i in $(seq 60); do {step}; sleep 0.02; done")
    (host.root / "done").touch()
    assert killed_by(output.ending) == "min_free_disk_mb"
    assert not killed_by((await anext(neighbour)).output.ending)
    shutil.rmtree(host.root)


async def test_reading_and_cleaning_up_work_on_a_disk_that_is_already_low(host):
    (host.root / "big").write_bytes(bytes(40 * MB))
    limit(host, min_free_disk_mb=free_mb(host) + 1000)
    cmd = "cat big; cat big | wc -c > size; sleep 0.25; rm big; sleep 0.25"
    assert not killed_by((await host.run(cmd)).ending)


async def test_writing_is_allowed_while_free_space_is_above_the_floor(host):
    limit(host, min_free_disk_mb=1)
    assert not killed_by((await host.run("head -c 40M /dev/zero > f; sleep 0.25; rm f")).ending)


async def test_a_repeat_of_the_job_names_the_limit_too(host):
    limit(host, memory_mb=80)
    job = host.job(RunCommand(cmd=HOG, yield_time_ms=60_000))
    first = await host.outcomes(job)
    host.restart()
    assert await host.outcomes(job) == first and killed_by(first[0].output.ending) == "memory_mb"


def test_the_defaults_follow_the_machine():
    assert 0 < resource_limits.default_memory() <= psutil.virtual_memory().total // 2
    assert (
        resource_limits.default_processes() < int(Path("/proc/sys/kernel/pid_max").read_text()) / 4
    )
    floors = [
        resource_limits.default_floor(size * MB) // MB for size in (500, 50_000, 200_000, 10**7)
    ]
    assert floors == [100, 1024, 2000, 4096]


def test_a_file_counts_however_long_its_path_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(22):
        os.mkdir("d" * 200)
        os.chdir("d" * 200)
    usage = resource_limits.ResourceUsage()
    usage.resident = {os.getpid(): 0}
    with open("growing", "wb") as file:
        found = usage.files_being_written().values()
        assert any(os.path.samestat(status, os.fstat(file.fileno())) for status in found)
