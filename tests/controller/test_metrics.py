"""The metrics, and the files that name them."""

import re
from pathlib import Path

import pytest

from gpufleet.controller.catalogue import CATALOGUE, Page
from gpufleet.controller.documents import Desired
from gpufleet.controller.metrics import write_pool
from gpufleet.controller.pool import PoolState
from gpufleet.controller.sensors import Sensors
from gpufleet.controller.settings import Settings
from gpufleet.load import exposition
from gpufleet.targets.hosts import ansible
from tests import fake_amdgpu
from tests.cli.conftest import DirectTransport
from tests.documents import deployment, goal_of, pool, profile

CHECKOUT = Path(__file__).parents[2]
BENCH = [*exposition._GAUGES, "failures", *(f"{name}_seconds" for name in exposition._LATENCIES)]
EVERY = {*CATALOGUE, *(f"bench_{name}" for name in BENCH)}


def named_in(file):
    return {x.removesuffix("_bucket") for x in re.findall(r"gpufleet_(\w+)", (CHECKOUT / file).read_text())}


def test_the_docs_list_every_metric_and_no_other():
    assert named_in("docs/metrics.md") == EVERY


@pytest.mark.parametrize("file", ["alerts.yml", "dashboard.json"])
def test_rules_and_panels_use_only_metrics_that_exist(file):
    assert set() < named_in(f"manifests/monitoring/{file}") <= EVERY


def test_a_gpu_that_is_gone_after_a_reboot_is_missing_and_has_no_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(ansible, "AnsibleTransport", DirectTransport)
    goal = goal_of(tmp_path, profile(), pool(local={"supervisor": "supervisord"}), deployment())
    times = {"interval": 15, "timeout": 30, "reconcile_interval": 300, "restart_after": 60}
    state = PoolState(Desired(goal, {}), Settings(listen=("", 0), restart_budget=5, **times), lambda: True)
    sensors, host = Sensors(state), fake_amdgpu.mi300x(2)
    stays, goes = (gpu.pci for gpu in host.gpus)

    def read(boot):
        root = fake_amdgpu.dump(host, tmp_path / boot)
        (root / "proc/sys/kernel/random/boot_id").write_text(boot)
        monkeypatch.setattr(DirectTransport, "root", str(root))
        state.reconcile_at = 300
        sensors.step()
        write_pool(page := Page(), state)
        return {(x.name, x.labels.get("gpu")): x.value for family in page.collect() for x in family.samples}

    before = read("first")
    assert (before["gpufleet_gpu_missing", goes], before["gpufleet_gpu_clock_hertz", goes]) == (0, 132e6)
    assert ("gpufleet_deployment_replicas_ready", None) not in before  # the pool has not been asked
    assert state.reconcile_at == 300
    host = fake_amdgpu.mi300x(1)
    after = read("second")
    assert {name: value for (name, gpu), value in after.items() if gpu == goes} == {"gpufleet_gpu_missing": 1}
    assert (after["gpufleet_gpu_power_watts", stays], state.reconcile_at) == (150, 0)
