"""What an agent is told after a restore."""

import pytest

from holon.domain.messages import RUNTIME
from holon.engine import inputs
from support.desk import Desk, call


@pytest.mark.parametrize(
    ("workspace", "is_told"), [("/old/clones/main/acme/api", True), ("/src/api", False)]
)
def test_an_agent_with_a_clone_is_told_how_to_get_it_back(workspace, is_told):
    desk = Desk()
    desk.send(inputs.UseWorkspace(path=workspace))
    item = desk.open_item("Review", call("WaitFor", wake="operator_input", reason="Go on?"))
    desk.send(inputs.Restored(cut_at=desk.now, old_home="/old", new_home="/new"), RUNTIME)
    assert ("GitClone" in desk.unread(item)[-1]) == is_told
