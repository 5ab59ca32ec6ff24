"""Undo and crash safety, on a simulated cluster that also checks that no bad revision ever gets traffic."""

import itertools

import pytest
from msgspec.structs import replace

from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import annotation, label, name_of
from gpufleet.targets.cluster.lease import LockLostError
from tests.plan.cluster import world
from tests.plan.cluster.world import node, wanted
from tests.rollout.cluster.simulation import DIES, VERDICT, Simulation

NEW_IMAGE = {"engine": {"image": "vllm/vllm-openai-rocm:v0.28.0"}}


def goal(profile=None, replicas=2, unattended=False, secrets=None):
    deployment = wanted(profile=profile, replicas=replicas, secrets=secrets or {})
    return world.goal(deployment, offline=True, unattended=unattended)


def with_env(**env):
    return {"env": env}


def verdicts(cluster):
    return [each.verdict for each in cluster.record(goal()).history]


def assert_runs_only_the_last_good(cluster, counts):
    record = cluster.record(goal())
    assert (cluster.counts(), record.is_unsettled) == (counts, False)
    assert not any(annotation(item, names.FULL_COUNT) for item in cluster.all("Deployment"))
    assert cluster.serving() == cluster.all("Pod")
    revisions = [label(pod, names.REVISION) for pod in cluster.serving()]
    assert revisions == [record.last_good.revision] * sum(counts.values())


@pytest.mark.parametrize("spare", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("change", "verdict"),
    [(NEW_IMAGE, "good"), (with_env(**{VERDICT: "fail"}), "failed"), (with_env(**{DIES: "1"}), "failed")],
    ids=["good", "bad answers", "dies after its canary"],
)
def test_the_next_run_converges_after_a_kill_at_each_write(monkeypatch, change, verdict, spare):
    for last_write in itertools.count(1):
        cluster = Simulation(monkeypatch, [node("n1", gpus=2 + spare)])
        cluster.apply(goal())
        cluster.fewest_serving = 2
        outcome = cluster.apply(goal(change), last_write)
        cluster.apply(goal(change, unattended=True))
        assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})
        assert (verdicts(cluster), cluster.steps(goal(change, unattended=True))) == (["good", verdict], ())
        assert cluster.fewest_serving >= 1 + spare
        assert [result.checks[0].old for result in cluster.record(goal()).latest.gates] == ["measured"]
        if outcome:
            break
    assert last_write > 8


def test_documents_that_go_back_after_a_kill_get_every_old_pod_back_into_traffic(monkeypatch):
    for last_write in itertools.count(1):
        cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
        cluster.apply(goal())
        outcome = cluster.apply(goal(with_env(**{VERDICT: "fail"})), last_write)
        cluster.apply(goal())
        assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})
        if outcome:
            break


def test_a_controller_replaces_only_hung_pods_that_it_names_and_quarantines_by_node(monkeypatch):
    cluster = Simulation(monkeypatch, [node("n1"), node("n2")])
    cluster.apply(goal(replicas=3))
    named, well, unnamed = map(name_of, cluster.all("Pod"))
    cluster.hung = {named, unnamed}
    repair = replace(goal(replicas=3, unattended=True), restartable=frozenset([named, well]))
    assert [step.subject for step in cluster.steps(repair)] == [f"Pod/{named}"]
    cluster.hung = {unnamed}
    assert cluster.apply(replace(repair, quarantine=frozenset([unnamed]))).failures == ()
    assert [pod["spec"]["nodeName"] for pod in cluster.serving()] == ["n1", "n1", "n2"]
    assert [bool(each["spec"].get("unschedulable")) for each in sorted(cluster.all("Node"), key=name_of)] == [
        True,
        False,
    ]


def test_a_first_deployment_converges_after_a_kill_at_each_write(monkeypatch):
    for last_write in itertools.count(1):
        cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
        outcome = cluster.apply(goal(), last_write)
        cluster.apply(goal())
        assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})
        if outcome:
            break
    assert last_write > 8


def test_revisions_a_b_a_each_pass_the_gates(monkeypatch):
    cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
    for profile in (None, NEW_IMAGE, None):
        assert [each.verdict for each in cluster.apply(goal(profile)).gates] == ["pass"]
        assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})
    first, second, third = (each.revision for each in cluster.record(goal()).history)
    assert first == third != second


