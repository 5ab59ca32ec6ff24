"""Decides which replicas may be restarted, and which GPUs are given up on. It only decides."""

import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from gpufleet.controller.replicas import Key, Replica

BUDGET_SECONDS = 600
LONGEST_BACK_OFF = 3600
_DEAD = ("hung", "failed", "down")
_SUSPICIOUS_SHARE = 0.9
# A start that fails for want of a file or a secret would fail on any GPU.
_BLAMES_A_GPU = re.compile(
    r"\b(GPUs?|HIP|CUDA|[NR]CCL|amdgpu)\b|HSA_STATUS|made no token|not serving after [\d.]+ s$"
)


@dataclass(frozen=True)
class Order:
    replica: Replica
    quarantine: bool  # or else restart
    given_at: float


@dataclass
class _Case:
    back_off: float
    not_before: float
    wedged_since: float | None = None  # its restart for a hang, if it has made no token since


class Repairs:
    """One for the whole fleet. Threads may share it."""

    def __init__(
        self, restart_after: float, budget: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.suspects_itself = False
        self._restart_after, self._budget, self._clock = restart_after, budget, clock
        self._cases: dict[Key, _Case] = {}
        self._orders: list[Order] = []
        self._lock = threading.Lock()

    @property
    def budget_left(self) -> int:
        return self._budget - sum(order.given_at > self._clock() - BUDGET_SECONDS for order in self._orders)

    def review(self, fleet: Collection[Replica]) -> None:
        dead = sum(replica.state in _DEAD for replica in fleet)
        ready = [replica for replica in fleet if replica.state == "ready"]
        # Engines seldom die together, and a restart would not mend what killed them all.
        self.suspects_itself = dead >= 2 and dead >= _SUSPICIOUS_SHARE * (dead + len(ready))
        with self._lock:
            now = self._clock()
            for replica in ready if self._cases else ():
                case = self._cases.get(_place(replica))
                if case and case.wedged_since is not None and replica.since > case.wedged_since:
                    case.wedged_since = None
            self._cases = {key: x for key, x in self._cases.items() if now < x.not_before + LONGEST_BACK_OFF}
            self._orders = [order for order in self._orders if order.given_at > now - BUDGET_SECONDS]

    def due(self, replicas: Iterable[Replica]) -> list[Replica]:
        """Hung ones come first, since a supervisor already retries the others."""
        if self.suspects_itself:
            return []
        waiting = sorted(filter(self._is_due, replicas), key=lambda each: (each.state != "hung", each.since))
        return waiting[: max(0, self.budget_left)]

    def order(self, replicas: Iterable[Replica]) -> list[Order]:
        """Takes them from the budget at once, so that two pools cannot spend the same."""
        with self._lock:
            orders = [Order(each, self._is_wedged(each), self._clock()) for each in self.due(replicas)]
            self._orders = [*self._orders, *orders]
            for order in orders:
                case = self._cases.setdefault(_place(order.replica), _Case(self._restart_after, 0))
                case.back_off = min(2 * case.back_off, LONGEST_BACK_OFF)
                case.not_before = self._clock() + case.back_off
            return orders

    def withdraw(self, order: Order) -> None:
        """It was not carried out. The back-off stands, or the pool would be asked without end."""
        with self._lock:
            self._orders = [each for each in self._orders if each is not order]

    def conclude(self, order: Order, recovered: bool) -> None:
        with self._lock:
            case = self._cases.setdefault(_place(order.replica), _Case(self._restart_after, 0))
            case.not_before = self._clock() + case.back_off
            hung = order.replica.state == "hung" or case.wedged_since is not None
            case.wedged_since = order.given_at if hung and not recovered and not order.quarantine else None

    def _is_due(self, replica: Replica) -> bool:
        if not (replica.health.is_surely_hung or replica.state in ("failed", "down")):
            return False
        case, now = self._cases.get(_place(replica)), self._clock()
        return now >= max(replica.since + self._restart_after, case.not_before if case else 0)

    def _is_wedged(self, replica: Replica) -> bool:
        case = self._cases.get(_place(replica))
        if not case or case.wedged_since is None or not (replica.status and replica.status.gpus):
            return False
        return _BLAMES_A_GPU.search(replica.health.reason) is not None


def _place(replica: Replica) -> Key:
    """What a back-off is kept for. A pod's successor has another name, so pods go by their node."""
    is_slot = re.fullmatch(rf"{replica.key.deployment}-\d+", replica.key.replica)
    return (
        replica.key
        if is_slot or not replica.status
        else replica.key._replace(replica=replica.status.host or "")
    )
