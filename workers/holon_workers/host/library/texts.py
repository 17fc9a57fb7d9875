"""Reads the text files that people write by hand, however their editors saved them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from holon.records import HolonError
from holon_workers.host.failures import EXPECTED, failure
from holon_workers.host.files.disk import require_regular
from holon_workers.host.files.encoding import BOM, shown, text_encoding

WHOLE_BYTES = 1_000_000
_HALF_A_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z")


@contextlib.contextmanager
def skipping(problems: list[str]) -> Iterator[None]:
    """One bad file spoils nothing else: it is noted, and the caller goes on."""
    try:
        yield
    except EXPECTED as error:
        problems.append(failure(error).text)


def names(folder: Path) -> list[str]:
    """Sorted, and none where there is no such folder."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def find(folder: Path, name: str) -> Path | None:
    """The entry with this lower- or upper-case name, else with the same in another case."""
    if os.path.lexists(exact := folder / name):
        return exact
    return next((folder / n for n in names(folder) if n.lower() == name.lower()), None)


def locate(folder: Path, *parts: str) -> Path:
    """As `find`, but where nothing is there, the place for it."""
    for part in parts:
        folder = find(folder, part) or folder / part
    return folder


def read_start(path: Path, limit: int) -> str:
    """At least `limit` bytes of the text, if it has them, with plain line ends and no BOM."""
    # UTF-32 takes four bytes for one, and a CRLF two characters.
    return _decode(_read(path, limit * 8), path)


def read_whole(path: Path) -> str:
    if len(data := _read(path, WHOLE_BYTES + 1)) > WHOLE_BYTES:
        raise HolonError("too_large", f"{path} is over the limit of {WHOLE_BYTES} bytes.")
    return _decode(data, path)


def plain_lines(text: str) -> str:
    return text.lstrip(BOM).replace("\r\n", "\n").replace("\r", "\n")


def _read(path: Path, limit: int) -> bytes:
    """Every read of guidance comes through here. Opening a FIFO would otherwise block."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        require_regular(path, status.st_mode)
        return os.read(descriptor, min(limit, status.st_size))
    finally:
        os.close(descriptor)


def _decode(data: bytes, path: Path) -> str:
    sample = data[:-4] + _HALF_A_CHARACTER.sub(b"", data[-4:])
    text = data.decode(text_encoding(sample, str(path)).name, "replace")
    return shown(plain_lines(text)).replace("\0", "")
