"""Bring the checkout's .venv up to date with the lock file: `install.py [--dev] [--bench]`.

Runs before anything is installed, so it uses only the standard library.
"""

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "requirements.lock"
PROJECT = ROOT / "pyproject.toml"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "holon-installed.json"
EXTRAS = ("dev", "bench")

NO_INSTALLER = """\
This Python has neither pip nor ensurepip. Install one of these, then run this again:
  Debian, Ubuntu:  sudo apt install python{0}.{1}-venv
  Fedora:          sudo dnf install python3-pip
  anywhere:        uv, on PATH"""


def main(extras: set[str]) -> None:
    with LOCK.open("rb") as lock:
        # Two commands started together must not both install.
        fcntl.flock(lock, fcntl.LOCK_EX)
        digest = hashlib.sha256(lock.read() + PROJECT.read_bytes()).hexdigest()
        stamp = read_stamp()
        has = {extra for extra in EXTRAS if stamp.get(extra)}
        # A venv holds absolute paths, so a checkout that was moved or copied needs a new one.
        if stamp.get("root", str(ROOT)) != str(ROOT) or not venv_works():
            venv.create(VENV, clear=True, symlinks=True)
        elif stamp.get("digest") == digest and extras <= has:
            return
        stamp = {"root": str(ROOT), **dict.fromkeys(extras | has, True)}
        print(f"Installing Holon into {VENV}. This can take a minute ...", file=sys.stderr)
        STAMP.write_text(json.dumps(stamp))
        install(extras | has)
        STAMP.write_text(json.dumps(stamp | {"digest": digest}))


def read_stamp() -> dict[str, object]:
    try:
        return dict(json.loads(STAMP.read_text()))
    except (OSError, ValueError):
        return {}


def venv_works() -> bool:
    if Path(sys.prefix) == VENV:
        return True
    return succeeds(PYTHON, "-c", "import sys; sys.exit(sys.version_info < (3, 11))")


def install(extras: set[str]) -> None:
    # As constraints, the one lock serves with and without the extras.
    project = f".[{','.join(sorted(extras))}]" if extras else "."
    wanted = ["--constraint", LOCK.name, "--editable", project]
    uv = shutil.which("uv")
    if uv and run(uv, "pip", "install", "-q", "--python", PYTHON, *wanted):
        return
    # After a failure of uv too, since only pip reads a mirror from pip's configuration.
    if not run(*find_pip(), "install", "-qq", "--disable-pip-version-check", *wanted):
        sys.exit("The install failed for the reason above. Mend that, then run this again.")


def find_pip() -> list[str | Path]:
    own: list[str | Path] = [PYTHON, "-I", "-m", "pip"]
    if succeeds(*own, "--version") or succeeds(PYTHON, "-I", "-m", "ensurepip"):
        return own
    # Debian ships Python without ensurepip, but any pip since 22.3 can fill another's venv.
    base = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    others: list[list[str | Path]] = [[base, "-m", "pip"], ["pip3"], ["pip"]]
    for other in others:
        if succeeds(*other, "--python", PYTHON, "--version"):
            return [*other, "--python", PYTHON]
    sys.exit(NO_INSTALLER.format(*sys.version_info))


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0


def succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0
    except OSError:
        return False


if __name__ == "__main__":
    try:
        main({extra for extra in EXTRAS if f"--{extra}" in sys.argv[1:]})
    except OSError as error:
        sys.exit(f"Cannot install into {VENV}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
