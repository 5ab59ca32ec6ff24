import contextlib

import pytest
from msgspec.structs import replace

from gpufleet.gates.contender import Contender
from gpufleet.gates.examination import Examination
from gpufleet.hardware.table import by_name
from gpufleet.load.server import Server
from tests import standin
from tests.documents import deployment, document, goal_of, pool, profile
from tests.standin.engine import DEFAULTS


def contender(engine, **fields):
    return Contender(server=Server(url=engine.url, name=f"port {engine.port}"), **fields)


@pytest.fixture
def examination(tmp_path):
    def make(gates, old_model="org/model", load_test=None):
        documents = [profile(), pool(local={}, hardware="cpu"), deployment(rollout={"gates": gates})]
        documents += [document("LoadTest", "load", **load_test)] if load_test else []
        (wanted,) = goal_of(tmp_path, *documents).deployments
        launch = wanted.launch_on(by_name("cpu"))
        old = old_model and replace(launch, model=old_model)
        return Examination(wanted, old, launch, lambda _: None)

    return make


@pytest.fixture(scope="module")
def engines():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(standin.serve("--max-model-len", "32768")) for _ in range(2)]


@pytest.fixture
def pair(engines):
    """An old and a new stand-in with no fault."""
    for engine in engines:
        engine.fault(**DEFAULTS)
    return engines
