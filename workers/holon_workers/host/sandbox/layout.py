"""Works out an agent's bounds from its policy and from what is on the disk now."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from holon.policy import Confinement
from holon_bus.home import Home
from holon_workers.host.sandbox import sensitive
from holon_workers.host.sandbox.bounds import ROOT, TMP, Access, Bounds
from holon_workers.host.sandbox.repositories import git_folders

STRICT = ("workspace", "read-only")
_LENT = ("agents", "worktrees", "clones", "sandbox")
"""The folders of HOLON_HOME in which a workspace may lie, such as one that a child inherits."""
_SESSIONS = ("/tmp", "/var/tmp", "/run", "/var/run", "/var/folders")


def real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def scratch(home: Home, agent_id: str) -> Path:
    """Holds the agent's temporary files and tool caches, once it has had a strict sandbox."""
    return real(home.path) / "sandbox" / agent_id


def bounds_of(home: Home, agent_id: str, confinement: Confinement | None) -> Bounds:
    if confinement is None or confinement.sandbox == "off":
        return Bounds(network=confinement is None or confinement.network)
    layout = _Layout(home, agent_id, confinement)
    return layout.strict() if confinement.sandbox in STRICT else layout.guarded()


class _Layout:
    def __init__(self, home: Home, agent_id: str, confinement: Confinement) -> None:
        self.home, self.agent_id, self.confinement = home, agent_id, confinement
        self.top = real(home.folder())
        self.agent_home = self.top / "agents" / agent_id
        stubs = tuple(self.top.glob("worktrees/*/*/.git"))  # Else `git worktree prune` drops them.
        self.bounds = Bounds(network=confinement.network, stubs=stubs)
        self.rules, self.access = self.bounds.rules, self.bounds.access

    def guarded(self) -> Bounds:
        self.hide(sensitive.holon_secrets(self.home))
        own = [self.agent_home, scratch(self.home, self.agent_id)]
        own += [self.top / "worktrees" / (self.agent_id + end) for end in ("", ".children")]
        own += [self.top / "clones" / self.agent_id]
        given = map(real, (*self.confinement.roots, *self.confinement.repositories))
        self.rules |= dict.fromkeys([*own, *filter(self.is_lent, given)], "write")
        for path in map(real, sensitive.install()):
            if self.access(path) == "hidden":
                self.rules.setdefault(path, "read")
        return self.bounds

    def strict(self) -> Bounds:
        own, user = scratch(self.home, self.agent_id), real(Path.home())
        for name in ("tmp", "cache"):
            self.home.folder("sandbox", self.agent_id, name)
        self.rules |= {ROOT: "read"}
        self.rules |= {real(path): "apart" for path in _SESSIONS if os.path.isdir(path)}
        if sys.platform == "linux" and TMP in self.rules:
            self.rules[TMP] = "temp"
        secrets = sensitive.holon_secrets(self.home) + sensitive.logins()
        self.hide(secrets)
        work: Access = "write" if self.confinement.sandbox == "workspace" else "read"
        self.rules |= {own: "write", self.agent_home: work}

        roots = list(filter(self.is_usable, map(Path, self.confinement.roots)))
        repositories = list(filter(self.is_usable, map(Path, self.confinement.repositories)))
        installed = set(map(real, sensitive.install()))
        for root in sorted(roots):
            is_install = not installed.isdisjoint((root, *root.parents)) and not self.is_lent(root)
            self.allow(root, "read" if is_install else work)
        for repository in repositories:
            self.allow(repository, "read")
        if self.access(user) == "write":
            self.freeze(user)
        elif user not in self.rules:
            self.allow(user, "read")
        for checkout in (*roots, *repositories):
            self.open_repository(checkout, work, is_root=checkout in roots)
        shown = [user / name for name in sensitive.SKILLS] + [
            Path("/etc/resolv.conf"),
            Path("/sys"),
        ]
        for path in (*sensitive.install(), *sensitive.programs(), *filter(os.path.exists, shown)):
            self.protect(path)
        for path in secrets:
            self.fix_links(path)
        self.pin()
        return replace(self.bounds, strict=True, own=(own, self.agent_home), temp=own / "tmp")

    def is_lent(self, path: Path) -> bool:
        parts = path.relative_to(self.top).parts if path.is_relative_to(self.top) else ()
        return len(parts) > 1 and parts[0] in _LENT

    def is_usable(self, path: Path) -> bool:
        """It was a real path when it was attached, so a link on it has been put there since."""
        if not path.is_absolute() or real(path) != path or not path.is_dir():
            return False
        return self.access(path) != "hidden" or self.is_lent(path)

    def hide(self, paths: list[Path]) -> None:
        self.rules |= {real(path): "hidden" for path in paths}

    def allow(self, path: Path, access: Access) -> None:
        if self.access(path) not in (access, "write"):
            self.rules[path] = access

    def protect(self, path: Path) -> None:
        """Keep it in sight, and as it is."""
        if self.access(target := real(path)) != "read" and self.rules.get(target) != "hidden":
            self.rules[target] = "read"
        if target != path:
            self.fix_links(path)

    def fix_links(self, path: Path) -> None:
        """Nothing can be mounted on a link, so only a read-only folder keeps one in its place."""
        for link in filter(os.path.islink, (path, *path.parents)):
            if self.access(folder := real(link.parent)) == "write":
                self.freeze(folder)

    def freeze(self, folder: Path) -> None:
        """No entry comes or goes. In the user's home, what a login would run stays as it is too."""
        self.rules[folder] = "read"
        is_home = folder == real(Path.home())
        for entry in folder.iterdir():
            is_setup = is_home and (entry.name[0] == "." or entry.name in ("bin", "Library"))
            if not (is_setup or entry.is_symlink()):
                self.rules.setdefault(entry, "write")

    def open_repository(self, checkout: Path, access: Access, is_root: bool) -> None:
        """Enough for a commit, but nothing that would have the operator's git run a program."""
        if (marker := checkout / ".git").is_file() and not marker.is_symlink():
            self.protect(marker)
        if not (git := git_folders(checkout)) or not self.is_usable(git.store):
            return
        self.allow(git.store, access)
        if access == "write":
            folders, files = git.controls()
            for path in (*folders, *files):
                self.protect(path)
            self.bounds.blanks.update(files)
            if git.own and is_root:
                self.rules[git.own] = "write"
                self.rules |= {path: "read" for path in files if path.parent == git.own}

    def pin(self) -> None:
        """A mount point cannot be renamed, which would leave the next command without the rule."""
        for path, access in list(self.rules.items()):
            for above in path.parents if access != "write" else ():
                if self.access(above) == "write":
                    self.rules[above] = "write"
            # Mount points are never made among the agent's own files, where a link could wait.
            if self.rules.get(TMP) == "temp" and TMP in path.parents:
                self.rules.setdefault(TMP / path.parts[2], "apart")
