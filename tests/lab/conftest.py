"""The lab's fixtures; docs/lab.md describes them."""

import contextlib
import os
import secrets
from types import SimpleNamespace

import pytest

from tests.lab.rig.cache import BOX_VARIABLE
from tests.lab.rig.cluster import running_cluster
from tests.lab.rig.guest import running_guest
from tests.lab.rig.hosts import running_hosts
from tests.lab.rig.images import standin_image
from tests.lab.rig.registry import Registry
from tests.lab.rig.seal import BOX_ADDRESS, SCRATCH


@pytest.fixture(scope="session", autouse=True)
def _inside_the_box():
    if BOX_VARIABLE not in os.environ:
        pytest.exit("lab tests run in a sealed box: python -m tests.lab [pytest arguments]", returncode=4)


@pytest.fixture(scope="session")
def box_address():
    """Where hosts and pods reach a server that a test starts."""
    return BOX_ADDRESS


def _host_factory():
    with contextlib.ExitStack() as running:
        yield lambda count=1, **options: running.enter_context(running_hosts(count, **options))


@pytest.fixture
def start_hosts():
    """`start_hosts(count, ...)`, with the options of `running_hosts`. The hosts last for one test."""
    yield from _host_factory()


@pytest.fixture(scope="module")
def start_module_hosts():
    """As `start_hosts`, for hosts that a module's tests share."""
    yield from _host_factory()


@pytest.fixture(scope="session")
def images():
    return SimpleNamespace(standin1=standin_image(SCRATCH, "1"), standin2=standin_image(SCRATCH, "2"))


@pytest.fixture(scope="session")
def registry(images):
    """A registry that starts with `standin:1` and `standin:2`."""
    with contextlib.closing(Registry()) as server:
        server.publish("standin:1", images.standin1)
        server.publish("standin:2", images.standin2)
        yield server


@pytest.fixture(scope="session")
def cluster(images):
    with running_cluster([images.standin1, images.standin2]) as running:
        yield running


@pytest.fixture
def namespace(cluster):
    """A new namespace. After the test its pods are gone, and the nodes are as the cluster started."""
    name = f"test-{secrets.token_hex(3)}"
    cluster.create_namespace(name)
    yield name
    cluster.start_api_server()
    # A namespace that is being deleted takes no new pods, so those that are forced out stay out.
    cluster.kubectl("delete", "namespace", name, "--wait=false")
    cluster.kubectl("delete", "pods", "--all", "--namespace", name, "--force", "--grace-period=0")
    cluster.reset_nodes()


@pytest.fixture
def guests():
    """A fleet of one qemu guest, for slow tests."""
    with running_guest() as fleet:
        yield fleet
