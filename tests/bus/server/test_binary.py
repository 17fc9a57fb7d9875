"""Finding nats-server, among scripts that report a version and a release served on loopback."""

import functools
import hashlib
import os
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler
from socketserver import TCPServer

import pytest

from holon.domain.records import HolonError
from holon_bus.server import nats_binary, suppliers
from holon_bus.server.nats_binary import attempt_file, cache_folder, find_server, look_for_server

APT = shutil.which("apt-get")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def server(folder, version):
    return script(folder / "nats-server", f"echo 'nats-server: v{version}'")


@pytest.fixture(autouse=True)
def fetched(tmp_path, monkeypatch):
    """A machine with no server and no package manager. Gives the requests for the release."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'first'}{os.pathsep}{tmp_path / 'second'}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(nats_binary, "SYSTEM_FOLDERS", (str(tmp_path / "sbin"),))
    requests = []

    class Releases(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with TCPServer(("127.0.0.1", 0), functools.partial(Releases, directory=tmp_path)) as site:
        monkeypatch.setattr(suppliers, "RELEASES", f"http://127.0.0.1:{site.server_address[1]}")
        thread = threading.Thread(target=site.serve_forever, args=(0.01,))
        thread.start()
        yield requests
        site.shutdown()
        thread.join()


@pytest.fixture
def archive(tmp_path, monkeypatch):
    name = f"nats-server-{suppliers.VERSION}-{suppliers.this_platform()}"
    path = tmp_path / suppliers.VERSION / f"{name}.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        tar.add(server(tmp_path / name, "2.14.5").parent, name)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(suppliers.SHA256, suppliers.this_platform(), digest)
    return path


def test_an_older_server_is_passed_over_with_the_reason(tmp_path):
    old = server(tmp_path / "first", "2.9.10")
    server(tmp_path / "second", "2.10.26")
    good = server(tmp_path / "sbin", "2.14.0")
    said = []
    assert find_server(say=said.append) == good
    assert len(said) == 2
    assert all(part in said[0] for part in (str(old), "2.9.10", "2.10.27"))


def test_the_configured_server_wins_and_a_bad_one_is_an_error(tmp_path):
    server(tmp_path / "first", "2.12.0")
    mine = server(tmp_path / "mine", "2.11.0-RC.1")
    assert find_server(str(mine)) == mine
    for path, reason in [
        (tmp_path / "absent", "no such file"),
        (server(tmp_path / "old", "2.9.10"), "2.9.10"),
        (script(tmp_path / "other", "echo 3.0.0"), "does not run as a nats-server"),
        (tmp_path, "does not run as a nats-server"),
    ]:
        with pytest.raises(HolonError, match=reason):
            find_server(str(path))


def test_look_for_server_downloads_nothing(archive, fetched):
    assert look_for_server() is None
    assert fetched == []
    assert not cache_folder().exists()


def test_the_release_is_downloaded_once_by_several_at_a_time(archive, fetched):
    with ThreadPoolExecutor() as pool:
        found = set(pool.map(find_server, [None] * 4))
    assert found == {cache_folder() / "nats-server-2.14.5"} == {look_for_server()}
    assert len(fetched) == 1


def test_a_damaged_cache_is_replaced(archive):
    script(cache_folder() / "nats-server-2.14.5", "exit 1")
    assert nats_binary.server_version(find_server()) == (2, 14, 5)


def test_a_release_with_another_checksum_is_never_kept(archive):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(HolonError, match="SHA-256"):
        find_server()
    assert [path.name for path in cache_folder().iterdir()] == ["nats-server.lock"]


def test_failure_lists_what_was_tried_and_what_to_do(archive):
    archive.unlink()
    with pytest.raises(
        HolonError, match=r"(?s)PATH.*Debian.*Homebrew.*404.*conda.*Debian 13.*bus\.server_binary"
    ):
        find_server()


def test_homebrew_comes_before_the_release(tmp_path, archive, fetched):
    poured = server(tmp_path / "cellar" / "bin", "2.14.1")
    script(tmp_path / "first" / "brew", f"echo '{tmp_path / 'cellar'}'")
    assert find_server().resolve() == poured.resolve()
    assert fetched == []


def test_conda_forge_is_asked_through_the_users_tool(tmp_path, archive):
    archive.unlink()
    built = server(tmp_path / "package", "2.15.1")
    creates = f'/bin/mkdir -p "$5/bin" && /bin/cp {built} "$5/bin" && echo "$@" > {tmp_path}/asked'
    script(tmp_path / "first" / "mamba", creates)
    assert find_server() == cache_folder() / "nats-server-2.15.1"
    assert "--override-channels -c conda-forge nats-server" in (tmp_path / "asked").read_text()
    assert not list(cache_folder().glob("*.partial"))


def test_a_current_server_wins_over_an_older_one_that_comes_first(tmp_path, fetched):
    server(tmp_path / "first", "2.12.15")
    current = server(tmp_path / "sbin", "2.14.0")
    assert find_server() == current and fetched == []


def test_a_cached_older_server_is_upgraded_once_and_kept(archive, fetched):
    old = server(cache_folder(), "2.10.27")
    assert find_server() == find_server() == cache_folder() / "nats-server-2.14.5"
    assert len(fetched) == 1 and nats_binary.server_version(old) == (2, 10, 27)


def test_an_older_server_serves_and_a_download_is_tried_weekly(tmp_path, archive, fetched):
    old, hidden = server(tmp_path / "sbin", "2.10.27"), archive.rename(tmp_path / "hidden")
    assert find_server() == old
    hidden.rename(archive)
    fetched.clear()
    assert find_server() == old and fetched == []
    long_ago = time.time() - nats_binary.RETRY_SECONDS - 1
    os.utime(attempt_file(), (long_ago, long_ago))
    assert nats_binary.server_version(find_server()) == (2, 14, 5)


def test_an_upgrade_that_hangs_gives_way_to_the_older_server(tmp_path, monkeypatch):
    old = server(tmp_path / "sbin", "2.10.27")
    script(tmp_path / "first" / "brew", "exec /bin/sleep 600")
    monkeypatch.setattr(nats_binary, "UPGRADE_SECONDS", 0.1)
    assert find_server() == old


def test_a_configured_older_server_is_never_replaced(tmp_path, archive, fetched):
    server(tmp_path / "first", "2.15.1")
    mine = server(tmp_path / "mine", "2.10.27")
    assert find_server(str(mine), series=(2, 15)) == mine and fetched == []


def test_the_last_resort_is_an_older_server(tmp_path, archive, fetched, monkeypatch):
    archive.unlink()
    supply = {"Debian 13": lambda scratch, _: server(scratch, "2.10.27")}
    monkeypatch.setattr(nats_binary, "LAST_RESORT", supply)
    assert find_server() == cache_folder() / "nats-server-2.10.27"
    fetched.clear()
    assert find_server() == cache_folder() / "nats-server-2.10.27" and fetched == []


def test_a_server_of_the_stores_series_is_preferred(tmp_path):
    server(tmp_path / "first", "2.14.5")
    newer = server(tmp_path / "second", "2.15.0")
    assert find_server(series=(2, 15)) == newer


def test_a_server_that_cannot_open_the_store_puts_off_no_download(tmp_path, archive, monkeypatch):
    """The cache was cleared, and the machine was offline at the next start."""
    server(tmp_path / "sbin", "2.10.27")
    supply = {"Debian 13": lambda scratch, _: server(scratch, "2.10.27")}
    monkeypatch.setattr(nats_binary, "LAST_RESORT", supply)
    hidden = archive.rename(tmp_path / "hidden")
    find_server()  # For another home, which it can serve.
    with pytest.raises(HolonError, match=r"needs nats-server 2\.14 "):
        find_server(series=(2, 14))
    hidden.rename(archive)
    assert find_server(series=(2, 14)) == cache_folder() / "nats-server-2.14.5"


@pytest.mark.skipif(not APT, reason="needs apt")
def test_the_mirror_comes_from_either_format_of_sources(tmp_path, monkeypatch):
    (tmp_path / "sources.list").write_text(
        "deb [arch=amd64] file:/vendor bookworm main\n"
        "# deb file:/disabled bookworm main\n"
        "deb file:/security bookworm-security main\n"
    )
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "main.sources").write_text(
        "Types: deb\nURIs: file:/debian\nSuites: bookworm bookworm-updates\nComponents: main\n"
    )
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{tmp_path}/sources.list";\n'
        f'Dir::Etc::sourceparts "{tmp_path}/parts";\n'
        f'Dir::Cache "{tmp_path}";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("PATH", os.path.dirname(APT))
    assert suppliers.debian_mirrors() == ["file:/debian/", "file:/vendor/"]
