"""A run of pytest on a machine that lacks a program."""

import os
import subprocess
import sys

import pytest

from release.regenerate import ROOT

TESTS = """
import pytest

@pytest.mark.needs("chromium")
def test_page(): pass

def test_rule(): pass
"""


@pytest.mark.parametrize(
    ("strict", "status", "verdict"), [("", 0, "1 skipped"), ("1", 1, "1 error")]
)
def test_a_test_is_skipped_by_name_unless_the_run_is_strict(tmp_path, strict, status, verdict):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = needs\n")
    env = {"HOLON_TEST_STRICT": strict, "HOLON_TEST_BROWSER": str(tmp_path / "absent")}
    env |= {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "support.needs", "--color=no"],
        cwd=tmp_path,
        env=os.environ | env | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    for part in (f"1 passed, {verdict}", "test_some.py::test_page", "HOLON_TEST_BROWSER"):
        assert part in done.stdout
