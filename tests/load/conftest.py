import contextlib

import pytest

from tests import standin
from tests.standin.engine import DEFAULTS


@pytest.fixture(scope="session")
def shared_engine():
    with standin.serve() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """A stand-in with its default settings. Its counters carry over from other tests."""
    shared_engine.fault(**DEFAULTS)
    return shared_engine


@pytest.fixture
def new_engine():
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **settings: stack.enter_context(standin.serve(*flags, **settings))
