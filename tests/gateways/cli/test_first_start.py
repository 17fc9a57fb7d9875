"""A bare `holon`, and what it finds on a new machine."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from holon_bus.local import model_providers
from holon_bus.local.config_files import load_profiles, load_settings
from holon_bus.local.home import Home
from holon_bus.local.model_providers import known_models
from holon_gateways.admin.model_setup import SUGGESTED, find_providers, ollama_models
from holon_gateways.cli.commands.system import open_tui
from holon_gateways.daemon import control
from support.scripted_model import ScriptedModel
from support.system import System


def test_a_bare_holon_with_no_terminal_prints_the_steps_and_starts_nothing(tmp_path):
    system = System(tmp_path)
    said = system.cli().stdout
    assert "holon config set model.default" in said and "holon daemon start" in said
    assert not control.status(system.home).running


@pytest.mark.long
def test_a_bare_holon_sets_up_an_empty_home_and_gets_a_reply(tmp_path, terminal):
    with ScriptedModel() as model, System(tmp_path) as system:
        system.env |= {"DEEPSEEK_API_KEY": "sk-found", "DEEPSEEK_BASE_URL": model.url}
        subprocess.run(["git", "init", "-q", system.work], check=True)
        system.env["PIP_INDEX_URL"] = "http://127.0.0.1:9/simple"
        user = terminal(system)
        user.reply("Use (a number", "")
        user.reply("Model (a number", "")
        user.reply("Save it in", "")
        user.reply("without asking?", "n")
        user.reply("work in it?", "")
        user.wait_for("hand it work")
        user.type("Hello\r")
        user.wait_for("OK.")
        user.type("\x11")
        assert user.finish() == 0
        assert f"In a browser: {system.url}".encode() in user.screen
        assert b"sk-found" not in user.screen
        assert load_profiles(system.home)["deepseek"].material == "sk-found"
        assert load_settings(system.home).model.default == "deepseek/deepseek-v4-pro"
        assert system.json("agent", "status")["active_workspace"] == str(system.work)


@pytest.mark.parametrize(("package", "offered"), [("holon", False), (".venv/lib/holon", True)])
def test_holons_own_checkout_is_not_offered_as_a_workspace(tmp_path, monkeypatch, package, offered):
    subprocess.run(["git", "init", "-q", tmp_path / "clone"], check=True)
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setattr("holon.__file__", str(tmp_path / "clone" / package / "__init__.py"))
    monkeypatch.setattr("typer.confirm", lambda *_, **__: True)
    assert open_tui._offer_repository(Mock(), Home(tmp_path / "home")) == offered


@pytest.fixture
def ollama():
    class Tags(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.send_response(200 if self.path == "/api/tags" else 404)
            self.end_headers()
            self.wfile.write(server.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Tags) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_discovery_finds_keys_a_codex_login_and_ollama(tmp_path, monkeypatch, ollama):
    (tmp_path / "auth.json").write_text('{"tokens": {"access_token": "t"}}')
    ollama.body = json.dumps({"models": [{"name": "qwen3:8b"}, {"name": "nomic-embed"}]}).encode()
    environment = {"CODEX_HOME": str(tmp_path), "OLLAMA_HOST": f":{ollama.server_port}"}
    monkeypatch.setattr("os.environ", environment | {"QWEN_API_KEY": "k"})
    home = Home(tmp_path / "holon")
    found = [find.provider_id for find in find_providers(home)]
    assert found == ["openai-codex", "dashscope", "ollama"]
    assert ollama_models(home) == ["qwen3:8b"]
    for ollama.body in (b"<html>", b"[]", b'{"models": null}', b'{"models": [1]}'):
        assert ollama_models(home) == []


def test_the_suggested_models_are_known():
    for provider, model in SUGGESTED.items():
        assert f"{provider}/{model}" in known_models(model_providers.built_in(provider))
