"""Takes a WorkItem's changes back, all or none, and records that as one more step.

The step is stored as a draft before any file is written, so a repeat of the job finishes it.
"""

import contextlib
import os
import time
from pathlib import Path

from holon.domain.records import HolonError, derive_id
from holon.protocol.changes import ReviewJob, ReviewResult
from holon_bus.fault_points import reach
from holon_bus.local.atomic_writes_and_locks import make_folder, write_private
from holon_workers.host.changes import watches
from holon_workers.host.changes.change_log import Change, ChangeLog, LoggedStep, some, versions
from holon_workers.host.changes.net_changes import History, NetChanges
from holon_workers.host.changes.object_store import EXECUTABLE, LINK, ObjectStore, Version
from holon_workers.host.handler_api import JobContext
from holon_workers.host.safe_file_io import no_symlinks, transaction
from holon_workers.host.safe_file_io.encoding import displayable
from holon_workers.host.safe_file_io.real_paths import real
from holon_workers.host.safe_file_io.transaction import FileState

_UNREADABLE = Version("", "")
_NOTHING = "Nothing was undone"


def undo(context: JobContext, job: ReviewJob, to: int | None) -> LoggedStep:
    """Undo the steps after `to`. It blocks, and the caller holds the file tools' lock."""
    history = History(context.home, context.agent_id, job.logs)
    log = history.logs[0]
    if (step := log.get(context.job_id, draft=True)) is None:
        step = _plan(context, job, history, to)
        log.save(step, draft=True)
        reach("job.marked")
    with history.store() as store:
        _carry_out(store, log, step)
    watches.announce(context.home, log, step)
    return step


def obstacle(history: History, net: NetChanges) -> str | None:
    """Return why these changes cannot be undone, whatever their files hold now."""
    if gone := sorted({c.directory for c in net.changes if not Path(c.directory).is_dir()}):
        return f"{some(gone)} no longer exists."
    if net.entangled:
        names = some((change.path for change in net.entangled), 50)
        return f"Between its steps, someone else changed the same lines of {names}."
    return None if net.changes or _ends_in_undo(history) else "It has no changes to take back."


def require_no_writer(context: JobContext, job: ReviewJob, files: list[Path]) -> None:
    """Raise if a WorkItem or a command is changing the directory of one of these files."""
    busy = {Path(path or real(context.agent_home)): who for path, who in job.writers.items()}
    for watch in watches.every(context.home):
        busy |= {Path(one.path): f"`{watch.summary}`" for one in watch.directories}
    home = real(context.home.path)
    for directory, writer in busy.items():
        inside = (file for file in files if file.is_relative_to(directory))
        if any(file.is_relative_to(home) == directory.is_relative_to(home) for file in inside):
            writer = "The conversation" if writer == "general" else writer
            hint = "Try again when that has ended, or stop it."
            raise HolonError("busy", f"{writer} is changing {directory} now.", hint)


def uncertainty(net: NetChanges) -> str:
    return f"{some(net.uncertain)} changed while a command was running, maybe by someone else."


def _copy_to_trash(
    context: JobContext, job: ReviewJob, store: ObjectStore, files: dict[Path, Version]
) -> Path:
    """Keep plain copies of files that may hold someone else's edit, as a redo can be refused."""
    make_folder(folder := context.home.trash_path(f"undo-{job.work_item_id}"), 0o700)
    contents = store.read(files.values())
    for file, version in files.items():
        make_folder((copy := folder / file.relative_to("/")).parent)
        write_private(copy, contents[version.blob])
    return folder


def _ends_in_undo(history: History) -> bool:
    return bool(history.steps) and history.steps[-1].kind == "undo"


