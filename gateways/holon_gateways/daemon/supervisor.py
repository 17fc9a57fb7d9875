"""Runs the bus and the roles of one home, and restarts them until it is told to stop."""

import contextlib
import http.client
import os
import queue
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from holon.domain.records import Code, HolonError, Record
from holon_bus.local.config_files import load_settings
from holon_bus.local.daemon_endpoint import announce, bad_token_file, is_token, withdraw
from holon_bus.local.descriptor_store import DescriptorStore
from holon_bus.local.env_secrets import make_secret_paths_absolute
from holon_bus.local.home import Home
from holon_bus.local.url_and_header_helpers import without_login
from holon_bus.server import bubblewrap_binary, store_check
from holon_bus.server.embedded_config import DiskFullDetector, prepare_server
from holon_bus.server.nats_binary import Say, find_server
from holon_bus.server.store_version import hand_store_to, refuse_older, series_of
from holon_gateways.daemon import processes, tls
from holon_gateways.daemon.log_file import DaemonLog
from holon_gateways.daemon.options import DaemonOptions
from holon_gateways.daemon.processes import Child, ChildSpec, ProcessId, pid_file_path, role_spec
from holon_gateways.daemon.standby import Standby

START_SECONDS = 60.0
STANDBY_AFTER_SECONDS = 5.0
"""How long a start or restart has the processors to itself, before a standby is started."""
DRAIN_SECONDS = 20.0


def is_healthy(url: str) -> bool:
    try:
        with contextlib.closing(tls.local_connection(url, timeout=2)) as connection:
            connection.request("GET", "/healthz")
            with connection.getresponse() as reply:
                return reply.status == 200
    except (OSError, http.client.HTTPException):
        return False


class Launch(Record):
    options: DaemonOptions
    # None with an external bus.
    server_binary: Path | None
    role_command: tuple[str, ...]


def plan_launch(home: Home, options: DaemonOptions, say: Say) -> Launch:
    """Check the options and find the binaries, while the user can still see an error."""
    make_secret_paths_absolute()
    options = options.completed()
    if options.token is None and not is_token(home.secret("token")):
        raise HolonError("invalid", *bad_token_file(home))
    if options.access == "lan" and not options.tls_cert:
        say("Without --tls-cert, or a proxy with TLS, tokens cross the network unencrypted.")
    settings = load_settings(home)
    binary = None
    if not options.outside_bus:
        binary = find_server(settings.bus.server_binary, say, series_of(home))
        refuse_older(home, binary)
    bubblewrap_binary.obtain(say)
    return Launch(options=options, server_binary=binary, role_command=processes.ROLE_COMMAND)


