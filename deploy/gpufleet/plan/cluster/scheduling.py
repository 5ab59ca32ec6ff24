"""What a pod asks of a node, judged as the scheduler would. Affinity to other pods is not judged."""

import re
from collections import Counter
from decimal import Decimal

import msgspec

from gpufleet.host.files import Json
from gpufleet.model.base import Value
from gpufleet.plan.cluster.names import dig, name_of

Amounts = Counter[str]  # by resource, in thousandths

_QUANTITY = re.compile(
    r"(\+?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE][+-]?\d{1,2})?)([numkMGTPE]?|[KMGTPE]i)"
)
_FACTORS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", start=1)},
}


def thousandths(quantity: str | float) -> int:
    match = _QUANTITY.fullmatch(str(quantity))
    if match is None:
        raise ValueError("a resource's amount must be a quantity such as 2, 500m or 16Gi")
    return int(Decimal(match[1]) * _FACTORS[match[2]] * 1000)


class Requirement(Value, frozen=True, kw_only=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, value: str | None) -> bool:
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


class Term(Value, frozen=True, kw_only=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Value, frozen=True, kw_only=True):
    node_selector_terms: tuple[Term, ...] = ()


class NodeAffinity(Value, frozen=True, kw_only=True):
    required_during_scheduling_ignored_during_execution: NodeSelector = NodeSelector()


class Affinity(Value, frozen=True, kw_only=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_anti_affinity: Json = {}


class Toleration(Value, frozen=True, kw_only=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def bears(self, taint: Json) -> bool:
        return (
            self.key in ("", taint["key"])
            and self.effect in ("", taint["effect"])
            and (self.operator == "Exists" or self.value == taint.get("value", ""))
        )


class Resources(Value, frozen=True, kw_only=True):
    requests: dict[str, str | float] = {}
    limits: dict[str, str | float] = {}


class Container(Value, frozen=True, kw_only=True):
    name: str
    resources: Resources = Resources()
    restart_policy: str | None = None

    @property
    def needs(self) -> Amounts:
        asked = self.resources.limits | self.resources.requests
        return Counter({name: thousandths(amount) for name, amount in asked.items()})


class Demands(Value, frozen=True, kw_only=True):
    """The part of a pod's spec that decides where it can run."""

    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    host_network: bool = False
    termination_grace_period_seconds: int = 30

    @property
    def needs(self) -> Amounts:
        sidecars = (each for each in self.init_containers if each.restart_policy == "Always")
        total = sum((each.needs for each in (*self.containers, *sidecars)), Counter(pods=1000))
        for container in self.init_containers:
            total |= container.needs
        return total

    @property
    def shuns_others(self) -> bool:
        """Whether free GPUs may still be out of its reach, because of the pods beside them."""
        return self.host_network or any(key.startswith("required") for key in self.affinity.pod_anti_affinity)

    def admits(self, node: Json) -> bool:
        labels = dig(node, "metadata", "labels") or {}
        required = self.affinity.node_affinity.required_during_scheduling_ignored_during_execution
        taints = [
            taint for taint in dig(node, "spec", "taints") or () if taint["effect"] != "PreferNoSchedule"
        ]
        return (
            not dig(node, "spec", "unschedulable")
            and self.node_selector.items() <= labels.items()
            and all(any(toleration.bears(taint) for toleration in self.tolerations) for taint in taints)
            and any(
                all(each.holds(labels.get(each.key)) for each in term.match_expressions)
                and all(each.holds(name_of(node)) for each in term.match_fields)
                for term in required.node_selector_terms or (Term(),)
            )
        )


def demands_of(pod: Json) -> Demands:
    """Of a pod or of a template."""
    return msgspec.convert(pod["spec"], Demands)
