"""The places on this machine that hold secrets, or code that runs outside the sandbox."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path

import holon
import holon_bus
import holon_workers
from holon_bus.config_files import CONFIG, CREDENTIALS
from holon_bus.home import Home
from holon_bus.masking import named_paths, secret_files

_LOGINS = """
    .ssh .gnupg .netrc .git-credentials .password-store .Xauthority .holon .env
    .codex .claude .claude.json .gemini .aws .azure .kube .docker .oci .vault-token .terraform.d
    .pypirc .pgpass .cargo/credentials .cargo/credentials.toml .gem/credentials
    .cache/huggingface/token .local/share/keyrings .mozilla .thunderbird
    .bashrc .bash_profile .profile .zshrc .zshenv .zprofile .bash_history .zsh_history
    Library/Keychains Library/Cookies Library/LaunchAgents
"""
_CONFIGS = """
    gh hub glab-cli github-copilot git/credentials gcloud doctl op rclone containers/auth.json
    fish systemd environment.d google-chrome chromium
"""
_MOVED = """
    CODEX_HOME CLAUDE_CONFIG_DIR GH_CONFIG_DIR GNUPGHOME DOCKER_CONFIG KUBECONFIG CLOUDSDK_CONFIG
    AZURE_CONFIG_DIR AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE
    GOOGLE_APPLICATION_CREDENTIALS XAUTHORITY SSH_AUTH_SOCK
"""
_SYSTEM = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssl/private /run/secrets"
SKILLS = (".claude/skills", ".codex/skills")
"""They lie beside logins, and every agent may read them."""


def holon_secrets(home: Home) -> list[Path]:
    """The home, and what it links to or is told to read from elsewhere."""
    linked = [home.path / name for name in (CONFIG, CREDENTIALS, "token", "bus")]
    return [home.path, *filter(os.path.islink, linked), *secret_files()]


def logins() -> list[Path]:
    user = os.path.expanduser("~")
    configs = {f"{user}/.config", os.environ.get("XDG_CONFIG_HOME") or f"{user}/.config"}
    paths = [f"{user}/{name}" for name in _LOGINS.split()] + _SYSTEM.split()
    paths += [f"{folder}/{name}" for folder in configs for name in _CONFIGS.split()]
    # These also say which registry to use, so they stay unless they hold a login.
    for name in (".npmrc", ".yarnrc.yml"):
        with contextlib.suppress(OSError):
            if re.search(rb"(?i)_auth|_password|npmAuth", Path(user, name).read_bytes()):
                paths.append(f"{user}/{name}")
    keys = Path("/etc/ssh").glob("ssh_host_*_key") if os.geteuid() == 0 else ()
    return [*map(Path, filter(os.path.exists, paths)), *named_paths(_MOVED.split()), *keys]


@functools.cache
def install() -> tuple[Path, ...]:
    """Holon, its libraries and its interpreter, with every folder that it would import from."""
    packages = [Path(p.__file__ or "").parent.parent for p in (holon, holon_bus, holon_workers)]
    python = [Path(sys.executable).parent, Path(sys.executable).resolve().parent]
    python += [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []
    python += [Path(sys.base_prefix, "lib")]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "holon"
    found = {p for p in (*packages, *python, *map(Path, sys.path), cache) if p.is_absolute()}
    return tuple(sorted(p for p in found if found.isdisjoint(p.parents) or p.resolve() != p))


def programs() -> list[Path]:
    """Where Holon finds git and gh, and where other agents' commands find everything."""
    return [Path(entry) for entry in os.get_exec_path() if entry.startswith("/")]
