"""A child's output as log records: a role's own JSON, nats-server's lines, and anything else."""

import re
from collections.abc import Iterator
from typing import IO

from holon_bus.logs import Entry, entry
from holon_gateways.daemon.log import parse

LONGEST_LINE = 2**20
LONGEST_DUMP = 500
_NATS = re.compile(r"\[\d+\] [\d/]+ [\d:.]+ \[(INF|WRN|ERR|FTL)\] ?(.*)")
_LEVELS = {"INF": "info", "WRN": "warning", "ERR": "error", "FTL": "critical"}
_TRACEBACK = "Traceback (most recent call last):"
_DYING = ("panic: ", "fatal error: ", "Fatal Python error: ")


def records(role: str, output: IO[bytes]) -> Iterator[Entry]:
    raw = iter(lambda: output.readline(LONGEST_LINE), b"")
    lines = (line.decode(errors="replace").rstrip() for line in raw)
    for line in lines:
        if record := parse(line):
            yield record | {"role": role}
        elif said := _NATS.fullmatch(line):
            yield entry(_LEVELS[said[1]], role, "nats-server", said[2])
        elif line.startswith((_TRACEBACK, *_DYING)):
            dump = _dump(line, lines)
            headline = dump[-1] if line == _TRACEBACK else line
            yield entry("error", role, "output", headline) | {"traceback": "\n".join(dump)}
        elif line:
            yield entry("info", role, "output", line)


def _dump(first: str, lines: Iterator[str]) -> list[str]:
    """A traceback ends at its first line that is not indented, and a crash with the process."""
    dump = [first]
    for line in lines:
        dump.append(line)
        if len(dump) >= LONGEST_DUMP or (first == _TRACEBACK and not line.startswith(" ")):
            break
    return dump
