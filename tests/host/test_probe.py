import pytest

from gpufleet.host.probe import probe
from tests import standin


@pytest.mark.parametrize(
    ("flags", "settings", "asked", "state", "reason"),
    [
        ((), {}, {}, "ready", "generated a token"),
        (("--runner", "pooling"), {}, {}, "ready", "embedded a text"),
        ((), {"api_key": "key"}, {"api_key": "key"}, "ready", "generated a token"),
        ((), {"api_key": "key"}, {}, "failed", "it refuses the API key"),
        ((), {}, {"model": "other"}, "failed", f"it serves {standin.MODEL}, not other"),
        ((), {"hang": True}, {"timeout": 1}, "hung", "made no token in 1 s"),
    ],
)
def test_an_engine_is_judged_by_what_it_makes(flags, settings, asked, state, reason):
    with standin.serve(*flags, **settings) as engine:
        assert probe(engine.url, **{"model": standin.MODEL, "api_key": None, "timeout": 20, **asked}) == (
            state,
            reason,
        )


def test_a_closed_port_is_down():
    assert probe(f"http://127.0.0.1:{standin.free_port()}", "m", None, 5).state == "down"
