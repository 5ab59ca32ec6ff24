import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpufleet.model.hosts import Replica, StoredReplica
from gpufleet.model.record import DeviceRef
from tests import fake_amdgpu as fake
from tests.documents import deployment, document, pool, profile
from tests.plan.hosts.world import RACK, World, tp, waves


def test_replicas_spread_over_hosts_and_count_their_ports_on_each(tmp_path):
    world = World(tmp_path, n1="mi300x", n2="mi300x")
    world.apply(tp(4), RACK, deployment(replicas=3))
    assert [(s.host, s.port) for s in world.slots().values()] == [("n1", 8000), ("n2", 8000), ("n1", 8001)]


def test_four_tp4_replicas_on_sixteen_dies_each_stay_on_one_socket(tmp_path):
    world = World(tmp_path, n1="v340")
    planned = world.apply(tp(4), RACK, deployment(replicas=4))
    nodes = [{gpu.numa_node for gpu in world.gpus(slot)} for slot in world.slots().values()]
    assert sorted(map(tuple, nodes)) == [(0,), (0,), (1,), (1,)]
    assert planned.plan.warnings == ()


def test_crossing_sockets_is_warned_about_only_without_xgmi(tmp_path):
    assert "crosses sockets" in World(tmp_path, n1="v340").plan(tp(16), RACK, deployment()).plan.warnings[0]
    assert World(tmp_path, n1="mi300x").plan(tp(8), RACK, deployment()).plan.warnings == ()


def test_a_replica_stays_inside_one_hive(tmp_path):
    host = fake.mi300x()
    with host.changing():
        for number, gpu in enumerate(host.gpus):
            gpu.hive, gpu.numa_node = 1 + number % 2, 0
    world = World(tmp_path, n1=host)
    world.apply(tp(4), RACK, deployment(replicas=2))
    assert [len({gpu.hive for gpu in world.gpus(slot)}) for slot in world.slots().values()] == [1, 1]


def test_a_mixed_pool_resolves_the_profile_for_each_gpu_type(tmp_path):
    world = World(tmp_path, n1="mi300x", n2="mi355x", n3="h100")
    model = tp(4, requires={"vendor": "amd"}, overrides=[{"when": {"arch": "gfx942"}, "args": {"tp": 8}}])
    planned = world.apply(model, RACK, deployment(replicas="fill"))
    assert sorted((s.hardware, len(s.devices)) for s in world.slots().values()) == [
        ("mi300x", 8),
        *[("mi355x", 4)] * 2,
    ]
    assert len({launch.revision for launch in planned.launches["chat"].values()}) == 2
    assert waves(world.apply(model, RACK, deployment(replicas={"MI355X": 2}))) == [["remove chat-0"]]


def test_gpus_can_be_pinned_and_excluded(tmp_path):
    world = World(tmp_path, n1="mi300x", n2="mi300x")
    first, second = (gpu.pci for gpu in world.hosts["n1"].facts.gpus[:2])
    world.apply(
        profile(),
        RACK,
        deployment("any", replicas="fill", port=9000, placement={"hosts": ["n2"], "excludeGpus": [second]}),
        deployment(placement={"gpus": [f"n2/{first.upper()}"]}),
    )
    assert (world.slots()["chat-0"].host, world.slots()["chat-0"].devices) == ("n2", (DeviceRef(pci=first),))
    assert len(world.slots("any")) == 6
    assert not {first, second} & {slot.devices[0].pci for slot in world.slots("any").values()}


def test_fill_gives_one_server_to_each_partition_and_yields_to_a_counted_deployment(tmp_path):
    host = fake.mi300x()
    with host.changing():
        for gpu in host.gpus:
            gpu.compute = "CPX"
    world, filler = World(tmp_path, n1=host), deployment(replicas="fill")
    world.apply(profile(), RACK, filler)
    assert len(world.slots()) == 64
    planned = world.apply(
        profile(),
        tp(8) | {"metadata": {"name": "big"}},
        RACK,
        filler,
        deployment("big", profile="big", port=9000),
    )
    assert len({ref.pci for ref in world.slots("big")["big-0"].devices}) == 1
    assert len(world.slots()) == 56
    assert [step.action for step in planned.plan.steps] == ["gate", *["remove"] * 8, "create"]


