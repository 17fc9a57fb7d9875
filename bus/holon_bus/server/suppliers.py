"""Downloads nats-server or bubblewrap from apt, Homebrew, a release or conda-forge."""

import contextlib
import hashlib
import math
import platform
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from holon.domain.records import HolonError

# Debian 14 is the first with a current server, and 13 with a usable one. Both run on Debian 12.
CURRENT_SUITE, OLDEST_SUITE = "forky", "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
DEBIAN_SUITES = {"bookworm", "trixie", "forky", "sid", "oldstable", "stable", "testing", "unstable"}
BUBBLEWRAP_SECONDS = 90
"""The download's time limit, which is short since Holon can start without bubblewrap."""

# These hooks look after the system's own lists and caches, which we do not touch.
NO_HOOKS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""
VERSION = "v2.14.5"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
# From the official nats-docker repository.
SHA256 = {
    "linux-amd64": "5e3b603d47c447bda1f77f9ac16dbf91c90aac4ff3681f8fbbc7201e4ed99355",
    "linux-arm64": "673a98d3faa79dde3f9ebf16d6dfac36a5f694e7ad2015e4954dd7939c85cd4c",
}
DOWNLOAD_SECONDS = 600
"""The time for one download."""
run_captured = partial(
    subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
)


def from_debian(suite: str, scratch: Path, deadline: float) -> Path:
    """Unpack Debian's package, signature-checked, with private apt state. Installs nothing."""
    if not (shutil.which("apt-get") and KEYRING.exists()):
        raise HolonError("unavailable", "this is not a Debian system.")
    failure = HolonError("unavailable", "apt's sources name no Debian mirror.")
    for mirror in debian_mirrors():
        try:
            return _unpack(mirror, suite, scratch, deadline)
        except HolonError as error:
            failure = error
    raise failure


def debian_mirrors() -> list[str]:
    """Return the machine's Debian mirrors. Asking apt covers both of its source formats."""
    fields = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    listing = _run("apt-get", "indextargets", "--no-release-info", "--format", fields)
    rows = (line.split(" ", 2) for line in listing.splitlines())
    mirrors = (row[2] for row in rows if row[0] in DEBIAN_SUITES and row[1] == "main")
    # Vendors' repositories use the same suite names, so try the likely ones first.
    return sorted(dict.fromkeys(mirrors), key=lambda mirror: "debian" not in mirror)


def bubblewrap_from_apt(scratch: Path) -> Path:
    """Download bubblewrap from this machine's apt repositories, and only unpack it."""
    if not shutil.which("apt-get"):
        raise HolonError("unavailable", "this system has no apt.")
    # The machine's lists may be missing or old, and only root can update those.
    apt, complaint = _private_apt(scratch, {"Acquire::Languages": "none"}), None
    try:
        _run(*apt, "update", seconds=BUBBLEWRAP_SECONDS)
    except HolonError as error:  # One broken third-party source need not stop the download.
        complaint = error
    try:
        _run(*apt, "download", "bubblewrap", cwd=scratch, seconds=BUBBLEWRAP_SECONDS)
    except HolonError as error:
        raise complaint or error from None
    path = _extract(scratch, "bubblewrap") / "usr" / "bin" / "bwrap"
    with contextlib.suppress(FileNotFoundError):
        path.chmod(0o755)  # Some systems ship it setuid.
    return path


def _extract(scratch: Path, package: str) -> Path:
    """Unpack a downloaded package, and return the root of its files."""
    for file in scratch.glob(f"{package}_*.deb"):
        _run("dpkg-deb", "-x", str(file), str(scratch / "root"))
    return scratch / "root"


