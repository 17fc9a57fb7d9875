"""Run a command under Landlock and seccomp, and make the system calls that those cannot check.

This helper script's arguments are `CONFIG COMMAND...`, where CONFIG is a descriptor.

    monitor      ends when the command does, with its status
    `- broker    stays for as long as anything that the command started
       `- command

The broker has no capabilities, and its own Landlock ruleset limits it to the same folders. The
command's ruleset is nested in that, so the broker can read the command's memory, and not the
reverse. If the broker dies, the calls that it would have made fail.
"""

import _thread
import errno
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from holon_workers.host.processes.process_tree import reap_children, shell_status
from holon_workers.host.sandbox.network.listening_sockets import AgentSockets
from holon_workers.host.sandbox.syscall_broker import kernel_rules
from holon_workers.host.sandbox.syscall_broker.file_calls import FileAccess, FileCalls
from holon_workers.host.sandbox.syscall_broker.kernel_rules import READ, BrokerConfig, Ruleset
from holon_workers.host.sandbox.syscall_broker.process_calls import ProcessCalls
from holon_workers.host.sandbox.syscall_broker.socket_calls import SocketCalls
from holon_workers.host.sandbox.syscall_broker.syscalls import Result, Slow, Syscall, syscall

TIDY_SECONDS = 0.02
_SUBREAPER, _NO_NEW_PRIVILEGES, _CAPABILITIES_V3 = 36, 38, 0x20080522
_SET_FLAGS, _SWITCH_DIRECTLY = 0x40082104, 1


def confine_broker(config: BrokerConfig) -> None:
    """Drop all capabilities for good, even as root, and limit the broker to the sandbox's paths."""
    syscall("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    syscall("capset", struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24))
    syscall("prctl", _SUBREAPER, 1, 0, 0, 0)
    ruleset = Ruleset(config.version)
    for path, access in config.rules.items():
        if access in ("read", "write"):
            ruleset.allow(path, kernel_rules.EVERYTHING if access == "write" else READ)
    for path in ("/proc", *filter(None, [config.servers])):
        ruleset.allow(path, READ)
    ruleset.allow("/dev", READ | kernel_rules.WRITE_FILE)
    ruleset.enforce()


def become_command(config: BrokerConfig, brokered: list[str], channel: socket.socket) -> None:
    ruleset = Ruleset(config.version, tcp=config.has_network, signals=False)
    for path in ("/proc", *config.readable):
        ruleset.allow(path, READ)
    for path in (*config.devices, *([os.ttyname(0)] if os.isatty(0) else [])):
        ruleset.allow(path, READ | kernel_rules.WRITE_FILE)
    if config.has_network and not config.strict:  # The broker then leaves sockets alone.
        ruleset.allow("/", kernel_rules.MAKE_SOCKET)
    ruleset.enforce()
    os.chdir(config.workdir)
    listener = struct.pack("i", kernel_rules.install_filter(config, brokered))
    # Opening a file would now block until the broker has this, and socket.send_fds may import.
    channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener)])
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execv(sys.argv[2], sys.argv[2:])


def answer(call: Syscall, work: Callable[[], Result]) -> None:
    try:
        result = work()
    except OSError as error:
        call.answer(0, error.errno or errno.EINVAL)
    except (ValueError, OverflowError):  # Python's own checks of an argument.
        call.answer(0, errno.EINVAL)
    else:
        if not isinstance(result, Slow):
            call.answer(result)
            return
        try:
            _thread.start_new_thread(answer, (call, result.work))
        except RuntimeError:
            call.answer(0, errno.EAGAIN)


class Broker:
    def __init__(self, config: BrokerConfig, report: int) -> None:
        """The command's exit status is written to `report`."""
        self._config, self._report = config, report
        files, self._servers = FileAccess(config), AgentSockets(config.servers)
        self._sockets, self._processes = SocketCalls(config, files, self._servers), ProcessCalls()
        changes = FileCalls(files, self._servers if config.strict else None)
        self._handlers = changes.handlers() | self._processes.handlers()
        self._handlers |= self._sockets.handlers()

    def start(self) -> None:
        # Signals sent to the command's group must neither end the broker nor interrupt it.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        wanted = struct.pack("Q", 1 << signal.SIGCHLD - 1)
        self._children_ended = syscall("signalfd4", -1, wanted, len(wanted), os.O_CLOEXEC)
        confine_broker(self._config)
        ours, theirs = socket.socketpair()
        self._command = os.fork()
        if not self._command:
            become_command(self._config, list(self._handlers), theirs)
        theirs.close()
        with ours:
            if not (received := socket.recv_fds(ours, 1, 1)[1]):
                os._exit(126)  # The child has printed the reason.
        self._listener = received[0]
        with suppress(OSError):  # Linux 6.6 can switch straight to us on each call.
            fcntl.ioctl(self._listener, _SET_FLAGS, _SWITCH_DIRECTLY)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        os.chdir("/")
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def serve(self) -> None:
        waiting, tidy_at = select.poll(), 0.0
        for descriptor in (self._listener, self._children_ended):
            waiting.register(descriptor, select.POLLIN)
        while True:
            must_tidy = self._sockets.holds_an_address()
            ready = dict(waiting.poll(TIDY_SECONDS * 1000 if must_tidy else None))
            if must_tidy and time.monotonic() >= tidy_at:
                self._sockets.drop_closed()
                tidy_at = time.monotonic() + TIDY_SECONDS
            if ready.get(self._listener, 0) & select.POLLIN:
                self._take_call()
            elif self._listener in ready:  # All the command's processes have ended.
                waiting.unregister(self._listener)
            if self._children_ended in ready and not self._reap():
                self._processes.close()
                return

    def _take_call(self) -> None:
        try:
            call = Syscall(self._listener)
        except (FileNotFoundError, InterruptedError):  # A signal hit the caller or us first.
            return
        answer(call, lambda: self._handlers[call.name](call))

    def _reap(self) -> bool:
        """Reap ended children, report the command's status, and return whether any are left."""
        os.read(self._children_ended, 1 << 16)
        ended, any_left = reap_children()
        if self._command in ended:
            status, self._command = shell_status(ended[self._command]), 0
            with suppress(BrokenPipeError):
                os.write(self._report, bytes([status]))
        return any_left


def main() -> None:
    config = BrokerConfig.load(int(sys.argv[1]))
    if os.getpgrp() != os.getpid():  # The command may signal its own group.
        os.setpgid(0, 0)
    status, report = os.pipe()
    if os.fork():
        os.close(report)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        os._exit((os.read(status, 1) or [126])[0])
    os.close(status)
    try:
        (broker := Broker(config, report)).start()
    except OSError as error:  # In the broker, or in the command before it is run.
        os.write(2, os.fsencode(f"The sandbox failed to start ({error}), so nothing was run.\n"))
        os._exit(126)
    broker.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
