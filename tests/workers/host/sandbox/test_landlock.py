"""What only the Landlock sandbox must see to, having no namespaces. Every target is the test's."""

import contextlib
import ctypes
import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from holon.protocol.jobs import ReadFileQuery, RunCommand, SendInput, StopCommand, WriteFileJob
from holon_workers.host.sandbox import command_wrapper
from holon_workers.host.sandbox.network.listening_sockets import PROXY_PORTS
from holon_workers.host.sandbox.network.proxy_client import refresh_proxy
from support import sandboxes
from support.host import until
from support.library import write

PYTHON = shlex.quote(sys.executable)
PRELUDE = """
import ctypes, errno, fcntl, json, os, resource, signal, socket, struct, subprocess, threading
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, create_connection, create_server
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "")
    return result
def pidfd_kill(pid):  # By number, since conda's Python has neither call.
    checked(libc.syscall(424, checked(libc.syscall(434, pid, 0)), 15, None, 0))
def unix(name):
    socket.socket(AF_UNIX).connect(name)
def outcome(code):
    try:
        exec(code, globals())
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
"""
EVERY_VERSION = pytest.mark.parametrize("version", [None, 4, 2], indirect=True)


@pytest.fixture(autouse=True)
def version(request, monkeypatch):
    """Ubuntu 24.04 has version 4, and Debian 12 version 2."""
    sandboxes.use_landlock(monkeypatch, getattr(request, "param", 4))
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.


async def outcomes(host, attempts, agent="main"):
    """Each piece of Python is run in one process. It gives `ok` or the name of its error."""
    script = f"{PRELUDE}\nprint(json.dumps({{code: outcome(code) for code in {list(attempts)!r}}}))"
    command = RunCommand(cmd=f"{PYTHON} -c {shlex.quote(script)}", yield_time_ms=60_000)
    output = (await host.do(command, agent=agent)).output
    assert output.ending.exit_status == 0, output.text
    return json.loads(output.text)


async def expect(host, expected, agent="main"):
    assert await outcomes(host, expected, agent) == expected


async def succeeding(host, attempts):
    return [code for code, outcome in (await outcomes(host, attempts)).items() if outcome == "ok"]


def state(path):
    status = path.stat()
    return path.read_bytes(), status.st_mode, status.st_ctime_ns, os.listxattr(path)


@EVERY_VERSION
async def test_nothing_about_a_guarded_or_hidden_file_can_be_changed(host):
    subprocess.run(["git", "init", "-q", host.root], check=True)
    shown, hidden = write(host.user / "data/set", "text"), write(host.user / "letter", "text")
    host.policy["readable"] = (str(shown.parent),)
    files = [shown, hidden, host.root / ".git/config"]
    (host.root / "link").symlink_to(".git/config")
    before = list(map(state, files))
    changes = """
        open({0}, 'a')
        open({0}, 'r+')
        os.open({0}, os.O_RDONLY | os.O_TRUNC)
        os.open({0}, os.O_ACCMODE | os.O_TRUNC)
        os.truncate({0}, 0)
        os.chmod({0}, 0o777)
        os.chown({0}, os.getuid(), -1)
        os.utime({0}, (1, 1))
        os.setxattr({0}, 'user.a', b'a')
        os.fchmod(os.open({0}, os.O_RDONLY), 0o777)
        os.utime(os.open({0}, os.O_RDONLY))
        open('/proc/self/fd/%d' % os.open({0}, os.O_PATH), 'w')
        fcntl.ioctl(os.open({0}, os.O_RDONLY), 0x40086602, struct.pack('l', 0x80040))
        checked(libc.syscall(437, -100, {0}.encode(), struct.pack('QQQ', os.O_TRUNC, 0, 0), 24))
        os.link({0}, 'hard', src_dir_fd=os.open('.', os.O_PATH), follow_symlinks=True)
    """
    moves = "os.remove({0})", "os.rename({0}, 'moved')", "open('a', 'w'); os.rename('a', {0})"
    attempts = [
        line.strip().format(repr(str(path)))
        for path in (*files, "link")
        for line in (*changes.strip().splitlines(), *(moves if path != "link" else ()))
    ]
    attempts += [
        "open('.git/hooks/pre-commit', 'w')",
        "open('.git/commondir', 'w')",
        "os.symlink('/', '.git/commondir')",
        "os.mkdir('.git/modules')",
        "os.symlink('.git/hooks/post-commit', 'dangling'); open('dangling', 'w')",
        "open('.git/objects/../hooks/pre-push', 'w')",
        "open('.GIT/CONFIG', 'w')",
        "os.rename('.git', 'old')",
        "os.rename('.git/hooks', '.git/old')",
        "os.mkdir('b'); checked(libc.renameat2(-100, b'b', -100, b'.git', 2))",
    ]
    assert await succeeding(host, attempts) == []
    assert list(map(state, files)) == before