def test_a_failed_start_restores_the_count_and_the_secret_that_the_documents_dropped(monkeypatch):
    monkeypatch.setenv("TOKEN", "value")
    cluster = Simulation(monkeypatch, [node("n1", gpus=3)])
    cluster.apply(goal(replicas=3, secrets={"HF_TOKEN": {"env": "TOKEN"}}))
    outcome = cluster.apply(goal(with_env(**{DIES: "1"})))
    assert ["exited with status 3" in each.message for each in outcome.failures] == [True]
    assert outcome.restored == {"chat": cluster.record(goal()).history[0].revision}
    assert_runs_only_the_last_good(cluster, {"chat-mi300x": 3})
    assert [list(secret["data"]) for secret in cluster.all("Secret")] == [["HF_TOKEN"]]


def test_an_inconclusive_gate_restores_the_capacity_and_asks_a_person(monkeypatch):
    cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
    cluster.apply(goal())
    outcome = cluster.apply(goal(with_env(**{VERDICT: "inconclusive"})))
    assert (outcome.failures, ["gates.accept: r1-" in each for each in outcome.decisions]) == ((), [True])
    assert verdicts(cluster) == ["good", "inconclusive"]
    assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})


def test_no_gpu_type_is_replaced_unless_the_canaries_of_all_pass(monkeypatch):
    cluster = Simulation(monkeypatch, [node("n1", gpus=2), node("n2", "mi355x", gpus=2)])
    cluster.apply(goal())
    old = cluster.all("Pod")
    outcome = cluster.apply(goal(with_env(**{VERDICT: "fail:mi355x"})))
    assert [(each.hardware, each.verdict) for each in outcome.gates] == [
        ("mi300x", "pass"),
        ("mi355x", "fail"),
    ]
    assert list(map(name_of, cluster.all("Pod"))) == list(map(name_of, old))
    assert_runs_only_the_last_good(cluster, {"chat-mi300x": 1, "chat-mi355x": 1})


def test_a_rollback_takes_the_lock_from_a_controller_and_pins_its_revision(monkeypatch):
    def roll_back(text):
        if " is ready on " in text:
            cluster.events.react = lambda _: None
            with pytest.raises(FleetError, match="is locked by"):
                cluster.apply(goal(NEW_IMAGE))
            assert cluster.apply(replace(goal(NEW_IMAGE), rollback="")).gates == ()

    monkeypatch.setattr("gpufleet.targets.cluster.lease._LAST_WRITE_SECONDS", 0)
    cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
    cluster.apply(goal())
    cluster.events.react = roll_back
    with pytest.raises(LockLostError):
        cluster.apply(goal(NEW_IMAGE, unattended=True))
    assert_runs_only_the_last_good(cluster, {"chat-mi300x": 2})
    record = cluster.record(goal())
    assert record.pinned.revision == record.last_good.revision == record.history[0].revision
    assert cluster.steps(goal(NEW_IMAGE, unattended=True)) == ()
    assert "gate" in [step.action for step in cluster.steps(replace(goal(NEW_IMAGE), resume=True))]


def test_ctrl_c_gives_the_canarys_gpus_back(monkeypatch):
    def interrupt(text):
        if " is ready on " in text:
            raise KeyboardInterrupt

    cluster = Simulation(monkeypatch, [node("n1", gpus=2)])
    cluster.apply(goal())
    cluster.events.react = interrupt
    with pytest.raises(KeyboardInterrupt):
        cluster.apply(goal(NEW_IMAGE))
    assert (cluster.counts(), len(cluster.serving()), cluster.all("Lease")) == ({"chat-mi300x": 2}, 2, [])


def test_a_deployment_that_grows_starts_no_more_pods_of_the_old_revision(monkeypatch):
    cluster, seen = Simulation(monkeypatch, [node("n1")]), []
    cluster.apply(goal())
    cluster.events.react = lambda text: (
        seen.append(cluster.counts()["chat-mi300x"]) if "at a time" in text else None
    )
    cluster.apply(goal(NEW_IMAGE, replicas=8))
    assert seen == [2]
    assert_runs_only_the_last_good(cluster, {"chat-mi300x": 8})
