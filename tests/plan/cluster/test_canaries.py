from dataclasses import replace

import pytest
from msgspec import structs

from gpufleet.model.record import Record
from gpufleet.plan.cluster.canaries import canary_object
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.pulling import fetch_pods
from gpufleet.plan.history import begin_rollout, finish_rollout, note_undone
from tests.plan.cluster.world import counts, deployed, goal, node, plan, pod, stored, wanted

EDIT = {"env": {"EDITED": "1"}}


def canaries(planned):
    return [canary for each in planned.objects.deployments for canary in each.canaries]


def with_record(found, record):
    return replace(found, record=structs.replace(found.record, deployments={"chat": record}))


def test_each_gpu_type_gets_a_canary_that_the_service_and_the_budget_do_not_select():
    nodes = [node("n1"), node("n2", "mi355x")]
    planned = plan(goal(wanted(profile=EDIT, replicas=2)), deployed(goal(wanted(replicas=2)), nodes))
    assert [step.action for step in planned.plan.steps] == ["gate", "gate", "restart", "restart"]
    for canary, hardware in zip(canaries(planned), ("mi300x", "mi355x"), strict=True):
        labels = canary_object(canary.workload)["spec"]["template"]["metadata"]["labels"]
        assert (labels["gpufleet/hardware"], labels["gpufleet/track"]) == (hardware, "canary")
        assert "gpufleet/traffic" not in labels
        assert (canary.baseline["metadata"]["labels"]["gpufleet/hardware"], canary.may_hold_out) == (
            hardware,
            True,
        )


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"replicas": 2}, {}),
        ({"rollout": {"drainTimeout": "5s"}}, {}),
        ({"profile": EDIT}, {"skipGates": True}),
        ({"profile": EDIT, "rollout": {"gates": {"answers": False}}}, {}),
        ({"profile": EDIT, "replicas": 0}, {}),
    ],
)
def test_only_a_new_revision_with_gates_gets_a_canary(change, options):
    planned = plan(goal(wanted(**change), **options), deployed(goal(wanted()), [node("n1")]))
    assert (bool(planned.plan.steps), canaries(planned)) == (True, [])


def test_pods_that_already_run_the_revision_are_not_stopped_for_a_lost_record():
    found = deployed(goal(wanted(tp=8)), [node("n1")])
    assert canaries(plan(goal(wanted(tp=8)), replace(found, record=Record()))) == []


@pytest.mark.parametrize(
    ("before", "after", "displaced", "warning"),
    [
        ((4, 3), (4, 3), 0, None),
        ((4, 3), (4, 4), 0, None),  # the room for the fourth replica serves the canary first
        ((4, 4), (4, 4), 1, None),
        ((4, 4), (4, 2), 1, None),  # nothing shrinks before the canary has passed
        ((1, 16), (8, 2), 8, "more than maxUnavailable"),
        ((1, 12), (8, 2), 4, "more than maxUnavailable"),  # from the emptier node
    ],
)
def test_a_canary_takes_the_gpus_of_as_few_pods_as_will_do(before, after, displaced, warning):
    found = deployed(goal(wanted(tp=before[0], replicas=before[1])), [node("n1"), node("n2")])
    planned = plan(goal(wanted(tp=after[0], profile=EDIT, replicas=after[1])), found)
    (canary,) = canaries(planned)
    assert (len(canary.displaced), canary.staying) == (displaced, before[1] - displaced)
    assert len({each["spec"]["nodeName"] for each in canary.displaced}) <= 1
    assert canary.baseline in (canary.displaced or found.pods)
    assert [warning in text for text in planned.plan.warnings] == [True] * bool(warning)


def test_a_lone_replica_stays_in_traffic_while_it_is_measured():
    (canary,) = canaries(plan(goal(wanted(profile=EDIT)), deployed(goal(wanted()), [node("n1")])))
    assert (canary.baseline is not None, canary.may_hold_out) == (True, False)


def test_unknown_capacity_counts_as_none_to_spare():
    pool = {"hardware": "mi300x"}
    found = replace(deployed(goal(wanted(replicas=3), pool=pool), [node("n1")]), nodes=None, all_pods=None)
    (canary,) = canaries(plan(goal(wanted(tp=2, replicas=3), pool=pool), found))
    assert len(canary.displaced) == 2