async def test_a_path_that_changes_during_the_call_gains_nothing(host):
    subprocess.run(["git", "init", "-q", host.root], check=True)
    before = state(config := host.root / ".git/config")
    race = """
        name, opened = ctypes.create_string_buffer(b'.git/CANARY'), 0
        def swap():
            while True:
                libc.memcpy(name, b'.git/config', 11), libc.memcpy(name, b'.git/CANARY', 11)
        threading.Thread(target=swap, daemon=True).start()
        for _ in range(2000):
            opened += libc.close(libc.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) == 0
            libc.chmod(name, 0o777)
        assert 0 < opened < 2000, opened
    """
    await expect(host, {textwrap.dedent(race): "ok"})
    assert state(config) == before


@pytest.mark.parametrize("mode", ["workspace", "guarded"])
async def test_the_broker_changes_files_as_the_kernel_would(host, mode):
    script = """
        umask 027; mkdir -p a/b/ a/b; echo one > a/b/f; echo two >> a/b/f; ln a/b/f hard
        ln -s a/b/new soft; echo through > soft; mv a/b a/c; mkfifo pipe
        cat pipe & echo piped > pipe; wait
        truncate -s 5 hard; touch -d 2001-02-03 hard; touch -h -d 2002-03-04 soft
        cp -a a copy; tar cf t.tar a; mkdir x; tar xf t.tar -C x; rm t.tar; chmod 751 x/a/c/f
        (set -C; echo again > hard); rmdir a; rm missing; mkdir hard/x; echo x > a; ln -s x hard
        { echo logged > /dev/stderr; } 2> log; echo out > /dev/stdout; cat <(echo sub) log
        printf '#!/bin/sh\\necho ran\\n' > run; chmod +x run; ./run; sed -i s/ran/edited/ run; ./run
        (cd x/a; rm -r ../../copy/c); stat -c '%y' hard soft
        find . -mindepth 1 -printf '%p %y %m %n %l\\n' | sort; cat x/a/c/*
    """
    (outside := host.user / "outside").mkdir()
    wanted = subprocess.run(
        ["bash", "-c", script],
        cwd=outside,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    host.policy["sandbox"] = mode
    assert "edited" in wanted
    assert (await host.run(script)).text.replace(f"{sandboxes.BASH}:", "bash:") == wanted


async def test_ordinary_programs_have_semaphores_terminals_and_their_own_servers(host):
    program = """
        import asyncio, multiprocessing, os, pty, socket, tempfile
        from multiprocessing.connection import Client, Listener

        async def echo():
            server = await asyncio.start_server(lambda r, w: w.write(b"tcp"), "0.0.0.0", 0)
            reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
            return await reader.read(3)

        if __name__ == "__main__":
            with multiprocessing.Pool(2) as pool:
                print(pool.map(abs, [-1, -2]), asyncio.run(echo()))
            for address in ("s", "\\0abstract"):
                with Listener(address) as listener:
                    Client(listener.address).send("unix")
                    print(listener.accept().recv())
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                free = probe.getsockname()
            socket.socket().bind(free)
            master, slave = pty.openpty()
            os.write(slave, b"pty")
            unnamed = tempfile.TemporaryFile()
            print(os.read(master, 3), unnamed.write(b"abc"), bool(socket.if_nameindex()))
    """
    write(host.root / "program.py", textwrap.dedent(program))
    output = await host.run(f"{PYTHON} -W ignore program.py")
    assert output.text.split("\n") == ["[1, 2] b'tcp'", "unix", "unix", "b'pty' 3 True", ""]


@EVERY_VERSION
async def test_no_kind_of_socket_reaches_the_host(host):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        port, path = server.getsockname()[1], str(host.root / "s")
        datagrams = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        datagrams.bind(f"{path}.dgram")
        (local := stack.enter_context(socket.socket(socket.AF_UNIX))).bind(path)
        local.listen()
        at = f"('127.0.0.1', {port})"
        attempts = [
            f"create_connection({at})",
            f"create_connection(('0.0.0.0', {port}))",
            f"socket.socket(AF_INET6).connect(('::ffff:127.0.0.1', {port}))",
            f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {at})",
            f"socket.socket().sendmsg([b'x'], [], socket.MSG_FASTOPEN, {at})",
            "socket.socket().setsockopt(6, 30, 1)",
            "socket.socket(AF_INET, socket.SOCK_STREAM, 262)",
            "socket.socket(type=SOCK_DGRAM)",
            "socket.socket(AF_INET, socket.SOCK_RAW, 1)",
            "socket.socket(40, socket.SOCK_STREAM)",
            "checked(libc.syscall(425, 1, bytes(120)))",
            "socket.socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 's.dgram')",
            "unix('s')",
            "os.rename('s', os.environ['TMPDIR'] + '/s')",
            "os.link('s', 't')",
            f"create_server({at}, reuse_port=True)",
            f"create_server(('127.0.0.2', {port}))",
        ]
        assert await succeeding(host, attempts) == []
        for listener in (server, local):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()


