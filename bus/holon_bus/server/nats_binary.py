"""Finds a nats-server, or has one of the suppliers put one in the cache.

A current server is preferred. An older one that is usable serves where no other can be had.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

from holon.domain.records import HolonError
from holon_bus.local.atomic_writes_and_locks import locked, sync
from holon_bus.local.home import file_version
from holon_bus.server.suppliers import DOWNLOAD_SECONDS, LAST_RESORT, SUPPLIERS, run_captured
from holon_bus.transport.server_versions import CURRENT, OLDEST, Version, dotted

UPGRADE_SECONDS = 60
"""The time for all downloads together, when an older server could start instead."""
RETRY_SECONDS = 7 * 86_400
"""How long an older server is used before a current one is looked for again."""
# Debian installs it here, which is not on an ordinary user's PATH.
SYSTEM_FOLDERS = ("/usr/sbin",)
Say = Callable[[str], None]


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def find_server(configured: str | None = None, say: Say = to_stderr, series: Version = ()) -> Path:
    """Return a nats-server, downloading it into the cache if the machine has no current one.

    `series` is what wrote the store, so an earlier one is no fallback.
    """
    wanted, least = max(CURRENT, series), max(OLDEST, series)
    found = look_for_server(configured, say, series)
    if found and (configured or _is_at_least(found, least if _tried_lately() else wanted)):
        return found
    cache = cache_folder()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache / "nats-server.lock"):
            # Whoever held the lock before us may have done the work, or failed at it.
            found = look_for_server(None, lambda _: None, series)
            if found and _is_at_least(found, least if _tried_lately() else wanted):
                return found
            older = found if found and _is_at_least(found, least) else None
            return _obtain(wanted, least, older, say)
    except OSError as error:
        if found:
            return found
        text = f"Cannot keep nats-server in {cache}: {error.strerror}."
        hint = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise HolonError("unavailable", text, hint) from error


def look_for_server(
    configured: str | None = None, say: Say = to_stderr, series: Version = ()
) -> Path | None:
    """Return the first installed server that is current, or else the newest that is usable.

    It downloads and writes nothing. A configured one that is unusable is an error: running another
    would hide the mistake.
    """
    if configured:
        path = Path(shutil.which(configured) or os.path.expanduser(configured)).absolute()
        if problem := _why_unusable(path):
            hint = "Correct it, or run `holon config unset bus.server_binary`."
            raise HolonError("invalid", f"bus.server_binary names {path}, but {problem}.", hint)
        return path
    older = []
    for path in installed_servers():
        if problem := _why_unusable(path):
            say(f"Passing over {path}: {problem}.")
        elif _is_at_least(path, max(CURRENT, series)):
            return path
        else:
            older.append(path)
    return max(older, key=server_version, default=None)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "holon"


def attempt_file() -> Path:
    """Return the file whose time tells when a current server was last looked for in vain."""
    return cache_folder() / "nats-server.tried"


def server_version(path: Path) -> Version:
    """Return the version that a binary reports, or () if it does not run as a nats-server."""
    try:
        return _reported_version(path, file_version(path))
    except (OSError, subprocess.TimeoutExpired):
        return ()


@lru_cache(16)
def _reported_version(path: Path, _file_version: object) -> Version:
    said = run_captured([path, "--version"], timeout=20).stdout
    match = re.search(r"nats-server\D*(\d+)\.(\d+)\.(\d+)", said)
    return tuple(map(int, match.groups())) if match else ()


def install(
    supply: Callable[[Path], Path], check: Callable[[Path], str | None], cached: Path
) -> None:
    """Have `supply` put a program in a scratch folder, and move it to the cache if it is usable."""
    scratch = cached.with_name(f"{cached.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        if problem := check(path := supply(scratch)):
            raise HolonError("unavailable", f"{problem}.")
        sync(path)
        path.replace(cached)
        sync(cached.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def installed_servers() -> Iterator[Path]:
    """Yield those on PATH, the system's, and then the cached ones, of which each has its own name.

    A download never replaces a server of another version, which a running daemon may start again.
    """
    folders, seen = (*os.get_exec_path(), *SYSTEM_FOLDERS), set()
    cached = sorted(cache_folder().glob("nats-server-[0-9]*"), reverse=True)
    cached.append(cache_folder() / "nats-server")  # As the first release named it.
    for path in (*(Path(folder, "nats-server") for folder in folders), *cached):
        # A relative PATH entry would run whatever the current repository holds.
        if path.is_absolute() and os.path.isfile(path) and path.resolve() not in seen:
            seen.add(path.resolve())
            yield path


def _is_at_least(path: Path, version: Version) -> bool:
    return server_version(path) >= version


def _why_unusable(path: Path, least: Version = OLDEST) -> str | None:
    if not os.path.exists(path):
        return "there is no such file"
    if not (version := server_version(path)):
        return "it does not run as a nats-server on this machine"
    if version < least:
        needed = f"Holon needs {dotted(least)} or later to keep its writes safe"
        return f"it is version {dotted(version)}, and {needed}"
    return None


def _tried_lately() -> bool:
    with contextlib.suppress(OSError):
        return abs(time.time() - attempt_file().stat().st_mtime) < RETRY_SECONDS
    return False


def download(supply: Callable[[Path, float], Path], least: Version, deadline: float) -> Path:
    """Put a supplier's server into the cache, if it is new enough. The caller holds the lock."""
    arrived = cache_folder() / "nats-server-download"
    install(lambda scratch: supply(scratch, deadline), partial(_why_unusable, least=least), arrived)
    return arrived.replace(arrived.with_name(f"nats-server-{dotted(server_version(arrived))}"))


def _obtain(wanted: Version, least: Version, older: Path | None, say: Say) -> Path:
    """Download a server of the wanted version. Failing that, settle for `least`."""
    say(f"Obtaining {'a newer ' if older else ''}nats-server, once, for {cache_folder()} ...")
    tried = [f"PATH and {', '.join(SYSTEM_FOLDERS)}: none that is new enough."]
    give_up = time.monotonic() + UPGRADE_SECONDS
    if older:
        attempt_file().touch()  # Now, so that an attempt that is interrupted counts too.
    for name, supply in {**SUPPLIERS, **({} if older else LAST_RESORT)}.items():
        deadline = give_up if older else time.monotonic() + DOWNLOAD_SECONDS
        try:
            found = download(supply, least if name in LAST_RESORT else wanted, deadline)
        except HolonError as error:
            tried.append(f"{name}: {error}")
            continue
        say(f"Took nats-server {dotted(server_version(found))} from {name}.")
        if name in LAST_RESORT:
            attempt_file().touch()
        else:
            attempt_file().unlink(missing_ok=True)
        return found
    listing = "".join(f"  - {line}\n" for line in tried)
    if older:
        say(f"Found none, and will look again in a week. Tried:\n{listing.rstrip()}")
        return older
    raise HolonError(
        "unavailable",
        f"Holon needs nats-server {dotted(least)} or later, and could not get it. Tried:\n"
        + listing,
        "Install it on PATH, or name it with `holon config set bus.server_binary PATH`, "
        "or set HOLON_BUS_URL to a server that is already running.",
    )
