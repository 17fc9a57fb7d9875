"""Reaching Holon from elsewhere: by a proxy's name, on the LAN, and over TLS."""

import socket
import subprocess

import httpx
import pytest

from holon.domain.records import HolonError
from holon_bus.local.config_files import set_setting, unset_setting
from holon_gateways.daemon.options import DaemonOptions


def certificate(folder, name):
    """Self-signed, and for `localhost` alone, so not for the address that local commands use."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    made = ["-x509", "-nodes", "-newkey", "rsa:2048", "-out", cert, "-keyout", key]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(["openssl", "req", *made, *names], check=True, capture_output=True)
    return cert, key


async def test_the_public_url_is_our_host_and_origin(shared, api):
    async def status(host, origin=None):
        headers = {"Host": host} | ({"Origin": origin} if origin else {})
        return (await api.send("GET A/status", headers=headers)).status_code

    assert await status("holon.example") == 403
    set_setting(shared.home, "public_url", "https://Holon.example/team")
    try:
        for host in ("holon.example", "holon.example:443", "127.0.0.1:7878"):
            assert await status(host) == await status(host, "https://holon.example") == 200
        others = ("http://holon.example", "https://holon.example:8443", "http://localhost", "null")
        assert {await status("holon.example", origin) for origin in others} == {403}
        assert await status("a.holon.example") == await status("") == 403
    finally:
        unset_setting(shared.home, "public_url")
    assert await status("holon.example") == 403


@pytest.mark.long
@pytest.mark.needs("openssl")
def test_tls_serves_local_commands_and_those_who_trust_it(unstarted):
    holon, (cert, key) = unstarted, certificate(unstarted.work, "ours")
    holon.env["HOLON_CALLBACK_BASE_URL"] = "https://hooks.example/"
    flags = ["--access", "lan", "--host", "127.0.0.1", "--tls-cert", cert.name, "--tls-key", key]
    url = holon.json("daemon", "start", "--port", 0, *flags)["url"]
    assert url.startswith("https://127.0.0.1:")
    assert "already running" in holon.cli("daemon", "start").stderr
    added = holon.json("source", "add", "hub", "--kind", "github")
    assert added["url"] == "https://hooks.example/api/hooks/hub"

    named = url.replace("127.0.0.1", "localhost")
    remote = ["agent", "list", "--token", holon.token, "--connect"]
    assert "--ca-file" in holon.cli(*remote, named, check=False).stderr
    assert "not trusted" in holon.cli(*remote, url, "--ca-file", cert, check=False).stderr
    assert holon.cli(*remote, named, "--ca-file", key, check=False).returncode == 2
    assert "main" in holon.cli(*remote, named, env={"HOLON_CA_FILE": str(cert)}).stdout

    with httpx.Client(verify=False, trust_env=False) as http:
        hosts = (socket.gethostname(), "a.example")
        replies = [http.get(f"{url}/healthz", headers={"Host": host}) for host in hosts]
    assert [reply.status_code for reply in replies] == [200, 403]


@pytest.mark.needs("openssl")
def test_a_certificate_that_cannot_be_served_is_refused_beforehand(tmp_path):
    (cert, key), (_, other) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    locked, both = tmp_path / "locked.key", tmp_path / "both.pem"
    encrypt = ["pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:hush"]
    subprocess.run(["openssl", *encrypt], check=True)
    for files, named in [
        ((cert, other), "not this certificate's"),
        ((cert, None), "PEM"),
        ((key, cert), "PEM"),
        ((cert, locked), "encrypted"),
        ((cert, both), "No such file"),
        ((None, key), "needs --tls-cert"),
    ]:
        with pytest.raises(HolonError, match=named):
            DaemonOptions(tls_cert=files[0], tls_key=files[1]).completed()
    both.write_text(key.read_text() + cert.read_text())
    assert DaemonOptions(tls_cert=both).completed().url == "https://127.0.0.1:7878"
