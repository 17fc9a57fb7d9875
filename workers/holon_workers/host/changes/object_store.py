"""Holon's own git repositories, which hold the versions of files that agents changed.

Git runs here outside the sandbox, so it gets no configuration but ours, and no attribute in a
workspace can make it convert a file or start a program.
"""

import contextlib
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from holon.domain.records import HolonError
from holon.domain.text import clip
from holon_bus.local.atomic_writes_and_locks import make_folder, sync, sync_all, write_private
from holon_bus.local.home import Home
from holon_workers.host.git.runner import GitError
from holon_workers.host.processes.git_subprocess import SYNC_CONFIG, config_options
from holon_workers.host.safe_file_io.transaction import FileState
from holon_workers.host.sandbox.layout.repositories import blob_id

PLAIN, EXECUTABLE, LINK = "100644", "100755", "120000"
SECONDS = 300
_CONFIG = """[core]
protectNTFS = false
protectHFS = false
quotePath = false
compression = 1
logAllRefUpdates = false
[index]
version = 4
"""
_ATTRIBUTES = "* -text -filter -ident !eol !working-tree-encoding !diff\n"
_UNSAFE_BYTE = re.compile(rb'[\x00-\x1f"\\]')


class Version(NamedTuple):
    """One state of a file: its mode as git writes it, and the id of its content."""

    mode: str
    blob: str

    @classmethod
    def of(cls, file: FileState | None) -> "Version | None":
        return cls(git_mode(file), blob_id(file.data, "sha1")) if file else None


def git_mode(file: FileState) -> str:
    return LINK if file.link else EXECUTABLE if file.mode & 0o100 else PLAIN


class Difference(NamedTuple):
    path: str
    old: Version | None
    new: Version | None
    code: str
    """Git's letter for it: Added, Deleted, Modified, Renamed, or changed in Type."""
    old_path: str


def parse_differences(raw: str) -> list[Difference]:
    """Parse the output of `git diff-tree -r -z`."""
    fields, found = iter(raw.split("\0")[:-1]), []
    for line in fields:
        old_mode, new_mode, old, new, code = line.removeprefix(":").split()
        paths = [next(fields) for _ in range(2 if code[0] == "R" else 1)]
        before = Version(old_mode, old) if int(old_mode) else None
        after = Version(new_mode, new) if int(new_mode) else None
        found.append(Difference(paths[-1], before, after, code[0], paths[0]))
    return found


def parse_blobs(batch: bytes) -> dict[str, bytes]:
    """Parse the output of `git cat-file --batch`."""
    found, at = {}, 0
    while at < len(batch):
        end = batch.index(b"\n", at)
        name, *rest = batch[at:end].decode().split()
        if len(rest) != 2:
            raise GitError(f"The stored content {name} is missing.")
        at = end + int(rest[1]) + 2
        found[name] = batch[end + 1 : at - 1]
    return found


def put_blob(objects: Path, data: bytes, durable: bool = True) -> str:
    """Store content as a loose object. It needs no process, which keeps the file tools quick."""
    name = blob_id(data, "sha1")
    if not (path := objects / name[:2] / name[2:]).exists():
        if durable:
            make_folder(path.parent)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, zlib.compress(b"blob %d\0%s" % (len(data), data), 1), durable=durable)
    return name


