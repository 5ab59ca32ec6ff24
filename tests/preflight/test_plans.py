"""The one hook through which plans meet preflight, and the devices that a cluster's plan gives it."""

from types import SimpleNamespace

import pytest

from gpufleet.hardware.table import by_name
from gpufleet.model.plan import Outcome, Plan, Step
from gpufleet.plan.cluster.devices import on_cluster
from gpufleet.rollout.driver import Proposal
from gpufleet.rollout.preflight import propose
from tests.plan.cluster import world

MI300X = {"amd.com/gpu.device-id": "74a1"}
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-NVL"}
BROKEN = {"args": {"swap-space": 4}}


@pytest.mark.parametrize(
    ("nodes", "gibibytes"),
    [
        ([{}], 192),
        ([{"resource": "amd.com/cpx_nps4"}], 24),
        ([{"labels": MI300X | {"amd.com/gpu.compute-memory-partition": "dpx_nps2"}}], 96),
        ([{"labels": MI300X | {"amd.com/gpu.vram": "24G"}}], 24),
        ([{"labels": MI300X | {"amd.com/gpu.vram": "24G"}}, {}], 192),
        ([{"labels": H100 | {"nvidia.com/gpu.memory": "96256"}, "resource": "nvidia.com/gpu"}], 94),
        ([{"labels": H100, "resource": "nvidia.com/mig-3g.40gb"}], 40),
    ],
)
def test_a_clusters_devices_are_read_from_resources_and_labels(nodes, gibibytes):
    goal = world.goal(world.wanted())
    snapshot = world.snapshot([world.node(f"n{index}", **each) for index, each in enumerate(nodes)])
    (device,) = on_cluster(goal, snapshot, world.plan(goal, snapshot))["chat"].values()
    assert device.vram_mib == 1024 * gibibytes


def vetted(action="create", replay=False, **options):
    launch = world.goal(world.wanted(profile=BROKEN)).deployments[0].launch_on(by_name("mi300x"))
    wanted = world.wanted(profile=BROKEN) | ({"replay": {"mi300x": launch}} if replay else {})
    plan = Plan(pool="pool", steps=(Step(action=action, subject="chat-0", deployment="chat"),))
    proposal = Proposal(plan, lambda _: Outcome(), {"chat": {"mi300x": launch}})
    return propose(SimpleNamespace(propose=lambda _: proposal), world.goal(wanted, **options)).plan


def test_an_error_blocks_a_start_and_only_warns_of_what_already_runs(home):
    assert ["[flag-removed]" in each for each in vetted().blockers] == [True]
    repair = vetted("restart")
    assert (repair.blockers, ["[flag-removed]" in each for each in repair.warnings]) == ((), [True])


@pytest.mark.parametrize("options", [{"destroy": []}, {"drain": "n1"}, {"rollback": ""}, {"replay": True}])
def test_removing_draining_and_going_back_are_never_checked(home, options):
    assert vetted(**options).findings == ()
