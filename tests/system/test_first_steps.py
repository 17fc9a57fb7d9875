"""The commands with which a user of the original Holon starts, typed into a shell."""

import json
import subprocess
import sys

import pytest

from support import provider_wires as wires
from support.system import System

STEPS = r"""
printf '%s' "$DEEPSEEK_API_KEY" | holon config credentials set --kind api_key --stdin deepseek
holon config providers set deepseek --credential-source credential_profile \
  --credential-kind api_key --credential-profile deepseek
holon config set model.default "deepseek/deepseek-v4-pro"
holon config set model.default "openai-codex/gpt-5.5"
holon config doctor
holon daemon start --port 0
holon daemon status
holon agent create builder --template holon-developer
holon agent list
"""


def answering(wire):
    return wires.Wire(lambda body: wire(body | {"answered": "content of a"}))


@pytest.mark.long
def test_the_first_steps_lead_to_a_working_agent_with_either_provider(tmp_path):
    with answering(wires.chat) as deepseek, answering(wires.codex) as codex, System(tmp_path) as s:
        (s.user_home / ".codex").mkdir()
        login = {"tokens": {"access_token": "codex-login", "account_id": "account"}}
        (s.user_home / ".codex" / "auth.json").write_text(json.dumps(login))
        s.env |= {"DEEPSEEK_BASE_URL": deepseek.url, "OPENAI_CODEX_BASE_URL": codex.url}
        typed = {
            "DEEPSEEK_API_KEY": "sk-deepseek-0123456789",
            "PYTHON": sys.executable,
        }
        script = 'holon() { "$PYTHON" -m holon_gateways.cli "$@"; }' + STEPS
        done = subprocess.run(
            ["sh", "-ec", script], env=s.env | typed, capture_output=True, text=True, timeout=150
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "builder" in done.stdout.splitlines()[-2] and "sk-deepseek" not in done.stdout
        assert codex.calls[0].headers["authorization"] == "Bearer codex-login"

        model = {"HOLON_MODEL": "deepseek/deepseek-v4-pro"}
        assert s.json("run", "Hi", "--agent", "builder", env=model)["final_text"] == "Both read."
        assert deepseek.calls[0].headers["authorization"] == "Bearer sk-deepseek-0123456789"
