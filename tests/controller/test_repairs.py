"""Who is restarted and when, on a clock that takes no time."""

import pytest

from gpufleet.controller.repairs import Repairs
from gpufleet.controller.replicas import Key, Replica, combined
from gpufleet.health.watcher import Finding
from gpufleet.host.judgement import Health
from gpufleet.model.status import ReplicaStatus

NO_TOKEN = "made no token in 30 s"


def status(name="chat-0", state="ready", gpus=4):
    place = {"host": "n1", "url": None, "revision": None, "hardware": "mi300x", "routed": True}
    return ReplicaStatus(name=name, deployment="chat", state=state, gpus=gpus, **place)


class World:
    def __init__(self, size=10, budget=3, gpus=4):
        self.now, self.replicas, self._gpus = 0, {}, gpus
        self.repairs = Repairs(60, budget, lambda: self.now)
        self.set("ready", *(f"chat-{number}" for number in range(size)))

    def set(self, state, *names, reason=NO_TOKEN, pool="rack"):
        for name in names:
            key, health = Key(pool, "chat", name), Health(state, reason)
            self.replicas[name] = Replica(key, health, self.now, None, status(name, gpus=self._gpus))

    def after(self, seconds, recovered=True):
        """Each replica that is then ordered, with a ! for quarantine."""
        self.now += seconds
        self.repairs.review(self.replicas.values())
        orders = self.repairs.order(self.replicas.values())
        for order in orders:
            self.repairs.conclude(order, recovered)
        self.now += 0.001
        return [order.replica.key.replica + "!" * order.quarantine for order in orders]


def test_one_bad_probe_restarts_nothing():
    world = World()
    world.set("hung", "chat-0")
    assert world.after(45) == []
    world.set("ready", "chat-0")
    world.set("hung", "chat-0")
    assert (world.after(45), world.after(15)) == ([], ["chat-0"])


def test_restarts_of_one_replica_come_ever_later_up_to_an_hour():
    world = World()
    world.set("hung", "chat-0")
    minutes = [minute for minute in range(1, 200) if world.after(60)]
    assert minutes == [1, 3, 7, 15, 31, 63, 123, 183]


def test_the_budget_holds_for_all_pools_together_and_hung_replicas_come_first():
    world = World()
    world.set("failed", "chat-0", "chat-1")
    world.set("hung", "chat-2", "chat-3", pool="other")
    assert world.after(60) == ["chat-2", "chat-3", "chat-0"]
    world.set("ready", "chat-0", "chat-2", "chat-3")
    assert (world.after(590), world.after(10)) == ([], ["chat-1"])


def test_an_order_that_came_to_nothing_costs_no_budget():
    world = World()
    world.set("hung", "chat-0")
    world.now = 60
    (order,) = world.repairs.order(world.replicas.values())
    world.repairs.withdraw(order)
    assert (world.repairs.budget_left, world.after(1)) == (3, [])


def test_when_everything_looks_dead_nothing_is_restarted():
    world = World()
    world.set("hung", *world.replicas)
    assert (world.after(600), world.repairs.suspects_itself) == ([], True)
    world.set("ready", *list(world.replicas)[1:])
    assert world.after(1) == ["chat-0"]


def test_a_fleet_of_one_is_still_repaired():
    world = World(size=1)
    world.set("hung", "chat-0")
    assert world.after(60) == ["chat-0"]


@pytest.mark.parametrize("state", ["starting", "draining", "unknown"])
def test_other_states_are_left_alone(state):
    world = World()
    world.set(state, "chat-0")
    assert world.after(3600) == []


@pytest.mark.parametrize(
    ("state", "reason", "gpus", "order"),
    [
        ("hung", NO_TOKEN, 4, "chat-0!"),
        ("failed", "the engine exited with status 1: RuntimeError: HIP error", 4, "chat-0!"),
        ("failed", "it is not serving after 1800 s", 4, "chat-0!"),
        ("failed", "it is not serving after 1800 s: it waits for the compile lock /x", 4, "chat-0"),
        ("failed", "the engine exited with status 1: OSError: no such folder", 4, "chat-0"),
        ("hung", NO_TOKEN, 0, "chat-0"),
    ],
)
def test_gpus_are_given_up_only_if_a_restart_failed_and_they_may_be_the_cause(state, reason, gpus, order):
    world = World(gpus=gpus)
    world.set("hung", "chat-0")
    world.after(60, recovered=False)
    world.set(state, "chat-0", reason=reason)
    assert world.after(120) == [order]


def test_a_replica_that_served_in_between_keeps_its_gpus():
    world = World()
    world.set("hung", "chat-0")
    world.after(60, recovered=False)
    world.set("ready", "chat-0")
    world.after(1)
    world.set("hung", "chat-0")
    assert world.after(120) == ["chat-0"]


def test_a_pods_successor_on_its_node_inherits_its_case():
    world = World()
    world.set("ready", "chat-mi300x-5d-bystander")
    world.set("hung", "chat-mi300x-5d-first")
    world.after(60, recovered=False)
    del world.replicas["chat-mi300x-5d-first"]
    world.set("hung", "chat-mi300x-5d-second")
    assert (world.after(60), world.after(60)) == ([], ["chat-mi300x-5d-second!"])


@pytest.mark.parametrize(
    ("told", "surveyed_at", "found", "state"),
    [
        ("ready", 1, "hung", "hung"),
        ("ready", 9, "hung", "unknown"),
        ("ready", 9, "down", "unknown"),
        ("starting", 9, "down", "starting"),
        ("starting", 1, "ready", "ready"),
        ("draining", 9, "ready", "draining"),
        ("unknown", 9, "ready", "ready"),
    ],
)
def test_the_probe_and_the_pool_are_weighed_by_who_knows_more(told, surveyed_at, found, state):
    finding = Finding(Health(found, ""), since=5, reading=None, restarts=0)
    assert combined(status(state=told), surveyed_at, finding).state == state
