"""Clone, fetch and push. Each is safe to run again after a crash, so none calls `begin`."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from holon.github import CloneRepository, FetchCommits, PushCommits, deed, repository_name
from holon.jobs import Outcome
from holon.records import HolonError
from holon_bus.github.api import Api
from holon_workers.host.git.repository import Git, GitError
from holon_workers.host.github.remote import Remote, scratch
from holon_workers.host.once import Begin, locked
from holon_workers.host.paths import Place

_FETCH = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
_FETCHED = "refs/fetched"


async def clone(api: Api, place: Place, action: CloneRepository, begin: Begin) -> Outcome:
    """Each agent has its own, since an agent can write to it."""
    remote = Remote(api, repository_name(action.repository))
    owner, name = remote.repository.split("/")
    # A leading dot is legal in a name, and `.git` would make a repository of the owner's folder.
    folder = place.home.folder("clones", place.agent_id, owner, re.sub(r"^\.", "+.", name))
    git = Git(place.for_upkeep(), folder).granted(folder.resolve())
    async with locked(folder.with_name(f".{name}.lock")):
        await git.run("init", "--quiet")
        await git.run("config", "--replace-all", "remote.origin.url", remote.url)
        branches = "+refs/heads/*:refs/remotes/origin/*"
        await git.run("config", "--replace-all", "remote.origin.fetch", branches)
        async with _borrowed(git) as directory:
            listed = await remote.run(directory, "ls-remote", "--symref", remote.url, "HEAD")
        everything = {"refs/heads/*": "refs/remotes/origin/*", "refs/tags/*": "refs/tags/*"}
        await _fetch(git, remote, everything)
        text = f"{remote.repository} has no commits yet."
        if default := re.match(r"ref: refs/heads/(\S+)", listed):
            text = await _stand_at(git, default[1]) or text
    return Outcome(text=text, directory=str(git.directory))


async def fetch(api: Api, place: Place, action: FetchCommits, begin: Begin) -> Outcome:
    git, remote = await _repository(place), Remote(api, repository_name(action.repository))
    name = await _remote_name(git, remote.repository)
    if action.pull:
        there, here = f"refs/pull/{action.pull}/head", f"{name}-pull/{action.pull}"
    elif action.branch:
        there, here = await _branch_ref(git, action.branch), f"{name}/{action.branch}"
    else:
        await _fetch(git, remote, {"refs/heads/*": f"refs/remotes/{name}/*"})
        return Outcome(text=f"Fetched the branches of {remote.repository} as {name}/*.")
    await _fetch(git, remote, {there: f"refs/remotes/{here}"})
    return Outcome(text=f"Fetched {here}, which is at {await git.commit(f'refs/remotes/{here}')}.")


async def push(api: Api, place: Place, action: PushCommits, begin: Begin) -> Outcome:
    git, remote = await _repository(place), Remote(api, repository_name(action.repository))
    ref = await _branch_ref(git, action.branch)
    if (sha := await git.commit("HEAD")) is None:
        raise HolonError("invalid", f"{git.directory} has no commits yet.", "Commit first.")
    lease = [f"--force-with-lease={ref}:{action.replaces}"] if action.replaces else []
    # Recorded first, since the name is known: its news can then never be early.
    await api.bus.deeds.record(place.agent_id, deed(remote.repository, "push", action.branch, sha))
    try:
        async with _borrowed(git) as directory:
            await remote.run(directory, "push", "--porcelain", *lease, remote.url, f"{sha}:{ref}")
    except GitError as error:
        if "[rejected]" not in str(error):
            raise
        problem = f"Nothing was pushed: {action.branch} has commits that this push would drop."
        hint = "GitFetch it, then merge or rebase. To overwrite it, give its SHA as replaces."
        raise HolonError("conflict", problem, hint) from None
    name = await _remote_name(git, remote.repository)
    await git.maybe("update-ref", f"refs/remotes/{name}/{action.branch}", sha)
    dirty = await git.maybe("status", "--porcelain")
    left = " Uncommitted changes were left out: see git status." if dirty else ""
    return Outcome(text=f"Pushed {sha} to {action.branch} of {remote.repository}.{left}")


async def _repository(place: Place) -> Git:
    git = Git(place, await asyncio.to_thread(place.directory, "."))
    if await git.maybe("rev-parse", "--git-dir") is None:
        hint = "GitClone gives you one."
        raise HolonError("invalid", f"{git.directory} is not a git repository.", hint)
    return git


async def _objects(git: Git, *, write: bool) -> Path:
    """Git with the token runs outside the sandbox, so what it is lent is checked here."""
    path = await git.store() / "objects"
    return await asyncio.to_thread(replace(git.place).resolve, path, write=write)


@contextlib.asynccontextmanager
async def _borrowed(git: Git, *, write: bool = False) -> AsyncIterator[Path]:
    """Its refs tell the server what need not be sent."""
    tips = (await git.run("for-each-ref", "--format=%(objectname)")).split()
    refs = {f"refs/have/{sha}": sha for sha in tips}
    objects = await _objects(git, write=write)
    async with scratch(git.place.home.folder("github"), objects, refs) as directory:
        yield directory


async def _fetch(git: Git, remote: Remote, wanted: dict[str, str]) -> None:
    """The objects come with the token. The agent's own git then takes the refs, without it."""
    async with _borrowed(git, write=True) as directory:
        specs = (f"+{there}:{_FETCHED}/{there}" for there in wanted)
        await remote.run(directory, *_FETCH, remote.url, *specs)
        listing = ("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", _FETCHED)
        lines = (await remote.run(directory, *listing)).split("\n")
    refs = {name: sha for name, _, sha in (line.partition(" ") for line in lines if line)}
    objects = await _objects(git, write=True)
    async with git.alone() as git, scratch(objects, objects, refs) as source:
        for there, here in wanted.items():
            prune = ["--prune"] if there == "refs/heads/*" else []
            await git.run(*_FETCH, *prune, str(source), f"+{there}:{here}")


async def _stand_at(git: Git, branch: str) -> str | None:
    """A detached HEAD leaves each branch free for a worktree. An agent's work there stays put."""
    tip = f"refs/remotes/origin/{branch}"
    if (sha := await git.commit(tip)) is None:
        return None
    await git.run("symbolic-ref", "refs/remotes/origin/HEAD", tip)
    head = await git.commit("HEAD")
    unused = head is None or (
        head == await git.commit("refs/holon/clone")
        and await git.maybe("symbolic-ref", "HEAD") is None
        and not await git.run("status", "--porcelain", "--untracked-files=no")
    )
    if unused and await git.maybe("checkout", "--quiet", "--detach", sha) is not None:
        await git.run("update-ref", "refs/holon/clone", sha)
        return f"The clone is at origin/{branch}, {sha}."
    return f"origin/{branch} is at {sha}. The checkout holds other work, and was left as it is."


async def _remote_name(git: Git, repository: str) -> str:
    """Only names refs. Where to connect is never taken from the repository."""
    urls = await git.maybe("config", "--get-regexp", r"^remote\..*\.url$") or ""
    pattern = rf"^remote\.(\S+)\.url .*[/:]{re.escape(repository)}(?:\.git)?/?$"
    found = re.search(pattern, urls, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else repository.partition("/")[0]


async def _branch_ref(git: Git, branch: str) -> str:
    ref = f"refs/heads/{branch}"
    odd = not branch.isprintable() or branch == "HEAD" or branch.startswith(("-", "refs/"))
    if odd or await git.maybe("check-ref-format", ref) is None:
        raise HolonError("invalid", f"{branch[:200]!r} is not a valid branch name.")
    return ref