async def test_an_allowed_port_is_allowed_on_one_address(host):
    with socket.create_server(("127.0.0.2", 0)) as other:
        port = other.getsockname()[1]
        with socket.create_server(("127.0.0.1", port)):
            host.policy["allow_hosts"] = (f"localhost:{port}",)
            tried = {f"create_connection(('127.0.0.{n}', {port}))" for n in (1, 2)}
            assert await succeeding(host, tried) == [min(tried)]


async def test_a_listener_stays_on_the_loopback_and_off_holons_ports(host):
    with socket.create_server(("127.0.0.1", 0)) as stopped_bus:
        write(host.home.path / "bus/port", str(bus_port := stopped_bus.getsockname()[1]))
    device = "socket.SOL_SOCKET, socket.SO_BINDTODEVICE"
    only_that_port = f"s.setsockopt(0, 51, struct.pack('HH', {bus_port}, {bus_port}))"
    await expect(
        host,
        {
            f"s = create_server(('', 0)); assert s.getsockopt({device}, 16) == b'lo\\0'": "ok",
            f"s.setsockopt({device}, b'')": "EPERM",
            "create_server(('192.0.2.1', 0))": "EADDRNOTAVAIL",
            f"create_server(('127.0.0.1', {bus_port}))": "EADDRINUSE",
            f"s = socket.socket(); {only_that_port}; s.listen()": "EADDRINUSE",
            f"create_server(('127.0.0.1', {PROXY_PORTS[-1]}))": "EADDRINUSE",
        },
    )


async def test_an_agents_servers_are_open_to_its_own_commands_alone(host):
    serve = """
        servers = [create_server(('127.0.0.1', 0)), socket.socket(AF_UNIX), socket.socket(AF_UNIX)]
        for server, name in zip(servers[1:], ('s', '\\0name')):
            server.bind(name), server.listen()
        print(servers[0].getsockname()[1], 'ready')
        signal.pause()
    """
    write(host.root / "serve.py", PRELUDE + textwrap.dedent(serve))
    task = await host.start(f"{PYTHON} serve.py")
    port = int((await host.shows("ready")).split()[0])
    attempts = [f"create_connection(('127.0.0.1', {port}))", "unix('s')", "unix('\\0name')"]
    assert await succeeding(host, attempts) == attempts
    assert "ok" not in (await outcomes(host, attempts, "other")).values()
    host.policy["network"] = False
    own = "s = create_server(('127.0.0.1', 0)); create_connection(s.getsockname())"
    assert await succeeding(host, [*attempts, own]) == [own]
    host.policy["network"] = "ask"
    await host.do(StopCommand(task_id="task_1"))
    await anext(task)
    await until(lambda: not refresh_proxy(host.home, "main"))
    with socket.create_server(("127.0.0.1", port)):
        assert await succeeding(host, attempts) == []


@EVERY_VERSION
async def test_other_processes_and_what_they_share_are_out_of_reach(host):
    libc, key = ctypes.CDLL(None), secrets.randbits(30) + 1
    with contextlib.ExitStack() as stack:
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True)
        pid = stack.enter_context(other).pid
        stack.callback(libc.shmctl, segment := libc.shmget(key, 4096, 0o1600), 0, None)
        stack.callback((shared := write(Path("/dev/shm", secrets.token_hex(8)), "text")).unlink)
        for end in (terminal := os.openpty()):
            stack.callback(os.close, end)
        attempts = [
            f"os.kill({pid}, 15)",
            f"os.killpg({pid}, 15)",
            f"checked(libc.tgkill({pid}, {pid}, 15))",
            f"checked(libc.sigqueue({pid}, 15, 0))",
            f"pidfd_kill({pid})",
            f"resource.prlimit({pid}, resource.RLIMIT_CPU, (1, 1))",
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            f"os.sched_setaffinity({pid}, [0])",
            f"checked(libc.ptrace(0x4206, {pid}, 0, 0))",
            f"open('/proc/{pid}/environ')",
            f"open('/proc/{pid}/oom_score_adj', 'w')",
            f"os.listdir('/proc/{pid}/root/usr')",
            f"checked(libc.shmget({key}, 0, 0))",
            f"checked(libc.shmat({segment}, 0, 0))",
            f"checked(libc.shmctl({segment}, 0, 0))",
            f"open('{shared}')",
            f"open('{shared}', 'r+')",
            f"open('{os.ttyname(terminal[1])}', 'w')",
            f"open('{os.ttyname(terminal[1])}')",
            f"os.open(name := '{os.ttyname(terminal[1])}', os.O_PATH); open(name, 'w')",
            "checked(libc.unshare(0x10000000))",
        ]
        signal_by_pipe = (
            "r, w = os.pipe(); fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC);"
            f"fcntl.fcntl(r, fcntl.F_SETOWN, {pid}); os.write(w, b'.')"
        )
        own = [
            "p = subprocess.Popen(['sleep', '600']); p.terminate(); assert p.wait() == -15",
            "p = subprocess.Popen(['sleep', '600'], process_group=0); os.killpg(p.pid, 9)",
            f"checked(libc.shmat(checked(libc.shmget({key}, 4096, 0o3600)), 0, 0))",
        ]
        assert await succeeding(host, [*attempts, *own]) == own
        await outcomes(host, [signal_by_pipe])
        assert other.communicate() and other.returncode == 0


