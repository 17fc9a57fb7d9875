"""Reads the operator's version of a workspace's `.holon/workspace.toml`."""

import asyncio
import os
import tomllib

from pydantic import ValidationError

from holon.config.toml_syntax import syntax_problem
from holon.domain.records import HolonError, explain
from holon.domain.work import Verification
from holon.protocol.guidance import FindVerifyCommands, VerifyCommands, WorkspaceSettings
from holon.protocol.jobs import Outcome, as_data
from holon_workers.host.guidance.trust import guidance_files
from holon_workers.host.guidance.trust.authorship_check import review
from holon_workers.host.handler_api import EXPECTED, JobContext, failure
from holon_workers.host.safe_file_io.encoding import decode_text

NAME = guidance_files.SETTINGS_NAME


async def read(context: JobContext, directory: str) -> WorkspaceSettings:
    """Return the settings, ignoring any version that an agent or a stranger's branch brought."""
    context = context.for_maintenance()
    workspace = await asyncio.to_thread(context.directory, directory)
    reviewed = await review(context, workspace)
    name = reviewed.tree.settings
    if (digest := reviewed.trusted.get(name)) is None:
        if name in reviewed.withheld and reviewed.failure:
            raise HolonError("unavailable", f"{NAME} could not be checked: {reviewed.failure}")
        return WorkspaceSettings()
    if (file := reviewed.on_disk.get(name)) and file.digest == digest:
        data = file.data
    else:
        data = await asyncio.to_thread(guidance_files.stored_text, context.home, digest)
    text = decode_text(data, NAME)
    try:
        return WorkspaceSettings.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        why = syntax_problem(text, error).cause
    except ValidationError as error:
        why = explain(error.errors())
    raise HolonError("invalid", f"{workspace / NAME} is not valid: {why}")


async def find_verify_commands(context: JobContext, query: FindVerifyCommands) -> Outcome:
    found = []
    for directory, named in query.sources.items():
        candidates = filter(None, (named, query.fallback))
        if not (source := await asyncio.to_thread(next, filter(os.path.isdir, candidates), None)):
            continue
        try:
            if command := (await read(context, source)).verify.strip():
                found.append(Verification(cmd=command, directory=directory))
        except EXPECTED as error:
            found.append(Verification(cmd="", directory=directory, detail=failure(error).text))
    return Outcome(data=as_data(VerifyCommands(commands=tuple(found))))
