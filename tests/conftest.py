import contextlib
import hashlib
import socket

import pytest

# So that an assertion that fails in a shared story shows its values.
pytest.register_assert_rewrite("support", "chaos")

from holon_bus.client import Client  # noqa: E402
from holon_gateways.daemon.options import DaemonOptions  # noqa: E402
from support.model_processes import AS_THE_PRODUCT, IN_ONE_PROCESS, SharedLauncher  # noqa: E402
from support.scripted_model import ScriptedModel, say  # noqa: E402
from support.system import System  # noqa: E402

pytest_plugins = ["support.needs"]


def pytest_configure(config):
    """Take the daemon's default port, so that a test that needs it fails always, not by chance."""
    taken, default = socket.socket(), DaemonOptions()
    config.add_cleanup(taken.close)
    with contextlib.suppress(OSError):  # Another process has it, which does as well.
        taken.bind((default.listen_host, default.port))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A daemon takes several seconds to start, so a test that has its own is a long one."""
    for item in items:
        if "unstarted" in item.fixturenames:
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def launcher():
    """Gives all tests the same model process."""
    with SharedLauncher(IN_ONE_PROCESS) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def launcher_of_new_processes():
    """For tests that kill a model process, or need one that has made no connection yet."""
    with SharedLauncher(AS_THE_PRODUCT) as launcher:
        yield launcher


@pytest.fixture
def unstarted(tmp_path):
    """A home with a scripted model, whose daemon is not running yet."""
    with ScriptedModel() as model, System(tmp_path, model) as system:
        yield system


@pytest.fixture
def holon(unstarted):
    """A daemon of the test's own, for tests that kill or reconfigure it."""
    return unstarted.start()


@pytest.fixture(scope="session")
def _one_daemon(tmp_path_factory):
    with ScriptedModel() as model, System(tmp_path_factory.mktemp("shared"), model) as system:
        yield system.start()


@pytest.fixture
def shared(_one_daemon):
    """A daemon that other tests use before and after: keep to the `agent` fixture's agent."""
    model = _one_daemon.model
    model.script = lambda request: say("OK.")
    model.requests.clear()
    yield _one_daemon
    errors, model.errors = model.errors, []
    if errors:
        raise errors[0]


@pytest.fixture
def system(request):
    """Whichever of `holon` and `shared` the test uses."""
    return request.getfixturevalue("holon" if "holon" in request.fixturenames else "shared")


@pytest.fixture
async def client(system):
    async with Client.connect(system.bus_url) as connected:
        yield connected


@pytest.fixture
async def agent(client, request):
    """The id of a new agent, which is stopped afterwards so that it calls no later test's model."""
    name = "t" + hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:8]
    await client.agents.create(name)
    yield name
    if any(view.identity.agent_id == name for view in await client.agents.list()):
        await client.agents.control(name, "stop")
