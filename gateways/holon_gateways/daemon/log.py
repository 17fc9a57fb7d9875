"""The daemon's log: the lines of all its processes in one file, in order, rotated by size."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Generator
from datetime import UTC, datetime
from pathlib import Path

from holon_bus.home import Home

MAX_BYTES = 10 * 1024 * 1024
OLD_FILES = 3


def log_path(home: Home, age: int = 0) -> Path:
    return home.path / "logs" / (f"daemon.log.{age}" if age else "daemon.log")


class Log:
    def __init__(self, home: Home, *, echo: bool = False, max_bytes: int = MAX_BYTES) -> None:
        self._home = home
        self._echo = echo
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        home.folder("logs")

    def write(self, role: str, text: str) -> None:
        """Never fails: a full disk or a closed terminal must not stop the daemon."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = f"{now} {role:<10} {text}\n"
        with self._lock:
            with contextlib.suppress(OSError):
                # Opened for each line, so that the user may delete or move the file.
                with log_path(self._home).open("ab") as file:
                    file.write(line.encode(errors="replace"))
                    size = file.tell()
                if size >= self._max_bytes:
                    self._rotate()
            if self._echo:
                with contextlib.suppress(OSError):
                    print(line, end="", file=sys.stderr, flush=True)

    def _rotate(self) -> None:
        for age in reversed(range(OLD_FILES)):
            with contextlib.suppress(FileNotFoundError):
                log_path(self._home, age).replace(log_path(self._home, age + 1))


def read_log(home: Home, lines: int, *, follow: bool = False) -> Generator[str, None, None]:
    """The last lines, and with `follow` every later one, across rotations."""
    path = log_path(home)
    last: deque[bytes] = deque(maxlen=lines)
    with contextlib.suppress(FileNotFoundError), log_path(home, 1).open("rb") as older:
        last.extend(older)
    with contextlib.ExitStack() as opened:
        file = None
        with contextlib.suppress(FileNotFoundError):
            file = opened.enter_context(path.open("rb"))
            last.extend(file)
        yield from map(_text, last)
        while follow:
            # Asked before the last read of the old file, so that none of its lines is missed.
            replaced = _is_another_file(path, file.fileno() if file else None)
            yield from map(_text, file or ())
            if replaced:
                opened.close()
                file = None
                with contextlib.suppress(FileNotFoundError):
                    file = opened.enter_context(path.open("rb"))
            else:
                time.sleep(0.1)


def _is_another_file(path: Path, descriptor: int | None) -> bool:
    try:
        current = path.stat()
    except FileNotFoundError:
        return False
    return descriptor is None or not os.path.samestat(current, os.fstat(descriptor))


def _text(line: bytes) -> str:
    return line.decode(errors="replace").removesuffix("\n")
