"""A whole Holon on a machine that allows neither user namespaces nor Landlock."""

import struct

import pytest

from holon.engine.permissions import UNCONFINED_NOTE
from support.scripted_model import call, say
from support.waiting import eventually

pytestmark = pytest.mark.long

# A seccomp program that answers landlock_create_ruleset (444) with ENOSYS, as an old kernel does.
NO_LANDLOCK = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (0x06, 0, 0, 0x50026), (0x06, 0, 0, 0x7FFF0000)]


@pytest.mark.needs("bubblewrap")
async def test_a_command_waits_for_its_yes_and_an_operators_does_not(unstarted, tmp_path):
    holon, program = unstarted, tmp_path / "seccomp"
    program.write_bytes(b"".join(struct.pack("HBBI", *step) for step in NO_LANDLOCK))
    closed = "--unshare-user --uid 1000 --disable-userns --dev-bind / / --seccomp 9"
    holon.prefix = ["sh", "-c", f'exec bwrap {closed} "$@" 9<{program}', "sh"]
    append = call("ExecCommand", cmd="echo once >> runs")
    holon.model.script = lambda request: say("Done.") if request.calls else append
    holon.start()
    holon.prefix = []
    result = holon.json("run", "Append", "--agent", "main")
    assert result["final_status"] == "waiting" and not (holon.work / "runs").exists()
    assert "bubblewrap" in result["final_text"] and "off" in result["final_text"]
    assert holon.cli("approve", result["ask_id"], "--always", check=False).returncode == 1
    holon.cli("approve", result["ask_id"])
    await eventually(lambda: UNCONFINED_NOTE in holon.model.requests[-1].text)
    assert (holon.work / "runs").read_text() == "once\n"

    holon.cli("task", "run", "Mine", "--cmd", "true")
    await eventually(lambda: [task for task in holon.json("task", "list") if task["unconfined"]])
    assert holon.json("inbox") == []
