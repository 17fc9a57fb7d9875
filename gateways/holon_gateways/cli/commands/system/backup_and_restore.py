"""`holon backup`, `holon backups` and `holon restore`, which work with or without a daemon."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from holon.display.formats import plural, relative
from holon.domain.agents import valid_name
from holon.domain.records import HolonError
from holon.protocol.host_inspection import in_units
from holon_bus.backup import daily
from holon_bus.backup import restore as restoring
from holon_bus.backup.archive import Manifest, open_archive
from holon_bus.backup.create import Backup
from holon_bus.backup.restore import CredentialSelection
from holon_bus.bus import Bus
from holon_bus.local.config_files import load_valid_settings
from holon_bus.local.daemon_endpoint import is_locked, local_endpoint
from holon_bus.local.home import Home
from holon_gateways.cli.api_client import Json
from holon_gateways.cli.command_group import flag, option
from holon_gateways.cli.output import CommandError, note, one_line, saving, show, table
from holon_gateways.cli.shared_options import AsJson, Cli, Force
from holon_gateways.daemon import backup_restore
from holon_gateways.http import operations as ops


def backup(
    cli: Cli,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")],
    keys: bool = flag("--keys", "Also keys, the token, sources, callback and notification URLs."),
    without_host: list[str] | None = option("Leave out this host's files.", metavar="NAME"),
    force: Force = False,
) -> None:
    """Copy the bus, the settings, the AgentHomes and task output to a file. Work goes on.

    Example: holon backup ~/holon.backup --keys
    """
    home, left_out = Home.from_env(), [valid_name(n, "host name") for n in without_host or ()]
    with saving(file, force) as draft:
        if cli.url or is_locked(home):
            _download(cli, keys, left_out, draft)
        else:
            with backup_restore.bus_to_back_up(home) as url:
                asyncio.run(_back_up_offline(url, home, keys, left_out, draft))
        draft.flush()
        with open_archive(Path(draft.name)) as archive:
            restoring.check(archive)
    manifest, size = archive.manifest, os.path.getsize(file)
    text = f"Wrote {file}: {plural(len(manifest.agents), 'agent')}, {size / 1e6:.1f} MB, "
    text += "with keys. Keep it as safe as they are." if keys else "without keys (see --keys)."
    cli.show({"file": str(file), "bytes": size} | _summary(manifest), text)
    for remark in _remarks(manifest):
        note(remark)


def backups(cli: Cli) -> None:
    """List the automatic backups, newest first. It works without a daemon too.

    Example: holon backups
    """
    home = Home.from_env()
    if cli.url or local_endpoint(home):
        status = cli.call(ops.backups.status())
    else:
        status = daily.read_status(home, load_valid_settings(home)[0].backup)
    rows = [(relative(b.made_at), b.reason, in_units(b.bytes), b.file) for b in status.backups]
    lines = [table(rows, ("MADE", "REASON", "SIZE", "FILE")) if rows else "There is none yet."]
    if status.next_at is None:
        lines.append("They are turned off, by backup.enabled.")
    elif not status.is_due:
        lines.append(f"The next is due {relative(status.next_at)}.")
    else:
        lines.append("The next is due. A running daemon takes it.")
    cli.show(status, "\n".join(lines))
    if status.problem:
        note(one_line(status.problem))


def _summary(manifest: Manifest) -> Json:
    return manifest.model_dump(mode="json", exclude={"kind", "streams", "sha256", "routed"})


def _remarks(manifest: Manifest) -> list[str]:
    left_out = [f"The files of the host {name} were left out." for name in manifest.hosts_left_out]
    notes = [f"On {name}, {text}." for name, host in manifest.hosts.items() for text in host.notes]
    return [one_line(remark) for remark in left_out + notes]


def _download(cli: Cli, keys: bool, left_out: list[str], draft: IO[bytes]) -> None:
    try:
        call = ops.backups.backup(keys=keys, without_hosts=",".join(left_out))
        draft.writelines(cli.download(call))
    except CommandError:
        draft.flush()
        try:
            with open_archive(Path(draft.name)):
                pass
        except HolonError as cause:
            # The gateway wrote the cause into the file before it broke off.
            if cause.code == "unavailable":
                raise
        raise


async def _back_up_offline(
    url: str, home: Home, keys: bool, left_out: list[str], draft: IO[bytes]
) -> None:
    async with Bus.connect(url) as bus:
        backup = Backup(bus, home, keys=keys, without_hosts=left_out)
        await backup.check(patience=5 if os.environ.get("HOLON_BUS_URL") else 60)
        async for chunk in backup.chunks():
            draft.write(chunk)


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file from `holon backup`.")],
    host_name: str | None = option(
        "The host whose files it gets. Default: HOLON_HOST_NAME, else local."
    ),
    files_only: bool = flag("--files-only", "Leave the bus alone: for each further host."),
    keep: list[str] | None = option(
        "A credential that you have not revoked since the backup, and that is to work "
        "again: one that --check lists, a kind such as `source`, or `all`.",
        metavar="NAME",
    ),
    replace: bool = flag(
        "--replace", "Set aside the data that this home holds, and restore there."
    ),
    check: bool = flag("--check", "Only check the file, and list its credentials."),
    as_json: AsJson = False,
) -> None:
    """Restore into an empty HOLON_HOME, and onto HOLON_BUS_URL if that is set. It comes up paused.

    Example: HOLON_HOME=~/holon-new holon restore ~/holon.backup
    """
    with open_archive(file) as archive:
        restoring.check(archive)
        manifest, home = archive.manifest, Home.from_env()
        when = f"{manifest.cut_at:%F %T} UTC"
        if check:
            text = f"{file} is whole: {plural(len(manifest.agents), 'agent')} as of {when}."
            if names := [one.name for one in CredentialSelection(archive).left_out]:
                text += f"\nRestored only with --keep: {one_line(', '.join(names))}."
            return show(as_json, _summary(manifest) | {"credentials": names}, text)
        host = (host_name or os.environ.get("HOLON_HOST_NAME", "")).lower() or None
        try:
            report = backup_restore.restore(
                archive, home, host, files_only=files_only, keep=keep or (), replace=replace
            )
        except OSError as error:
            text = f"The restore into {home.path} did not finish: {error}."
            raise CommandError("unavailable", text, "Mend that, and run it again.") from None
    lines = [f"Restored the backup of {when} into {home.path}.", *_remarks(manifest)]
    lines += [f"What the home held is in {report.set_aside}."] * bool(report.set_aside)
    lines += [f"This home's {name} stays. The backup's is {name}.restored." for name in report.kept]
    lines += [] if files_only else _next_steps(manifest, report)
    value = _summary(manifest) | report.model_dump(mode="json") | {"warning": restoring.WARNING}
    show(as_json, value, "\n".join(map(one_line, lines)))
    return note(f"Warning: {restoring.WARNING}")


def _state_of(workspace: str, old_home: str, new_home: str) -> str:
    is_checkout = workspace.startswith((f"{old_home}/clones/", f"{old_home}/worktrees/"))
    remedy = ". Its agent is told to make it again" if is_checkout else ""
    if not os.path.isdir(workspace):
        return f"is missing here{remedy}"
    if is_checkout and os.path.realpath(old_home) != os.path.realpath(new_home):
        return f"stays in the old home{remedy} if its sandbox hides it there"
    return "is used as it is now"


def _next_steps(manifest: Manifest, report: backup_restore.RestoreReport) -> Iterator[str]:
    for job in report.unknown:
        yield f"Not run again, outcome unknown: {job.op} {job.job_id} of {job.agent_id}."
    old = manifest.hosts[report.host].home if report.host else report.home
    for path in report.workspaces:
        yield f"The workspace {path} is not in the backup, and {_state_of(path, old, report.home)}."
    for name in sorted(manifest.hosts.keys() - {report.host}):
        yield f"On the host {name}, run `holon restore FILE --files-only --host-name {name}`."
    if not manifest.keys:
        yield "It has no keys: set credentials again, and hand out the new token and callback URLs."
    yield from (f"Add again: {thing}" for thing in manifest.set_again)
    if report.left_out:
        yield "These were left out, since they may have been revoked after the backup:"
        yield from (f"- {one.name}: {one.renewal}" for one in report.left_out)
        yield "Make new ones, or restore again with --replace, and --keep NAME or --keep all."
    yield "Holon comes up paused: `holon daemon start`, look around, then `holon resume`."
