"""Makes this process find another sandbox than the machine's best."""

import functools
import shutil
import sys
from pathlib import Path

import pytest

from holon_workers.host.sandbox import bubblewrap, command_wrapper, landlock

BUBBLEWRAP = pytest.param("bubblewrap", marks=pytest.mark.needs("bubblewrap"))
ONLY_BUBBLEWRAP = pytest.mark.parametrize("sandbox", [BUBBLEWRAP], indirect=True)
HIDDEN = {"bubblewrap": "No such file", "landlock": "Permission denied"}
"""What a command is told of a hidden file."""
BASH = shutil.which("bash")
IN_A_CONTAINER = [sys.executable, str(Path(__file__).with_name("container_profile.py"))]
"""What starts a program with namespaces closed, as Docker's defaults close them."""


def use_landlock(monkeypatch, version=None):
    """With a `version`, it uses no more of Landlock than a kernel of that version has."""
    monkeypatch.setattr(bubblewrap, "program", lambda: None)
    if version is not None:
        older = min(version, landlock.version())
        monkeypatch.setattr(landlock, "version", lambda: older)
    monkeypatch.setattr(command_wrapper, "choose_backend", _chosen_under(version))


def use_none(monkeypatch):
    use_landlock(monkeypatch, version=0)


@functools.cache
def _chosen_under(version):
    """Each is proved once in a run."""
    return functools.cache(_CHOOSE)


_CHOOSE = command_wrapper.choose_backend.__wrapped__
