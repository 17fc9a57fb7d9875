"""Git with the token, where nothing that an agent wrote can act.

It runs in a scratch repository that shares the agent's objects and has none of its config or hooks.
The token comes through a pipe: it is in no argument, variable or file.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from holon.records import HolonError
from holon.text import clip
from holon_bus.github import notices
from holon_bus.github.api import Api
from holon_bus.github.token import git_url, how_to_set
from holon_workers.host.git.repository import SECONDS, GitError

_INHERITED = ("PATH", "GIT_EXEC_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR")
_INHERITED_ENDINGS = ("_PROXY", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH")
_CONFIG = (
    "protocol.allow=never",
    "protocol.https.allow=always",
    "protocol.http.allow=always",
    "http.followRedirects=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=120",
    # Tidying here would take the objects that only the agent's index and reflogs hold.
    "gc.auto=0",
    "maintenance.auto=false",
)


@contextlib.asynccontextmanager
async def scratch(parent: Path, objects: Path, refs: dict[str, str]) -> AsyncIterator[Path]:
    """A bare repository with these refs, for the length of the block."""

    def make() -> Path:
        path = Path(tempfile.mkdtemp(dir=parent, prefix="holon-"))
        (path / "refs").mkdir()
        (path / "objects").symlink_to(objects)
        (path / "HEAD").write_text("ref: refs/heads/none\n")
        lines = "".join(f"{sha} {name}\n" for name, sha in refs.items())
        (path / "packed-refs").write_bytes(os.fsencode(lines))
        shallow = objects.with_name("shallow")
        if shallow.is_file() and not shallow.is_symlink():
            shutil.copyfile(shallow, path / "shallow")
        return path

    path = await asyncio.to_thread(make)
    try:
        yield path
    finally:
        await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)


@dataclass(frozen=True)
class Remote:
    api: Api
    repository: str

    @property
    def url(self) -> str:
        return f"{git_url(self.api.settings)}/{self.repository}.git"

    async def run(self, directory: Path, *args: str) -> str:
        """Its output. `directory` is a `scratch` repository."""
        token = self.api.token
        reading, writing = os.pipe()
        try:
            with open(writing, "w") as pipe:
                pipe.write(f"username=x-access-token\npassword={token.value}\n" if token else "")
            helper = f'!f() {{ test "$1" = get && cat /dev/fd/{reading}; }}; f'
            config = (*_CONFIG, f"credential.{git_url(self.api.settings)}.helper={helper}")
            options = [part for setting in config for part in ("-c", setting)]
            status, out, err = await _git(directory, [*options, *args], reading)
        finally:
            os.close(reading)
        if status == 0:
            return out
        said = f"{out}\n{err}".strip()
        said = clip(said.replace(token.value, "[token]") if token else said, 2000)
        if token and "Authentication failed" in err:
            said = notices.token_refused(token, self.api.settings)
            await notices.tell(self.api.bus, notices.TOKEN, said)
        elif token is None and "could not read Username" in err:
            said = (
                f"It is private or absent, and there is no token. {how_to_set(self.api.settings)}"
            )
        raise GitError(f"git {args[0]} failed for {self.repository}: {said}")


async def _git(directory: Path, args: list[str], pipe: int) -> tuple[int | None, str, str]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or name.upper().endswith(_INHERITED_ENDINGS)
    }
    env |= {"GIT_DIR": str(directory), "HOME": str(directory), "GIT_CONFIG_NOSYSTEM": "1"}
    env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    process = await asyncio.create_subprocess_exec(
        "git",
        *args,
        cwd=directory,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=env,
        start_new_session=True,
        pass_fds=(pipe,),
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(), SECONDS)
    except TimeoutError:
        raise HolonError("unavailable", f"git did not finish in {SECONDS} s.") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            await process.wait()
    return process.returncode, os.fsdecode(out), err.decode(errors="replace")
