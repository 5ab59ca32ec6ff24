"""What a host finds by itself, with no controller."""

import sys

from gpufleet.engine.failures import explain_exit
from tests import standin
from tests.running import eventually, launch_of

LOCK = "/root/.aiter/build/lock_module_rmsnorm"
WAITING = f"[aiter] waiting for baton release at {LOCK}"


def test_the_launcher_replaces_a_hung_engine(gpufleet):
    gpufleet.apply(*gpufleet.fleet(env={"GPUFLEET_HANG_SECONDS": 3}))
    replica = gpufleet.replicas()["chat-0"]
    frozen = launch_of(replica)["pid"]
    standin.call(f"{replica['url']}/standin/fault", {"hang": True})
    eventually(lambda: launch_of(replica)["pid"] != frozen)
    assert "the engine made no token in 3 s, and was killed" in gpufleet("logs")


def test_a_start_that_stalls_on_a_compile_lock_names_it(gpufleet):
    script = f"import time\nfor _ in range(300): print({WAITING!r}); time.sleep(0.2)"
    model, *rest = gpufleet.fleet()
    model["spec"] |= {"startTimeout": "2s", "engine": {"command": [sys.executable, "-c", script]}}
    assert f"after 2 s: it waits for the compile lock {LOCK};" in gpufleet.apply(model, *rest, code=1)


def test_a_lock_is_not_blamed_for_a_later_error():
    assert explain_exit("it exited", [WAITING, "ValueError: no room"]) == "it exited: ValueError: no room"
