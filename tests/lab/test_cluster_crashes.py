"""A rollout is killed after each of its writes, and the next run converges.

Each write gets a pool of its own, so that they can run side by side. A pool has two GPUs under a resource
name of its own, and its two replicas take both: the scheduler would leave a third pod waiting.
"""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from gpufleet.cli.common import load, select
from gpufleet.rollout.driver import open_driver
from gpufleet.targets.cluster.client import Client
from tests.lab.cluster_fleet import QUICK_GATES, Events, Fleet
from tests.rollout.cluster.simulation import Killed, killed_after

CHANGES = {"good": {"engine": {"image": "localhost/standin:2"}}, "bad": {"env": {"STANDIN_NONSENSE": 1}}}


def run(goal, last_write=math.inf):
    """Returns how many writes it made."""
    driver = open_driver(goal.pool)
    writes = killed_after(driver.client, last_write)
    with contextlib.suppress(Killed):
        driver.propose(goal).carry_out(Events())
    return len(writes)


def let_the_lock_expire(goal):
    """Its holder is this very process, so to the next run it looks like one on another machine."""
    client = Client(goal.pool.kubernetes)
    if lease := client.get("Lease", f"gpufleet-{goal.pool.name}"):
        client.update(lease | {"spec": lease["spec"] | {"renewTime": "2000-01-01T00:00:00.000000Z"}})


def found_in(fleet, pools):
    items = fleet.get("deployments,pods", "--selector=gpufleet/pool")["items"]
    found = {pool: [] for pool in pools}
    for item in items:
        labels, annotations = item["metadata"]["labels"], item["metadata"].get("annotations", {})
        facts = (labels.get(f"gpufleet/{key}") for key in ("track", "revision", "traffic"))
        found[labels["gpufleet/pool"]].append((item["kind"], *facts, annotations.get("gpufleet/full-count")))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "writes"),
    [
        pytest.param("good", range(11, 15, 3), id="good-some"),
        pytest.param("good", range(1, 21), id="good-each"),
        pytest.param("bad", range(1, 14), id="bad-each"),
    ],
)
def test_the_next_run_converges_after_a_kill(cluster, namespace, tmp_path, monkeypatch, change, writes):
    monkeypatch.setattr("gpufleet.plan.cluster.template.UNROUTE_SECONDS", 0)  # there are no users
    monkeypatch.setattr("gpufleet.rollout.cluster.watching.POLL_SECONDS", max(0.5, len(writes) / 10))
    fleet, kills = Fleet(cluster, namespace, tmp_path), {f"p{write}": write for write in writes}
    resources = {pool: f"nvidia.com/mig-1g.{write}gb" for pool, write in kills.items()}
    cluster.set_node({"nvidia.com/gpu.product": "NVIDIA-H200"}, dict.fromkeys(resources.values(), 2))
    for pool, resource in resources.items():
        deployment = {"extends": "chat", "pool": pool, "replicas": 2}
        fleet.edit(
            pool, pool={"extends": "chat", "kubernetes": {"gpuResource": resource}}, deployment=deployment
        )

    def goals(**options):
        return [
            replace(goal, offline=True, **options)
            for goal in select(load([str(fleet.path)]), None, list(kills))
        ]

    def kill_and_go_on(goal):
        made = run(goal, kills[goal.pool.name])
        let_the_lock_expire(goal)
        run(replace(goal, unattended=True))
        return made

    with ThreadPoolExecutor(len(kills)) as threads:
        list(threads.map(run, goals()))
        fleet.edit(profile=CHANGES[change], deployment={"rollout": {"gates": QUICK_GATES}})
        made = list(threads.map(kill_and_go_on, goals()))
    assert (made == list(writes)) == (writes.step > 1), "the range must reach past the last write"

    found = found_in(fleet, kills)
    for goal in goals(unattended=True):
        driver, pool = open_driver(goal.pool), goal.pool.name
        record = driver.status([]).record.deployments[pool]
        good = record.last_good.revision
        assert (pool, [each.verdict for each in record.history]) == (
            pool,
            ["good", "good" if change == "good" else "failed"],
        )
        expected = [
            ("Deployment", "stable", good, None, None),
            *[("Pod", "stable", good, "enabled", None)] * 2,
        ]
        assert (pool, found[pool], driver.propose(goal).plan.steps) == (pool, expected, ())
