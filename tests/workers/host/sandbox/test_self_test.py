"""The proof at start: a sandbox that does not hold is not trusted, and the state says what is."""

import sys

import pytest

from holon_workers.host.sandbox import bubblewrap, command_wrapper
from support.library import write

ESCAPES = ("read a hidden file", "change a guarded", "connect", "environment", "end another")


@pytest.fixture(autouse=True)
def unproved(monkeypatch):
    monkeypatch.setattr(
        command_wrapper, "choose_backend", command_wrapper.choose_backend.__wrapped__
    )


def test_every_way_out_is_noticed_where_nothing_confines():
    fault = command_wrapper.find_fault(lambda stack, bounds, command: (command, ()), strict=True)
    assert [escape for escape in ESCAPES if escape not in fault] == []


def test_a_sandbox_that_runs_nothing_does_not_pass():
    assert command_wrapper.find_fault(
        lambda stack, bounds, command: (["/bin/true"], ()), strict=True
    )


@pytest.mark.needs("bubblewrap")
def test_bubblewrap_comes_first():
    assert command_wrapper.choose_backend(True) == command_wrapper.BackendChoice(bubblewrap, "")


@pytest.mark.needs("bubblewrap")
def test_a_bubblewrap_that_confines_nothing_gives_way_to_landlock(tmp_path, monkeypatch):
    script = "import os, sys\nrest = sys.argv[sys.argv.index('--', 1) + 1 :]\n"
    script += "rest = rest[len(rest) - rest[::-1].index('--') :] if '--' in rest else rest\n"
    write(program := tmp_path / "bwrap", f"#!{sys.executable}\n{script}os.execv(rest[0], rest)")
    program.chmod(0o755)
    maker = bubblewrap.unshare_command()
    monkeypatch.setattr(bubblewrap, "unshare_command", lambda: maker)
    monkeypatch.setattr(bubblewrap, "program", lambda: str(program))
    state = command_wrapper.state()
    assert (state.tool, state.guarded, state.strict) == ("Landlock", True, True)
    assert "read a hidden file" in state.detail


def test_bubblewrap_is_not_trusted_without_a_network_namespace(monkeypatch):
    monkeypatch.setattr(bubblewrap, "unshare_command", lambda: ["/bin/false"])
    assert command_wrapper.choose_backend(True).tool.NAME == "Landlock"


def test_the_advice_fits_the_machine(tmp_path, monkeypatch):
    mark, setting = tmp_path / "container", tmp_path / "setting"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(command_wrapper, "CONTAINER_MARKS", (mark,))
    monkeypatch.setattr(command_wrapper, "APPARMOR_SETTING", setting)
    assert command_wrapper.setup_advice() == bubblewrap.ADVICE
    write(setting, "1\n")
    assert (
        "apparmor_parser" in command_wrapper.setup_advice()
        and "bwrap" in command_wrapper.setup_advice()
    )
    mark.touch()
    assert "seccomp=unconfined" in command_wrapper.setup_advice()