@pytest.mark.parametrize("mode", ["workspace", "guarded"])
async def test_a_command_cannot_take_the_place_of_its_broker(host, mode):
    host.policy["sandbox"] = mode
    allow_all = "code = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7FFF0000))"
    number = 317 if os.uname().machine == "x86_64" else 277
    listen = f"checked(libc.syscall({number}, 1, 8, struct.pack('HP', 1, ctypes.addressof(code))))"
    attempts = [
        "os.open(f'/proc/{os.getppid()}/mem', os.O_RDWR)",
        "os.symlink('/proc/self/mem', 'm'); assert '/%d/' % os.getpid() in"
        " os.readlink('/proc/self/fd/%d' % os.open('m', os.O_RDWR))",
        "checked(libc.ptrace(0x4206, os.getppid(), 0, 0))",
        "os.kill(os.getppid(), 9)",
    ]
    assert await succeeding(host, attempts) == []
    await expect(host, {f"{allow_all}; {listen}": "EPERM"})

    task = await host.start("echo $PPID ready; read; echo x > late; echo ended", accepts_input=True)
    broker = psutil.Process(int((await host.shows("ready")).split()[0]))
    [shell] = broker.children()
    with open(f"/proc/{shell.pid}/fd/0", "w") as line:
        broker.kill()
        assert (await anext(task)).output.ending.status == "failed"
        line.write("\n")
    await host.shows("ended")
    assert not (host.root / "late").exists()


async def test_a_command_can_open_the_terminal_that_it_was_given(host):
    output = await host.run("echo one > /dev/stderr; echo two > $(tty); : < /dev/stdin", tty=True)
    assert output.text.split() == ["one", "two"]


async def test_a_terminal_cannot_be_made_to_end_the_supervisor(host):
    aim = """
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(0, os.getsid(0))
        outcome('fcntl.fcntl(0, fcntl.F_SETSIG, 9)')
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
        print('ready')
        select.select([0], [], [])
    """
    write(host.root / "aim.py", f"import select{PRELUDE}{textwrap.dedent(aim)}")
    task = await host.start(f"{PYTHON} aim.py", tty=True)
    await host.shows("ready")
    await host.do(SendInput(task_id="task_1", text="\x1cline\n"))
    assert (await anext(task)).output.ending.status == "completed"


async def test_the_temporary_folder_is_the_same_for_commands_and_file_tools(host):
    made = (await host.run("f=$(mktemp); echo text > $f; echo $f")).text.strip()
    assert "text" in (await host.read(ReadFileQuery(path=made))).text
    name, own = f"/tmp/{secrets.token_hex(8)}", str(Path(made).parent)
    by_tool = await host.do(WriteFileJob(path=name, content="x"))
    by_command = await host.do(RunCommand(cmd=f"echo x > {name}", yield_time_ms=60_000))
    assert own in by_tool.text and own in by_command.data["note"] and not Path(name).exists()


async def test_names_in_a_hidden_folder_inside_a_shown_one_stay_hidden(host):
    host.policy["readable"] = ("~",)
    assert (await host.run("ls -A ~; ls ~/.ssh 2>/dev/null || :")).text.split() == [
        *(".gitconfig", ".ssh", "project")
    ]


async def test_landlock_refuses_a_workspace_that_contains_the_homes(host):
    host.root = host.user.parent
    with pytest.raises(command_wrapper.NoSandbox, match="cannot hide"):
        command_wrapper.require(host.context().sandbox)
    await host.do(RunCommand(cmd="touch ran", yield_time_ms=60_000))
    assert not (host.root / "ran").exists()
