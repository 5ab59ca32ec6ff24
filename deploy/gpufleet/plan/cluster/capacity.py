"""A ledger of what is free on each node, as a plan gives out and takes back."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpufleet.host.files import Json
from gpufleet.plan.cluster.names import dig, name_of
from gpufleet.plan.cluster.pods import holds_a_place, node_of
from gpufleet.plan.cluster.scheduling import Amounts, Demands, demands_of, thousandths


class Capacity:
    def __init__(self, nodes: Sequence[Json], pods: Iterable[Json]) -> None:
        self._nodes = nodes
        self._free: dict[str, Amounts] = {
            name_of(node): Counter(
                {
                    name: thousandths(amount)
                    for name, amount in (dig(node, "status", "allocatable") or {}).items()
                }
            )
            for node in nodes
        }
        self.occupy(pods)

    def occupy(self, pods: Iterable[Json]) -> None:
        for free, needs in self._places(pods):
            free.subtract(needs)

    def release(self, pods: Iterable[Json]) -> None:
        for free, needs in self._places(pods):
            free.update(needs)

    def keep(self, pods: Iterable[Json]) -> list[Json]:
        """Gives released pods their places back, as far as those are still free."""
        kept = []
        for pod in pods:
            for free, needs in self._places([pod]):
                if all(free[name] >= need for name, need in needs.items()):
                    free.subtract(needs)
                    kept.append(pod)
        return kept

    def room(self, demands: Demands) -> int:
        """How many more such pods fit."""
        return sum(self._room_by_node(demands).values())

    def room_on(self, node: str, demands: Demands) -> int:
        return self._room_by_node(demands, [each for each in self._nodes if name_of(each) == node]).get(
            node, 0
        )

    def claim(self, demands: Demands, count: int) -> None:
        """Sets aside room for pods, on the emptiest nodes first, as the scheduler tends to."""
        if count <= 0:
            return
        room, needs = self._room_by_node(demands), demands.needs
        for _ in range(min(count, sum(room.values()))):
            node = max(room, key=room.__getitem__)
            room[node] -= 1
            self._free[node].subtract(needs)

    def _room_by_node(self, demands: Demands, nodes: Sequence[Json] | None = None) -> dict[str, int]:
        needs = +demands.needs
        return {
            name_of(node): max(
                0, min(self._free[name_of(node)][name] // need for name, need in needs.items())
            )
            for node in (self._nodes if nodes is None else nodes)
            if demands.admits(node)
        }

    def _places(self, pods: Iterable[Json]) -> list[tuple[Amounts, Amounts]]:
        return [
            (self._free[node], demands_of(pod).needs)
            for pod in pods
            if holds_a_place(pod) and (node := node_of(pod)) in self._free
        ]
