"""Offering the hosts that the real pip, uv and npm report."""

import os
import shutil
import socket
import sysconfig

import pytest

from holon_bus.local import package_indexes
from holon_bus.local.config_files import load_settings
from holon_bus.local.package_indexes import PackageIndex, offers
from support.library import write
from support.packages import WHEEL, point_tools_at, serve_packages
from support.site import Site


@pytest.fixture
def index():
    with Site() as site:
        yield site


@pytest.fixture
def files():
    with Site() as site:
        serve_packages(site)
        yield site


def entries(found, *allowed):
    return [offer.entry for offer in offers(found, allowed)]


def test_each_tool_reports_its_own_setting_and_never_a_login(tmp_path, monkeypatch):
    write(tmp_path / "pip.conf", "[global]\nindex-url = http://127.0.0.1:9/overridden\n")
    write(tmp_path / ".npmrc", "@acme:registry=http://127.0.0.1:5/\n")
    environment = {
        "PIP_CONFIG_FILE": tmp_path / "pip.conf",
        "PIP_INDEX_URL": "http://me:pass,word@127.0.0.1:1/simple",
        "PIP_EXTRA_INDEX_URL": "https://Extra.example/simple",
        "UV_DEFAULT_INDEX": "http://token@127.0.0.1:3/simple",
        "npm_config_registry": "http://127.0.0.1:4/",
        "npm_config_userconfig": tmp_path / ".npmrc",
        "GOPROXY": "off",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),  # pip, uv
    }
    for name in ("NPM_CONFIG_REGISTRY", "NPM_CONFIG_USERCONFIG", "UV_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("It was not allowed yet."))
    found = package_indexes.indexes()
    expected = {"127.0.0.1:1", "extra.example", "127.0.0.1:3"}
    expected |= {"127.0.0.1:4", "127.0.0.1:5"} if shutil.which("npm") else set()
    assert set(entries(found)) == expected
    assert "word" not in repr(found) and "token" not in repr(found)


def test_a_private_mirror_is_offered_with_its_port(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", ("10.1.2.3", 443))])
    found = [PackageIndex("pip", "https://nexus.example/simple")]
    assert entries(found) == ["nexus.example"]
    [offer] = offers(found, ["nexus.example"])
    assert offer.entry == "nexus.example:443" and "10.1.2.3" in offer.reason


@pytest.mark.parametrize("way", ["link", "redirect", "listing", "tarball"])
def test_an_index_is_asked_for_its_file_host_only_once_it_is_allowed(index, files, way):
    file = f"{files.url}/files/{WHEEL}"
    if way == "tarball":
        index.put("/simple/npm", {"versions": {"1": {"dist": {"tarball": file}}}})
    elif way == "listing":
        index.put("/simple/", '<a href="/">Home</a> <a href="greeting/">greeting</a>')
        index.put("/simple/greeting/", f'<a href="{file}#sha256=0">it</a>')
    else:
        link = index.put("/a.whl", status=302, Location=file) if way == "redirect" else file
        index.put("/simple/pip/", f'<a href="{link}">it</a>')
    found = [PackageIndex("npm" if way == "tarball" else "pip", f"{index.url}/simple")]
    assert entries(found) == [index.host] and not index.requests
    assert entries(found, index.host) == [files.host] and not files.requests
    assert entries(found, index.host, files.host) == []


@pytest.mark.parametrize(
    "link", ["http://*/a.whl", "http://[/a.whl", "file:///a.whl", "http://a:b/a.whl"]
)
def test_an_invalid_link_in_an_index_suggests_no_host(index, link):
    index.put("/pip/", f'<a href="{link}">it</a>')
    assert entries([PackageIndex("pip", index.url)], index.host) == []


@pytest.mark.long
def test_onboarding_adds_the_index_and_then_its_files(unstarted, terminal, index, files):
    index.put("/simple/pip/", f'<a href="{files.url}/files/{WHEEL}">it</a>')
    point_tools_at(unstarted.env, index)
    user = terminal(unstarted, "onboard")
    user.reply("Provider (a number", "scripted")
    user.reply("Model", "model")
    user.reply("without asking?", "y")
    user.wait_for(files.host)
    assert load_settings(unstarted.home).network.allow_hosts == (index.host,)
    user.type("y\n")
    assert user.finish() == 0
    assert load_settings(unstarted.home).network.allow_hosts == (index.host, files.host)
