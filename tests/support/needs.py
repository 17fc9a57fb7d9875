"""The programs that some tests need, and what happens on a machine without one.

A test says `@pytest.mark.needs("curl")`, and a fixture or helper calls `require("curl")`. Without
the program the test is skipped, and named at the end of the run. With HOLON_TEST_STRICT=1, as
under `.ci/run`, it fails instead.

Run as a script, this obtains the oldest nats-server, which Holon itself would not download.
"""

import functools
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from holon.domain.records import HolonError
from holon_bus.local.atomic_writes_and_locks import locked
from holon_bus.server import bubblewrap_binary, nats_binary, suppliers
from holon_bus.server.nats_binary import cache_folder, server_version
from holon_bus.transport.server_versions import CURRENT, OLDEST, dotted

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
BROWSERS += ("/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",)
GITEA = cache_folder() / "gitea"


class Need(NamedTuple):
    what: str
    remedy: str
    find: Callable[[], object]
    """Returns the program, or None."""


def _packaged(program, package=None):
    remedy = f"Install the package {package or program}, as with `sudo apt install`."
    return Need(program, remedy, lambda: shutil.which(program))


def _if_it_runs(program, *arguments):
    ran = program and subprocess.run([program, *arguments], capture_output=True).returncode == 0
    return program if ran else None


def _bubblewrap():
    apart = ("--unshare-user", "--unshare-net", "--unshare-pid")
    files = ("--dev-bind", "/", "/", "--proc", "/proc")
    return _if_it_runs(bubblewrap_binary.find(), *apart, *files, "true")


def _private_mounts():
    mount = ("mount", "-t", "tmpfs", "none", "/tmp")
    return _if_it_runs(shutil.which("unshare"), "--user", "--map-root-user", "--mount", *mount)


def _browser():
    named = os.environ.get("HOLON_TEST_BROWSER")
    return next(filter(None, map(shutil.which, [named] if named else BROWSERS)), None)


def _nats_server(fits):
    servers = nats_binary.installed_servers()
    return next((server for server in servers if fits(server_version(server))), None)


NAMESPACES = "AppArmor or a container's profile may forbid user namespaces."
NEEDS = {
    "bubblewrap": Need(
        "a bubblewrap that can make namespaces",
        f"On Linux, install the package bubblewrap. {NAMESPACES}",
        _bubblewrap,
    ),
    "chromium": Need(
        "Chromium or Chrome",
        "Install the package chromium, or name the program in HOLON_TEST_BROWSER.",
        _browser,
    ),
    "curl": _packaged("curl"),
    "gitea": Need(
        "Gitea",
        f"Put it on PATH, or run `micromamba create -p {GITEA} -c conda-forge gitea`.",
        lambda: shutil.which("gitea") or shutil.which("gitea", path=GITEA / "bin"),
    ),
    "current-nats": Need(
        f"nats-server {dotted(CURRENT)} or later",
        "Put it on PATH.",
        lambda: _nats_server(lambda version: version >= CURRENT),
    ),
    "oldest-nats": Need(
        f"nats-server {dotted(OLDEST)}",
        "Put it on PATH. On Debian, ./scripts/test obtains it when given no path.",
        lambda: _nats_server(lambda version: version == OLDEST),
    ),
    "npm": _packaged("npm"),
    "openssl": _packaged("openssl"),
    "private-mounts": Need(
        "a mount namespace of its own",
        f"On Linux, install the package util-linux. {NAMESPACES}",
        _private_mounts,
    ),
}


@functools.cache
def _find(name):
    return NEEDS[name].find()


def require(name):
    """Return the program, or else end the test."""
    __tracebackhide__ = True
    if program := _find(name):
        return program
    reason = f"Needs {NEEDS[name].what}. {NEEDS[name].remedy}"
    if os.environ.get("HOLON_TEST_STRICT") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def pytest_configure(config):
    for name in NEEDS:
        _find(name)  # Now, before a test changes PATH or HOME.
    # Tests' daemons have another HOME, and so another cache. They find the download on PATH.
    if bubblewrap_binary.find() == bubblewrap_binary.cached_program():
        _add_to_path(cache_folder())
    if not (shutil.which("pip3") or shutil.which("pip")):  # The first start asks it for its index.
        folder = tempfile.TemporaryDirectory(prefix="holon-pip-")
        config.add_cleanup(folder.cleanup)
        Path(folder.name, "pip3").symlink_to(Path(sysconfig.get_path("scripts"), "pip3"))
        _add_to_path(folder.name)


def _add_to_path(folder):
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(folder)])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            require(name)


def pytest_terminal_summary(terminalreporter):
    """Name every skipped test. The reasons come again at the end, where they are seen."""
    skipped = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", ()):
        skipped[report.longrepr[2].removeprefix("Skipped: ")].append(report.nodeid)
    for reason, tests in sorted(skipped.items()):
        terminalreporter.write_sep("-", f"skipped: {reason.partition('. ')[0]}")
        terminalreporter.write_line("\n".join(sorted(tests)))
    if skipped:
        terminalreporter.write_sep("=", "why the tests above were skipped", yellow=True)
    for reason, tests in sorted(skipped.items()):
        terminalreporter.write_line(f"{len(tests):4}  {reason}")


def _obtain_oldest_server():
    nats_binary.to_stderr(f"Obtaining nats-server {dotted(OLDEST)} too, for the tests ...")
    (supply,) = suppliers.LAST_RESORT.values()
    try:
        with locked(cache_folder() / "nats-server.lock"):
            nats_binary.download(supply, OLDEST, time.monotonic() + suppliers.DOWNLOAD_SECONDS)
    except (HolonError, OSError) as error:
        nats_binary.to_stderr(f"Could not obtain it: {error}")


if __name__ == "__main__" and not _find("oldest-nats"):
    _obtain_oldest_server()
