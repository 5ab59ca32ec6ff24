import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.plan.cluster.counts import spread
from gpufleet.plan.cluster.offers import find_offers
from gpufleet.plan.cluster.scheduling import thousandths
from tests.plan.cluster.world import counts, deployed, goal, node, plan, snapshot, stranger, wanted

NEW_IMAGE = {"engine": {"image": "vllm/vllm-openai-rocm:v0.28.0"}}


def limits(planned, index=0):
    return planned.objects.changing[index].writes[-1].body["spec"]["strategy"]["rollingUpdate"]


@pytest.mark.parametrize(("nodes", "taken", "surge"), [(1, 0, 0), (2, 0, 1), (2, 1, 0)])
def test_an_update_surges_only_onto_gpus_that_are_spare(nodes, taken, surge):
    found = deployed(goal(wanted(tp=8)), [node(f"n{n}") for n in range(nodes)], [stranger("n1", taken)])
    planned = plan(goal(wanted(tp=8, profile=NEW_IMAGE)), found)
    assert limits(planned) == {"maxSurge": surge, "maxUnavailable": 1 - surge}
    assert any("outage" in warning for warning in planned.plan.warnings) == (not surge)
    assert [change.field for change in planned.plan.steps[-1].changes] == ["image"]


def test_two_updates_do_not_count_on_the_same_spare_node():
    found = deployed(goal(wanted("a", 8), wanted("b", 8)), [node(f"n{n}") for n in range(3)])
    planned = plan(goal(wanted("a", 8, NEW_IMAGE), wanted("b", 8, NEW_IMAGE)), found)
    assert [limits(planned, index)["maxSurge"] for index in (0, 1)] == [1, 0]


def test_a_larger_replica_may_use_the_gpus_of_the_one_it_replaces():
    planned = plan(goal(wanted(tp=8)), deployed(goal(wanted(tp=4)), [node("n1")]))
    assert (planned.plan.blockers, limits(planned)["maxSurge"]) == ((), 0)


@pytest.mark.parametrize(
    "unfit",
    [
        {"gpus": 4},
        {"unschedulable": True},
        {"taints": [{"key": "dedicated", "effect": "NoSchedule"}]},
    ],
)
def test_gpus_that_a_replica_cannot_have_do_not_count(unfit):
    found = snapshot([node("n1"), node("n2", **unfit), node("n3", **unfit)])
    (blocker,) = plan(goal(wanted(tp=8, replicas=2)), found).plan.blockers
    assert "2 replica(s) are wanted, each with 8 amd.com/gpu on one node" in blocker
    assert blocker.endswith("room for 1")


def test_memory_counts_too_and_nodes_on_demand_make_a_shortage_a_warning():
    hungry, found = wanted(replicas=3, pod={"memory": "400Gi"}), snapshot([node("n1")])
    assert "400Gi memory" in plan(goal(hungry), found).plan.blockers[0]
    relaxed = plan(goal(hungry, pool={"kubernetes": {"nodesOnDemand": True}}), found).plan
    assert (relaxed.blockers, len(relaxed.warnings)) == ((), 1)


def test_gpus_given_back_in_the_same_run_are_available():
    found = deployed(goal(wanted("old", 4), wanted("z", 1, replicas=4)), [node("n1")])
    wish = (wanted("a", 2, replicas=3), wanted("z", 1, replicas=2))
    assert plan(goal(*wish), found).plan.blockers
    assert plan(goal(*wish, prune=True), found).plan.blockers == ()


def test_fill_comes_last_and_yields_to_a_newcomer():
    found = deployed(goal(wanted("small", replicas="fill")), [node("n1", gpus=64)], [stranger("n1", 4)])
    assert len(found.pods) == 60
    planned = plan(goal(wanted("small", replicas="fill"), wanted("z", 8)), found)
    assert counts(planned) == {"small-mi300x": 52, "z-mi300x": 1}


