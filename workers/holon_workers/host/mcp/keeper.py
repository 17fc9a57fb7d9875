"""Runs a stdio server, and ends its process group once the server or the host worker is gone.

The SDK leaves the children of a server that exits, and can do nothing after a `kill -9`.
This is a script for a new session, and uses only the standard library.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys

POLL_SECONDS = 0.5
ENDED = re.compile(rb"\[server exited with status -?\d+\]\n")
"""Its last line on stderr, by which the worker learns of the end at once."""


def keep(worker: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        # A script's CRLF or a stray space would not show.
        name = command[0] if command[0] == command[0].strip() else repr(command[0])
        sys.exit(f"cannot run {name}: {error.strerror}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Held open here, the pipes would hide the server's end from the worker.
    os.close(0)
    os.close(1)
    try:
        while server.returncode is None and os.getppid() == worker:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(POLL_SECONDS)
        os.killpg(0, signal.SIGTERM)
        print(f"[server exited with status {server.wait(2)}]", file=sys.stderr, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2:])
