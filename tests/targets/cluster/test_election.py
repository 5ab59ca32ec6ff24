"""Two copies never both lead, whatever the order of their calls and failures."""

import contextlib
import copy

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.model.errors import TransientError
from gpufleet.targets.cluster.client import ApiError
from gpufleet.targets.cluster.election import Election


class Server:
    """Holds one Lease, and refuses a write that is based on an older one."""

    def __init__(self):
        self.lease, self.now, self.fault, self.before_write = None, 0, None, lambda: None

    def get(self, kind, name):
        if self.fault == "down":
            raise TransientError("no answer")
        return copy.deepcopy(self.lease)

    def update(self, lease):
        self.before_write()
        version = self.lease and self.lease["metadata"]["resourceVersion"]
        if lease["metadata"].get("resourceVersion") != version:
            raise ApiError("conflict", 409)
        self.lease = lease | {"metadata": {"resourceVersion": (version or 0) + 1}}
        if self.fault == "reply lost":
            raise TransientError("no answer")
        return copy.deepcopy(self.lease)

    create = update


def copies(server):
    return [Election(server, "lease", "same-name", lambda: server.now) for _ in range(2)]


TURNS = st.tuples(
    st.integers(0, 1), st.integers(0, 12), st.sampled_from([None, None, "down", "reply lost", "race"])
)


@given(st.lists(TURNS, max_size=30))
def test_at_most_one_leads(turns):
    server = Server()
    both = copies(server)

    def overtake(other):
        server.before_write = lambda: None
        other.campaign()

    for who, seconds, server.fault in turns:
        server.now += seconds
        other = both[1 - who]
        server.before_write = (
            (lambda other=other: overtake(other)) if server.fault == "race" else lambda: None
        )
        with contextlib.suppress(TransientError):
            both[who].campaign()
        assert not all(each.leads for each in both)


def test_a_silent_leader_is_waited_out_and_one_that_resigns_is_not():
    server = Server()
    first, second = copies(server)
    first.campaign()
    leading = []
    for server.now in (1, 11, 17):
        second.campaign()
        leading.append((first.leads, second.leads))
    assert leading == [(True, False), (False, False), (False, True)]
    second.resign()
    first.campaign()
    assert (first.leads, second.leads) == (True, False)
