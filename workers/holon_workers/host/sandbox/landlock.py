"""The sandbox backend for Linux without user namespaces: Landlock, seccomp and a broker process.

Landlock decides what a command reads. Seccomp hands its writes and connections to the broker
(`syscall_broker`), which checks each call and makes it. This module builds the broker's config.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from holon_workers.host.processes import helper_launcher
from holon_workers.host.sandbox import bubblewrap_entry
from holon_workers.host.sandbox.access_rules import SandboxPaths
from holon_workers.host.sandbox.network import listening_sockets
from holon_workers.host.sandbox.syscall_broker import main as broker
from holon_workers.host.sandbox.syscall_broker import syscalls
from holon_workers.host.sandbox.syscall_broker.kernel_rules import GUARDS_MOVES, BrokerConfig

NAME = "Landlock"
_MFD_CLOEXEC = 1
_SHOWN = ("read", "write")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts/ptmx")

version = functools.cache(bubblewrap_entry.landlock_version)


@dataclass(frozen=True)
class Loopback:
    """What a command may do on the host's loopback, besides using the proxy and its own servers."""

    reserved_ports: list[int] | None = None
    """The ports that it may not listen on. None means all of them."""
    open_ports: tuple[int, ...] = ()
    servers: Path | None = None
    """The folder where commands that may use each other's servers list their sockets."""


def why_unavailable() -> str:
    """Return why this machine cannot use Landlock at all, or nothing if it can."""
    if (machine := os.uname().machine) not in syscalls.ARCHITECTURES:
        return f"Holon has no seccomp filter for {machine}"
    if version() < GUARDS_MOVES:
        return "Landlock is off, or the kernel is older than 5.19"
    return ""


def why_unsuitable(sandbox: SandboxPaths) -> str:
    """Return why Landlock cannot enforce these rules: it hides nothing in a writable folder."""
    for path in _unseen(sandbox) if sandbox.strict else ():
        if enclosing := [folder for folder in path.parents if sandbox.rules.get(folder) == "write"]:
            return f"Landlock cannot hide {path} inside the writable {enclosing[-1]}"
    return ""


def command_line(
    sandbox: SandboxPaths, command: list[str], workdir: Path, loopback: Loopback, held: list[int]
) -> list[str]:
    """Return the broker's command line, and add the descriptor that it must inherit to `held`."""
    config, unseen = BrokerConfig(), _unseen(sandbox)
    split = {folder for path in unseen for folder in path.parents}
    config.version, config.workdir, config.strict = version(), str(workdir), sandbox.strict
    config.rules = {str(path): access for path, access in sandbox.rules.items()}
    shown = (path for path, access in sandbox.rules.items() if access in _SHOWN)
    config.readable = [str(part) for path in shown for part in _whole_parts(sandbox, path, split)]
    accesses = {sandbox.access(folder) for folder in split}
    config.brokered_reads = "folders" if "read" in accesses else "nothing"
    if "write" in accesses:
        config.brokered_reads = "all"
    has_all_devices = not (sandbox.strict or any(p.parts[1:2] == ("dev",) for p in sandbox.rules))
    config.devices = ["/dev"] if has_all_devices else [f"/dev/{name}" for name in _DEVICES]
    config.temp = str(sandbox.temp) if sandbox.temp else None
    config.own = list(map(str, sandbox.own))
    config.has_network, config.proxy_port = sandbox.network == "direct", sandbox.proxy_port
    config.open_ports, config.reserved_ports = list(loopback.open_ports), loopback.reserved_ports
    config.servers = os.path.realpath(loopback.servers) if loopback.servers else None
    if config.servers:
        listening_sockets.remove_ended(config.servers, before=time.time() - 60)
    if sys.platform == "linux":
        # A Python built for an old libc, as conda's is, has no os.memfd_create.
        held.append(descriptor := syscalls.syscall("memfd_create", b"orders", _MFD_CLOEXEC))
        os.pwrite(descriptor, config.dump(), 0)
    return [*helper_launcher.command(broker), str(held[-1]), *command]


def _unseen(sandbox: SandboxPaths) -> list[Path]:
    return [path for path, access in sandbox.rules.items() if access not in _SHOWN]


def _whole_parts(sandbox: SandboxPaths, path: Path, split: set[Path]) -> Iterator[Path]:
    """Yield the path or, if something below it is hidden, its entries one by one."""
    if path not in split:
        yield path
        return
    with contextlib.suppress(OSError):
        for entry in path.iterdir():
            if entry not in sandbox.rules:
                yield from _whole_parts(sandbox, entry, split)