def import_line(path: str, mode: str | None, blob: str = "inline") -> bytes:
    """Return the `git fast-import` command that sets a path or, with no mode, deletes it."""
    quoted = _UNSAFE_BYTE.sub(lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
    return b'%s "%s"\n' % (f"M {mode} {blob}".encode() if mode else b"D", quoted)


def import_header(parent: str | None = None) -> bytes:
    """Return the `git fast-import` commands that begin the commit which `commit` completes."""
    header = "commit refs/latest\nmark :1\ncommitter Holon <> 0 +0000\ndata 0\n"
    return (header + (f"from {parent}\n" if parent else "")).encode()


@dataclass(frozen=True)
class ObjectStore:
    """A git folder of Holon's own. Its methods block."""

    path: Path
    work_tree: Path | None = None
    """The directory whose snapshots it holds. A store with none is temporary, and not synced."""

    @classmethod
    @contextlib.contextmanager
    def scratch(cls, home: Home, sources: Iterable[Path]) -> Iterator["ObjectStore"]:
        """Yield a temporary store that can also read the objects in these folders."""
        with tempfile.TemporaryDirectory(dir=home.folder("tmp")) as folder:
            store = cls(Path(folder))
            store.create()
            lines = (b"%s\n" % os.fsencode(source) for source in sources if source.exists())
            (store.objects / "info" / "alternates").write_bytes(b"".join(lines))
            yield store

    @property
    def objects(self) -> Path:
        return self.path / "objects"

    def create(self) -> None:
        for name in ("refs/heads", "objects/info", "objects/pack", "info"):
            (self.path / name).mkdir(parents=True, exist_ok=True)
        (self.path / "config").write_text(_CONFIG)
        (self.path / "info" / "attributes").write_text(_ATTRIBUTES)
        (self.path / "HEAD").write_text("ref: refs/heads/base\n")

    @contextlib.contextmanager
    def all_binary(self) -> Iterator[None]:
        """Have diffs treat every file as binary within the block."""
        (attributes := self.path / "info" / "attributes").write_text(f"{_ATTRIBUTES}* -diff\n")
        try:
            yield
        finally:
            attributes.write_text(_ATTRIBUTES)

    def run(
        self,
        *args: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: int | IO[bytes] = subprocess.PIPE,
        seconds: float = SECONDS,
    ) -> bytes:
        if not (git := shutil.which("git")):
            raise HolonError("unavailable", "git is not installed on this host.")
        env = {"GIT_DIR": str(self.path), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        env |= {"GIT_WORK_TREE": str(self.work_tree)} if self.work_tree else {}
        try:
            done = subprocess.run(
                [git, *config_options(SYNC_CONFIG if self.work_tree else ()), *args],
                input=stdin if isinstance(stdin, bytes) else None,
                stdin=None if isinstance(stdin, bytes) else stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                env=env,
                cwd=self.work_tree or self.path,
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise HolonError("too_large", f"git took over {seconds:g} s to read it.") from None
        if done.returncode:
            said = clip(done.stderr.decode(errors="replace").strip(), 500)
            raise GitError(f"git {args[0]} failed: {said}")
        return done.stdout

    def commit(self, stream: IO[bytes]) -> str:
        """Complete the commit that the stream holds from `import_header` on, and return its id."""
        stream.write(b"\nget-mark :1\nreset refs/latest\ndone\n")
        stream.seek(0)
        began = os.fstat(stream.fileno()).st_mtime_ns
        commit = self.run("fast-import", "--quiet", "--done", stdin=stream).decode().strip()
        if self.work_tree:  # Git syncs its files, but not the folders that name them.
            folders = (self.objects, *self.objects.iterdir())
            sync_all(folder for folder in folders if folder.stat().st_mtime_ns >= began)
        return commit

    def commit_of(self, files: dict[str, Version | None]) -> str:
        """Return a commit that holds just these files."""
        with tempfile.TemporaryFile(dir=self.path) as stream:
            stream.write(import_header())
            stream.writelines(import_line(path, *one) for path, one in files.items() if one)
            return self.commit(stream)

    def differences(self, old: str, new: str) -> list[Difference]:
        return parse_differences(os.fsdecode(self.run("diff-tree", "-r", "-z", old, new)))

    def put(self, data: bytes) -> str:
        return put_blob(self.objects, data, durable=self.work_tree is not None)

    def read(self, versions: Iterable[Version | None]) -> dict[str, bytes]:
        """Return the contents of these versions, by blob id."""
        names = _names(versions)
        return parse_blobs(self.run("cat-file", "--batch", stdin=names)) if names else {}

    def holds_any(self, values: Iterable[bytes]) -> bool:
        """Return whether any stored content has one of these in it."""
        listing = ("cat-file", "--batch-all-objects", "--unordered", "--batch")
        with tempfile.TemporaryFile(dir=self.path) as file:
            self.run(*listing, stdout=file)
            if not os.fstat(file.fileno()).st_size:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                return any(contents.find(value, 0) >= 0 for value in values)

    def copy(self, versions: Iterable[Version | None], objects: Path) -> None:
        """Store the contents of these versions durably in another folder of objects."""
        if names := _names(versions):
            make_folder(objects / "pack")
            self.run("pack-objects", "--quiet", str(objects / "pack" / "pack"), stdin=names)
            sync(objects / "pack")


def _names(versions: Iterable[Version | None]) -> bytes:
    return "".join({f"{version.blob}\n" for version in versions if version}).encode()