def test_what_a_dead_run_left_is_put_back_and_does_not_count_as_taken():
    wish, found = (
        goal(wanted(tp=8, profile=EDIT, replicas="external")),
        deployed(goal(wanted(tp=8)), [node("n1")]),
    )
    (canary,) = canaries(plan(wish, found))
    left, record = stored(canary_object(canary.workload)), found.recorded("chat")
    shrunk = {"metadata": {"annotations": {"gpufleet/full-count": "1"}}, "spec": {"replicas": 0}}
    objects = {key_of(left): left, "Deployment/chat-mi300x": patched(canary.share.live, shrunk)}
    pods = (pod(left["spec"]["template"], "n1"),)
    found = replace(found, objects=found.objects | objects, pods=pods, all_pods=pods)
    planned = plan(wish, with_record(found, structs.replace(record, objects=(*record.objects, key_of(left)))))
    assert [step.action for step in planned.plan.steps] == ["remove", "update", "gate", "restart"]
    assert (planned.plan.blockers, counts(planned)) == ((), {"chat-mi300x": 1})


@pytest.mark.parametrize("change", [{"tp": 8, "replicas": 2}, {"replicas": {"mi355x": 4}}])
def test_a_controller_keeps_the_old_count_when_it_rejects_another_shape(change):
    found = deployed(goal(wanted(replicas=16)), [node("n1"), node("n2")])
    wish = goal(wanted(**change), unattended=True)
    (tried,) = plan(wish, found).objects.deployments
    record = begin_rollout(found.recorded("chat"), tried.launches, by="test", now="now", wanted=tried.wanted)
    planned = plan(wish, with_record(found, note_undone(finish_rollout(record, "failed", "nonsense"))))
    assert (planned.plan.steps, counts(planned)) == ((), {"chat-mi300x": 16})


def test_a_rollback_runs_as_many_replicas_as_fit():
    small = deployed(goal(wanted(replicas=8)), [node("n1")])
    large = deployed(goal(wanted(tp=8, replicas=2)), [node("n1"), node("n2")]).recorded("chat")
    record = small.recorded("chat")
    found = with_record(small, structs.replace(record, history=large.history + record.history))
    planned = plan(goal(wanted(replicas=8), rollback=""), found)
    assert (planned.plan.blockers, canaries(planned), counts(planned)) == ((), [], {"chat-mi300x": 1})


def test_a_controller_waits_for_nothing_and_replaces_only_the_failed_pods_that_it_names():
    found = deployed(goal(wanted(replicas=2)), [node("n1")])
    exited = {
        "phase": "Running",
        "containerStatuses": [{"name": "engine", "state": {"terminated": {"exitCode": 1}}}],
    }
    behind = patched(found.objects["Deployment/chat-mi300x"], {"status": {"readyReplicas": 0}})
    pods = tuple(each | {"status": exited} for each in found.pods)
    found = replace(found, pods=pods, all_pods=pods, objects=found.objects | {key_of(behind): behind})
    assert [step.action for step in plan(goal(wanted(replicas=2)), found).plan.steps] == [
        "restart",
        "restart",
        "wait",
    ]
    wish = goal(wanted(replicas=2), unattended=True, restartable=[pods[1]["metadata"]["name"]])
    assert [step.subject for step in plan(wish, found).plan.steps] == [key_of(pods[1])]


@pytest.mark.parametrize(
    ("change", "claim", "commands"),
    [
        (EDIT, None, []),
        ({"engine": {"image": "other"}}, None, ["sleep", "sleep"]),
        ({"model": "org/other"}, None, ["python3", "python3"]),
        ({"model": "org/other"}, "weights", ["python3", "sleep"]),
    ],
)
def test_only_what_is_new_is_fetched_and_only_where_pods_will_stop(change, claim, commands):
    pool = {"kubernetes": {"weightCacheClaim": claim}}
    found = deployed(goal(wanted(tp=8, replicas=2), pool=pool), [node(f"n{n}") for n in range(3)])
    (share,) = (
        plan(goal(wanted(tp=8, profile=change, replicas=2), pool=pool), found).objects.changing[0].shares
    )
    specs = [each["spec"] for each in fetch_pods(share, found.recorded("chat"), {})]
    assert [(spec["nodeName"], spec["containers"][0]["command"][0]) for spec in specs] == list(
        zip(["n0", "n1"], commands, strict=False)
    )
    assert "amd.com/gpu" not in str([spec["containers"][0]["resources"] for spec in specs])