def _private_apt(scratch: Path, more: dict[str, object]) -> list[str]:
    """Return an apt-get command that keeps its lists and its cache in the scratch folder."""
    (scratch / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    (scratch / "cache").mkdir(exist_ok=True)
    (scratch / "apt.conf").write_text(NO_HOOKS)
    settings = {
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch / "cache",
        "Acquire::http::Timeout": 20,
    }
    apt = ["apt-get", "-qq", "-c", str(scratch / "apt.conf")]
    for key, value in (settings | more).items():
        apt += ["-o", f"{key}={value}"]
    return apt


def _unpack(mirror: str, suite: str, scratch: Path, deadline: float) -> Path:
    source = f"deb [signed-by={KEYRING} target=Packages] {mirror} {suite} main\n"
    (scratch / "sources.list").write_text(source)
    settings = {
        "Dir::Etc::sourcelist": scratch / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "APT::Default-Release": "",
        "APT::Update::Error-Mode": "any",
    }
    apt = _private_apt(scratch, settings)
    _run(*apt, "update", seconds=_left(deadline))
    _run(*apt, "download", f"nats-server/{suite}", cwd=scratch, seconds=_left(deadline))
    return _extract(scratch, "nats-server") / "usr" / "sbin" / "nats-server"


def from_homebrew(scratch: Path, deadline: float) -> Path:
    """Install the formula, and return a link to it that stays right across upgrades."""
    if not shutil.which("brew"):
        raise HolonError("unavailable", "brew is not on PATH.")
    _run("brew", "install", "nats-server", seconds=_left(deadline))
    link = scratch / "nats-server"
    link.symlink_to(Path(_run("brew", "--prefix", "nats-server").strip(), "bin", "nats-server"))
    return link


def from_conda(scratch: Path, deadline: float) -> Path:
    """Take the program out of a temporary environment, made by the user's own tool."""
    if not (tool := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
        raise HolonError("unavailable", "none of micromamba, mamba and conda is on PATH.")
    environment, channel = scratch / "environment", ("--override-channels", "-c", "conda-forge")
    create = (tool, "create", "-q", "-y", "-p", str(environment), *channel, "nats-server")
    _run(*create, seconds=_left(deadline))
    if not (program := environment / "bin" / "nats-server").exists():
        raise HolonError("unavailable", "the package holds no nats-server.")
    return Path(shutil.copy(program, scratch))


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise HolonError("unavailable", "the time for downloads ran out.")
    return seconds


def _run(*command: str, cwd: Path | None = None, seconds: float = DOWNLOAD_SECONDS) -> str:
    try:
        done = run_captured(command, cwd=cwd, timeout=seconds)
    except OSError as error:
        raise HolonError("unavailable", f"cannot run {command[0]}: {error.strerror}.") from error
    except subprocess.TimeoutExpired as error:
        raise HolonError("unavailable", f"{command[0]} did not finish in time.") from error
    if done.returncode:
        complaint = " ".join(done.stderr.strip().splitlines()[-2:])
        raise HolonError("unavailable", f"{command[0]} failed: {complaint}")
    return done.stdout


def this_platform() -> str:
    machine = platform.machine()
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return f"{platform.system().lower()}-{architecture}"


def from_release(scratch: Path, deadline: float) -> Path:
    """Download the official release, and check it against its pinned SHA-256."""
    target = this_platform()
    if target not in SHA256:
        raise HolonError("unavailable", f"Holon has no checksum for a {target} build.")
    name = f"nats-server-{VERSION}-{target}"
    archive = scratch / f"{name}.tar.gz"
    _fetch(f"{RELEASES}/{VERSION}/{archive.name}", archive, deadline)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256[target]:
        raise HolonError("unavailable", f"{archive.name} does not match its pinned SHA-256.")
    with tarfile.open(archive) as tar:
        packed = next((entry for entry in tar if Path(entry.name).name == "nats-server"), None)
        content = packed and tar.extractfile(packed)
        if not content:
            raise HolonError("unavailable", f"{archive.name} holds no nats-server.")
        binary = scratch / "nats-server"
        binary.write_bytes(content.read())
    binary.chmod(0o755)
    return binary


def _fetch(url: str, destination: Path, deadline: float = math.inf) -> None:
    # Imported here, since every start of a daemon loads this module and few download.
    import httpx

    from holon_bus.local.proxy_transport import Transport

    timeout = min(30, _left(deadline))
    try:
        with (
            httpx.Client(transport=Transport(), timeout=timeout, follow_redirects=True) as http,
            http.stream("GET", url) as reply,
            destination.open("wb") as file,
        ):
            if not reply.is_success:
                raise HolonError("unavailable", f"cannot download {url}: HTTP {reply.status_code}.")
            for data in reply.iter_bytes():
                _left(deadline)
                file.write(data)
    except (OSError, httpx.HTTPError) as error:
        raise HolonError("unavailable", f"cannot download {url}: {error}.") from error


# Each takes an empty scratch folder and a deadline, and returns a binary or raises HolonError.
Suppliers = Mapping[str, Callable[[Path, float], Path]]
SUPPLIERS: Suppliers = {
    "Debian 14's packages": partial(from_debian, CURRENT_SUITE),
    "Homebrew": from_homebrew,
    "the official release": from_release,
    "conda-forge": from_conda,
}
LAST_RESORT: Suppliers = {"Debian 13's packages": partial(from_debian, OLDEST_SUITE)}