def test_held_and_faulty_gpus_and_another_pools_are_avoided(tmp_path):
    host = fake.mi300x(4)
    held, faulty, theirs, free = (gpu.pci for gpu in host.gpus)
    host.hold(4242, "trainer", held)
    with host.changing():
        host.gpu(faulty).uncorrectable = 1
    world = World(tmp_path, n1=host)
    spec = StoredReplica(
        pool="other", deployment="x", name="x-0", port=9000, devices=(DeviceRef(pci=theirs),)
    )
    world.hosts["n1"] = replace(world.hosts["n1"], replicas=(Replica(spec=spec),))
    planned = world.apply(profile(), RACK, deployment(replicas="fill"))
    assert [slot.devices[0].pci for slot in world.slots().values()] == [free]
    assert f"n1: GPU {held} is held by trainer (pid 4242), and is avoided" in planned.plan.warnings
    assert f"n1: GPU {faulty} has uncorrectable errors, and is avoided" in planned.plan.warnings


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_replica_whose_gpu_vanishes_moves_if_there_is_room(tmp_path, replicas):
    world, documents = World(tmp_path, n1=fake.mi300x(2)), (profile(), RACK, deployment(replicas=replicas))
    world.apply(*documents)
    lost, smaller = world.slots()["chat-0"].devices[0].pci, fake.mi300x(2)
    smaller.gpus.remove(smaller.gpu(lost))
    world.install("n1", smaller)
    planned = world.apply(*documents)
    assert waves(planned) == [["update chat-0" if replicas == 1 else "remove chat-0"]]
    assert any(f"GPU {lost} has vanished" in each for each in planned.plan.warnings) == (replicas == 2)
    assert world.plan(*documents).plan.steps == ()


def test_too_few_gpus_or_none_block_the_plan_and_the_cpu_is_no_fallback(tmp_path):
    (blocker,) = World(tmp_path, n1="mi300x").plan(tp(4), RACK, deployment(replicas=3)).plan.blockers
    assert (
        blocker == "chat: no room for 1 replica(s): each needs 4 x mi300x on one host, "
        "and no host has more than 0 free"
    )
    (blocker,) = World(tmp_path, n1=fake.mi300x(0)).plan(profile(), RACK, deployment()).plan.blockers
    assert "set `hardware: cpu`" in blocker


def test_replicas_are_placed_on_the_partitions_that_tuning_will_make(tmp_path):
    world = World(tmp_path, n1="mi300x", n2="mi300x")
    world.apply(tp(8), RACK, deployment(replicas=2))
    tuned = (
        pool(ssh={"inventory": "x"}, hostProfile="cpx"),
        document("HostProfile", "cpx", computePartition="cpx"),
    )
    planned = world.plan(profile(), *tuned, deployment(replicas="fill"))
    assert [(list(wave.tunings), len(wave.starts)) for wave in planned.waves] == [(["n1"], 64), (["n2"], 64)]


SHAPES = st.tuples(
    st.sampled_from([1, 2, 4, 8]), st.integers(0, 5) | st.just("fill"), st.sampled_from([8000, 8001])
)
EDITS = st.tuples(SHAPES, SHAPES, st.sets(st.sampled_from(["n2", "n3"]), max_size=1))


@settings(max_examples=60)
@given(st.lists(EDITS, min_size=2, max_size=5))
def test_any_series_of_edits_shares_no_gpu_or_port_and_settles(tmp_path_factory, edits):
    world = World(tmp_path_factory.getbasetemp(), n1="mi300x", n2="mi300x", n3="v340")
    for *shapes, world.away in edits:
        documents = [RACK]
        for name, offset, (size, count, port) in zip("ab", (0, 100), shapes, strict=True):
            documents += [
                tp(size) | {"metadata": {"name": name}},
                deployment(name, profile=name, replicas=count, port=port + offset),
            ]
        if world.plan(*documents).plan.blockers:
            continue
        world.apply(*documents)  # which asserts that nothing is shared at any moment
        assert world.plan(*documents).plan.steps == ()
        for name, (_, count, _) in zip("ab", shapes, strict=True):
            assert count == "fill" or world.away or len(world.slots(name)) == count