def _plan(context: JobContext, job: ReviewJob, history: History, to: int | None) -> LoggedStep:
    last = len(history.steps)
    if to is not None and not 0 <= to <= last:
        hint = f"Give a step from 0, which is before the first, to {last}."
        raise HolonError("invalid", f"{job.work_item_id} has no step {to}.", hint)
    with history.store() as store:
        net = history.since(to or 0, store)
        if is_redo := to is None and not net.changes and _ends_in_undo(history):
            net = history.since(to := last - 1, store)
        why = obstacle(history, net)
        if why or not net.changes:
            raise HolonError("conflict", f"{_NOTHING}. {why or 'There is nothing to take back.'}")
        changes = [change._replace(old=change.new, new=change.old) for change in net.changes]
        require_no_writer(context, job, [change.file for change in changes])
        found = {change: _current(change) for change in changes}
        if changed := [
            change for change, at in found.items() if at not in (change.old, change.new)
        ]:
            raise _changed_since(changed)
        # A file that is already back must stay so, even if this undo fails or is taken back.
        changes = [change._replace(old=at) for change, at in found.items()]
        store.copy(versions(changes), history.logs[0].objects)
        watched = (step for step in history.steps[to or 0 :] if step.kind in ("command", "call"))
        touched = {change.file for step in watched for change in step.changes}
        replaced = {c.file: c.old for c in changes if c.old and c.file in touched}
        copies = _copy_to_trash(context, job, store, replaced) if replaced else None
    summary = f"Undo of step {last}" if is_redo else f"Undo to step {to}" if to else "Undo"
    count = f"{len(changes):,} file{'s' * (len(changes) > 1)}"
    which = f"after step {to} of" if to else "of"
    text = f"Took back the changes {which} {job.work_item_id} in {count}."
    text = f"Took back the last undo of {job.work_item_id} in {count}." if is_redo else text
    if net.uncertain:
        text += f" {uncertainty(net)}" + f" Copies are in {copies}." * bool(copies)
    result = ReviewResult(
        work_item_id=job.work_item_id,
        text=displayable(context.secrets.mask(text)),
        irreversible=tuple(history.irreversible(to or 0)),
        redo_to=last,
    )
    private = {path for step in history.steps[to or 0 :] for path in step.private}
    private |= {str(change.file) for change in changes if _is_private(change.file)}
    step = LoggedStep(context.job_id, "undo", summary, time.time(), changes=changes)
    step.private, step.result = sorted(private), dict(result)
    return step


def _carry_out(store: ObjectStore, log: ChangeLog, step: LoggedStep) -> None:
    tag = derive_id("", step.id)[1:9]
    transaction.remove_leftovers([change.file for change in step.changes], tag)
    found = {change: _current(change) for change in step.changes}
    changed = [
        change for change, version in found.items() if version not in (change.old, change.new)
    ]
    try:
        if changed:  # It was edited while the host was down.
            raise _changed_since(changed)
        _write(store, step, {c.file: c.new for c, at in found.items() if at != c.new}, tag)
    except HolonError:
        _write(store, step, {c.file: c.old for c, at in found.items() if at == c.new != c.old}, tag)
        log.drop_draft(step.id)
        raise
    for change in step.changes:
        with contextlib.suppress(OSError):  # This stops at the first folder that is not empty.
            for folder in Path(change.path).parents[:-1] if change.new is None else ():
                no_symlinks.call(os.rmdir, change.directory / folder)


def _write(
    store: ObjectStore, step: LoggedStep, files: dict[Path, Version | None], tag: str
) -> None:
    contents, private = store.read(files.values()), set(step.private)
    states = {
        path: version and _state(path, version, contents[version.blob], str(path) in private)
        for path, version in files.items()
    }
    transaction.commit(states, tag, even_read_only=True)


def _state(path: Path, version: Version, data: bytes, is_private: bool) -> FileState:
    """Return the file to write. It keeps the owner and the permissions that git does not record."""
    if version.mode == LINK:
        return FileState(data, link=True)
    present = transaction.load(path)
    file = present if present and not present.link else FileState(b"")
    mode = file.mode & (0o700 if is_private else 0o7777)
    if version.mode != EXECUTABLE:
        mode &= ~0o111
    elif not mode & 0o100:
        mode |= 0o100 | (mode & 0o044) >> 2
    return FileState(data, mode, owner=file.owner)


def _current(change: Change) -> Version | None:
    try:
        return Version.of(transaction.load(change.file))
    except (OSError, HolonError):
        return _UNREADABLE


def _is_private(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return not no_symlinks.call(os.lstat, path).st_mode & 0o044
    return False


def _changed_since(changes: list[Change]) -> HolonError:
    names = some((change.path for change in changes), 50)
    hint = "Undo the later work first, or take those edits back by hand."
    return HolonError("conflict", f"{_NOTHING}, because these have changed since: {names}.", hint)