def supervise(home: Home, launch: Launch, log: DaemonLog, on_ready: Callable[[], None]) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP. However it ends, no child is left running."""
    # The port is held here, not by the gateway. While that restarts, clients wait in the socket's
    # queue, and no other program can take the port and be sent their tokens.
    with processes.lock_home(home), launch.options.listen() as listener:
        Supervisor(home, launch, log, listener).run(on_ready)


class Supervisor:
    def __init__(self, home: Home, launch: Launch, log: DaemonLog, listener: socket.socket) -> None:
        self._home = home
        self._log = log
        self._write_log = partial(log.write, "supervisor")
        self._listener = listener
        self._options = launch.options.but(port=listener.getsockname()[1])
        log.secrets.add(self._options.token or "")
        self._server_binary = launch.server_binary
        self._server = prepare_server(home, launch.server_binary) if launch.server_binary else None
        self._bus_url = self._server.url if self._server else str(self._options.outside_bus)
        # It holds the connection to the process that has imported litellm, while there is one.
        self._descriptor_store = DescriptorStore()
        self._role_command = launch.role_command
        self._standby: Standby | None = None
        self._standby_due = 0.0
        spec = partial(role_spec, role_command=launch.role_command, listener=listener.fileno())
        spec = partial(spec, store=self._descriptor_store.descriptors)
        self._role_specs = [
            spec(home, role, self._bus_url, self._options, *flags, "--supervised")
            for role, flags in processes.ROLES.items()
        ]
        self._bus: list[Child] = []
        self._roles: list[Child] = []
        self._group = processes.ProcessGroup()
        self._space = DiskFullDetector(home.path / "bus")
        self._store_watch = store_check.StoreWatch(home)
        self._stopping = False
        # Of the ways to wake a thread, only this one is safe in a signal handler.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self, on_ready: Callable[[], None]) -> None:
        signal.signal(signal.SIGTERM, self._ask_to_stop)
        signal.signal(signal.SIGINT, self._ask_to_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._ask_to_stop)
        try:
            self._start_up()
            if self._server:
                self._store_watch.start(on_damage=self._ask_to_stop)
            announce(self._home, self._options.url, self._options.token)
            self._write_log(f"Ready at {self._options.url}")
            on_ready()
            while not self._stopping:
                self._restart_exited()
                self._keep_standby()
                dues = [child.due for child in self._bus + self._roles if child.member is None]
                self._sleep(max(0.05, min(dues) - time.monotonic()) if dues else 1.0)
        finally:
            self._shut_down()
        if self._store_watch.damage:
            raise self._store_watch.damage

    def _start_up(self) -> None:
        self._write_pid_file()
        if self._server:
            self._bus.append(self._child(ChildSpec("bus", self._server.command, os.environ)))
            self._bus[0].on_output = self._space.on_line
            self._bring_up(self._bus, self._server.answers)
        self._roles += map(self._child, self._role_specs)
        self._bring_up(self._roles, lambda: is_healthy(self._options.url))

    def _bring_up(self, children: Sequence[Child], is_ready: Callable[[], bool]) -> None:
        """Start children and wait until they are ready. Any exit before then is fatal."""
        for child in children:
            self._start(child)
        deadline = time.monotonic() + START_SECONDS
        while True:
            ready = is_ready()
            for child in self._bus + self._roles:
                if (status := child.collect()) is not None:
                    raise _failure(child, f"{_ending(status)} during start-up")
            if self._stopping:
                raise HolonError("unavailable", "Holon was stopped before it was ready.")
            if ready:
                return
            if time.monotonic() > deadline:
                bus = without_login(self._bus_url)
                raise _failure(children[-1], f"was not ready in {START_SECONDS:g} s (bus: {bus})")
            self._sleep(0.02)

    def _restart_exited(self) -> None:
        if self._space.needs_restart():
            self._write_log("The disk was full and has room again, so the bus is restarted")
            self._stop(self._bus)
        for child in self._bus + self._roles:
            if (status := child.collect()) is not None:
                delay = max(0.0, child.due - time.monotonic())
                text = f"{child.spec.role} {_ending(status)}; restarting in {delay:.1f} s"
                self._write_log(text, "warning")
            if child.member is None and child.due <= time.monotonic():
                try:
                    if child in self._bus and self._server_binary:
                        # A package manager may have replaced the program meanwhile.
                        hand_store_to(self._home, self._server_binary)
                        self._store_watch.before_restart()
                    self._start(child)
                except store_check.DamagedStore:
                    raise
                except (HolonError, OSError) as error:
                    # A full disk or process table is temporary, so keep trying.
                    self._write_log(str(error), "error")
                    child.count_failed_start()

    def _keep_standby(self) -> None:
        """Have a standby while models are in use. At rest no work waits, and it costs 70 MB."""
        if self._standby and (self._descriptor_store.is_empty or self._standby.has_ended):
            self._end_standby()
        if self._standby or self._descriptor_store.is_empty or time.monotonic() < self._standby_due:
            return
        self._standby_due = time.monotonic() + START_SECONDS  # In case it ends by itself.
        inherited = [number for spec in self._role_specs for number in spec.descriptors]
        environment, where = self._role_specs[0].environment, self._home.path
        with contextlib.suppress(OSError):
            group = self._group.id()
            self._standby = Standby(self._role_command, environment, inherited, where, group)

    def _end_standby(self) -> None:
        if self._standby:
            self._standby.end()
        self._standby = None

    def _shut_down(self) -> None:
        withdraw(self._home)
        self._end_standby()
        self._listener.close()
        # The roles need the bus to finish what they are doing.
        self._stop(self._roles)
        self._stop(self._bus)
        self._group.kill()
        self._store_watch.finish()
        pid_file_path(self._home).unlink(missing_ok=True)
        self._write_log("Stopped")

    def _stop(self, children: Sequence[Child]) -> None:
        for child in children:
            child.send(signal.SIGTERM)
            child.send(signal.SIGCONT)
        deadline = time.monotonic() + DRAIN_SECONDS
        for child in children:
            while child.member and child.collect() is None:
                if time.monotonic() > deadline:
                    text = f"{child.spec.role} did not stop in time; killing it"
                    self._write_log(text, "warning")
                    child.send(signal.SIGKILL)
                self._sleep(0.5)

    def _child(self, spec: ChildSpec) -> Child:
        return Child(spec, self._log, on_exit=lambda: self._wakes.put(None))

    def _start(self, child: Child) -> None:
        standby = None
        if child in self._roles:
            standby, self._standby = self._standby, None
            self._standby_due = time.monotonic() + STANDBY_AFTER_SECONDS
        child.start(self._home.path, self._group.id(), standby)
        self._write_pid_file()

    def _write_pid_file(self) -> None:
        pid_file = processes.PidFile(
            options=self._options,
            bus_url=without_login(self._bus_url),
            supervisor=ProcessId.of("supervisor", os.getpid()),
            children=tuple(child.member for child in self._bus + self._roles if child.member),
        )
        processes.write_pid_file(self._home, pid_file)

    def _ask_to_stop(self, *_: object) -> None:
        self._stopping = True
        self._wakes.put(None)

    def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=seconds)


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _failure(child: Child, what: str) -> HolonError:
    output = child.last_output()
    wrote = f" It last wrote:\n{output}" if output else ""
    text = f"The {child.spec.role} process {what}.{wrote}"
    return HolonError("unavailable", text, "`holon daemon logs` shows more.")


class StartResult(Record):
    """How the start went. With neither field set, the daemon is ready."""

    home_taken: bool = False
    failure: tuple[Code, str, str] | None = None


def main() -> None:
    """Run the supervisor in the background. It reads a Launch on stdin and reports on stdout."""
    launch = Launch.model_validate_json(sys.stdin.buffer.read())
    home = Home.from_env()
    log = DaemonLog(home)
    # Fork, so that the caller has no child process to wait for.
    if os.fork():
        os._exit(0)
    try:
        supervise(home, launch, log, on_ready=lambda: _report(StartResult()))
    except processes.HomeLockedError:
        _report(StartResult(home_taken=True))
    except HolonError as error:
        log.write("supervisor", str(error).splitlines()[0])
        _report(StartResult(failure=(error.code, error.error, error.hint)))
    except Exception as error:
        log.write("supervisor", traceback.format_exc())
        text = f"The supervisor failed: {error}."
        _report(StartResult(failure=("unavailable", text, "`holon daemon logs` shows more.")))


def _report(outcome: StartResult) -> None:
    """Write the result to the caller, if it still listens, and close its pipes."""
    with contextlib.suppress(BrokenPipeError):
        os.write(1, outcome.model_dump_json().encode())
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


if __name__ == "__main__":
    main()
