"""Copy and move whole folders, so that a crash leaves none half written and loses none."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from holon.domain.records import HolonError
from holon_bus.local.atomic_writes_and_locks import sync_all
from holon_bus.local.home import Home
from holon_workers.host.guidance import text_files
from holon_workers.host.safe_file_io import no_symlinks

MAX_ENTRIES = 5000
MAX_BYTES = 50_000_000
MAX_DEPTH = 30
RECEIPT = ".holon-source.json"
LEFT_OUT = {".git", ".holon", "__pycache__", ".ds_store", RECEIPT}


@contextlib.contextmanager
def scratch(home: Home) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=home.folder("tmp"), ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()


def walk(top: Path, root: Path, problems: list[str]) -> list[Path]:
    """Return the files and folders below `top`, parents first. Skip links that leave `root`."""
    found: list[Path] = []
    root = root.resolve()

    def visit(folder: Path, above: tuple[Path, ...]) -> None:
        for path in [folder / n for n in text_files.names(folder) if n.lower() not in LEFT_OUT]:
            real = Path(os.path.realpath(path))
            if not real.is_relative_to(root) or ".git" in real.relative_to(root).parts:
                problems.append(f"{path} is a link that leads out of the source.")
            elif real in above or not (real.is_file() or real.is_dir()):
                problems.append(f"{path} is not a regular file or folder.")
            elif len(found) == MAX_ENTRIES or len(above) > MAX_DEPTH:
                limit = f"{MAX_ENTRIES} files or {MAX_DEPTH} levels"
                raise HolonError("too_large", f"{top} is over the limit of {limit}.")
            else:
                found.append(path)
                if real.is_dir():
                    visit(path, (*above, real))

    visit(top, (top.resolve(),))
    if sum(path.stat().st_size for path in found) > MAX_BYTES:
        raise HolonError("too_large", f"{top} is over the limit of {MAX_BYTES} bytes.")
    return found


def copy(top: Path, target: Path, root: Path, problems: list[str]) -> None:
    """Copy a folder, replacing links with their targets and keeping only the executable bit."""
    paths = walk(top, root, problems)
    target.mkdir(parents=True)
    for path in paths:
        destination = target / path.relative_to(top)
        if path.is_dir():
            destination.mkdir()
        else:
            shutil.copyfile(path, destination)
            destination.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def digest(top: Path) -> str:
    """Return a hash of the files' names, contents and executable bits."""
    total = hashlib.sha256()
    for path in filter(Path.is_file, walk(top, top, [])):
        total.update(repr((str(path.relative_to(top)), path.stat().st_mode & 0o100)).encode())
        total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()


def put(home: Home, staged: Path, target: Path) -> Path | None:
    """Move a file or folder into place atomically. Return where the replaced one was trashed."""
    no_symlinks.make_folder(target.parent)
    sync_all([staged, *staged.rglob("*")])
    # Move it next to the target first, since the target may be on another disk.
    draft = target.with_name(f".holon-{secrets.token_hex(6)}")
    try:
        _move(staged, draft)
        discarded = discard(home, target) if os.path.lexists(target) else None
        no_symlinks.move(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    no_symlinks.sync(target.parent)
    return discarded


def discard(home: Home, path: Path) -> Path:
    """Move a file, folder or link to the home's trash/, and return its new path."""
    _move(path, discarded := home.trash_path(path.name))
    sync_all([discarded.parent])
    no_symlinks.sync(path.parent)
    return discarded


def _move(source: Path, target: Path) -> None:
    try:
        no_symlinks.move(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)
        sync_all([target, *target.rglob("*")])