@pytest.mark.parametrize("replicas", [3, "fill", "external", {"mi300x": 1, "mi355x": 2}])
@pytest.mark.parametrize(
    "later",
    [
        None,
        [node("n1", unschedulable=True), node("n2", "mi355x")],
        [node("n1", gpus=8, labels={}), node("n2", "mi355x")],
    ],
    ids=["same", "cordoned", "labeller restarting"],
)
def test_a_second_plan_has_no_steps(replicas, later):
    wish = goal(wanted(tp=2, replicas=replicas))
    assert plan(wish, deployed(wish, [node("n1"), node("n2", "mi355x")], later_nodes=later)).plan.steps == ()


def test_a_type_that_the_profile_refuses_gets_no_replica():
    found = snapshot([node("n1"), node("n2", "mi355x")])
    assert counts(plan(goal(wanted(replicas=2)), found)) == {"chat-mi300x": 1, "chat-mi355x": 1}
    picky = {"requires": {"arch": "gfx950"}}
    assert counts(plan(goal(wanted(profile=picky, replicas=2)), found)) == {"chat-mi355x": 2}
    assert "requires gfx950" in plan(goal(wanted(profile=picky)), snapshot([node("n1")])).plan.blockers[0]


def test_a_type_that_leaves_the_map_is_removed_after_its_successor_is_made():
    found = deployed(goal(wanted(replicas={"mi300x": 1})), [node("n1"), node("n2", "mi355x")])
    steps = plan(goal(wanted(replicas={"mi355x": 1})), found).plan.steps
    assert [(step.action, step.subject) for step in steps] == [
        ("gate", "Deployment/chat-mi355x-canary"),
        ("create", "Deployment/chat-mi355x"),
        ("remove", "Deployment/chat-mi300x"),
    ]


@pytest.mark.parametrize(
    ("labels", "resource", "name"),
    [
        ({"amd.com/gpu.device-id": "74b5"}, "amd.com/cpx_nps4", "mi300x"),
        ({"amd.com/gpu.product-name": "AMD_Instinct_MI355X"}, "amd.com/gpu", "mi355x"),
        ({"nvidia.com/gpu.product": "NVIDIA-H200-SHARED"}, "nvidia.com/gpu.shared", "h200"),
        ({"nvidia.com/gpu.product": "Tesla-T4"}, "nvidia.com/gpu", "t4"),
    ],
)
def test_the_type_and_the_resource_are_read_from_the_node(labels, resource, name):
    nodes = [node("n1", resource=resource, labels=labels)]
    assert {name: offer.resource for name, offer in find_offers(goal().pool, nodes).items()} == {
        name: resource
    }
    assert plan(goal(wanted()), snapshot(nodes)).plan.blockers == ()


def test_nodes_without_labels_serve_only_a_pool_that_names_its_hardware():
    found = snapshot([node("n1", labels={})])
    unnamed = plan(goal(wanted()), found).plan
    assert "set hardware in the Pool" in unnamed.blockers[0]
    assert "n1" in unnamed.warnings[0]
    assert plan(goal(wanted(), pool={"hardware": "mi300x"}), found).plan.blockers == ()


@settings(derandomize=True, max_examples=200)
@given(
    st.integers(0, 30),
    st.dictionaries(st.sampled_from("abc"), st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1),
)
def test_spreading_gives_the_total_fits_where_it_can_and_is_stable(total, types):
    current, room = ({name: pair[side] for name, pair in types.items()} for side in (0, 1))
    found = spread(total, current, room)
    assert sum(found.values()) == total
    assert all(0 <= found[name] <= room[name] for name in room) or total > sum(room.values())
    assert spread(total, found, room) == found
    if total >= sum(current.values()) and all(current[name] <= room[name] for name in room):
        assert all(found[name] >= current[name] for name in room)


@pytest.mark.parametrize(
    ("one", "other"), [("2Gi", "2048Mi"), (0.5, "500m"), ("1e3", "1k"), ("1.5G", "1500M")]
)
def test_quantities_are_equal_however_they_are_written(one, other):
    assert thousandths(one) == thousandths(other) > 0
