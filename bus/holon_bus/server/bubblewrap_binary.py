"""Finds a bubblewrap (bwrap) binary that has `--bind-fd`, or downloads one without root."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from holon.domain.records import HolonError
from holon_bus.local.atomic_writes_and_locks import locked
from holon_bus.server.nats_binary import Say, cache_folder, install, to_stderr
from holon_bus.server.suppliers import bubblewrap_from_apt, run_captured

SYSTEM_FOLDERS = ("/usr/bin", "/usr/local/bin")
RETRY_SECONDS = 86_400
"""How long to wait after a failed download before trying again."""


def cached_program() -> Path:
    return cache_folder() / "bwrap"


def find() -> Path | None:
    """Return the first installed bwrap that is new enough, or else an older one."""
    return next(filter(_is_new_enough, _candidates()), None) or next(_candidates(), None)


def obtain(say: Say = to_stderr) -> None:
    """Download bwrap unless the machine has a usable one. A failure is only reported."""
    if sys.platform != "linux" or _has_one():
        return
    cached = cached_program()
    failure = cached.with_name("bwrap.failed")
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        with locked(cached.with_name("bwrap.lock")):
            # Whoever held the lock before us may have done the work, or failed at it.
            failed_at = failure.stat().st_mtime if failure.exists() else 0
            if _has_one() or 0 <= time.time() - failed_at < RETRY_SECONDS:
                return
            say(f"Obtaining bubblewrap, once, for {cached.parent} ...")
            failure.touch()  # Now, so that an attempt that hangs and is killed counts too.
            install(bubblewrap_from_apt, _why_unusable, cached)
            failure.unlink()
            say("Took bubblewrap from the system's packages.")
    except (HolonError, OSError) as error:
        say(f"Could not obtain bubblewrap: {error} Install it, and see `holon doctor`.")


def _why_unusable(path: Path) -> str | None:
    return None if _is_new_enough(path) else "the system's package lacks --bind-fd, or does not run"


def _has_one() -> bool:
    return any(map(_is_new_enough, _candidates()))


def _candidates() -> Iterator[Path]:
    """Yield the installed bwraps. PATH comes last, since it may lead through a workspace."""
    for folder in (*SYSTEM_FOLDERS, str(cached_program().parent), *os.get_exec_path()):
        path = Path(folder, "bwrap")
        if path.is_absolute() and os.path.isfile(path) and os.access(path, os.X_OK):
            yield path


def _is_new_enough(path: Path) -> bool:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        status = path.stat()
        return _has_bind_fd(path, (status.st_ino, status.st_ctime_ns))
    return False


@functools.lru_cache(16)
def _has_bind_fd(path: Path, version: object) -> bool:
    """Check the help text, since distributions have backported the option to older versions."""
    return "--bind-fd" in run_captured([path, "--help"], timeout=20).stdout
