"""Gets images, environments and weights onto the hosts, and pins what each name stands for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpufleet.engine.command import follows_hub
from gpufleet.engine.weights import fetch_arguments
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.record import Pins
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.planner import HostsPlan
from gpufleet.plan.hosts.replicas import Assignment, replica_spec
from gpufleet.rollout.driver import Progress
from gpufleet.targets.hosts.session import Session

_HAS_LOADED = ("ready", "hung")
_UNTOUCHED = "No replica was touched."


class Fetcher:
    def __init__(self, session: Session, goal: Goal, progress: Progress) -> None:
        self._session, self._goal, self._progress = session, goal, progress
        self._offline = goal.offline and not goal.pool.mirrors.hub_endpoint
        self._prepared: set[tuple[str, str]] = set()  # host and revision

    def find_pins(self, planned: HostsPlan) -> dict[str, Pins]:
        """Asks one host about each new image or model, so that all the hosts then get the same."""
        fresh = {each.name for each in planned.goal.deployments if not each.replay}
        pins = {name: planned.record.deployments[name].pins for name in fresh}
        samples: dict[tuple[str, str | None, str], Assignment] = {}
        for each in planned.assignments if self._goal.refresh else _to_start(planned):
            intent = replace(each.intent, image_pin=None, commit=None) if self._goal.refresh else each.intent
            lacks_image = intent.runtime != "process" and not intent.image_pin
            if each.deployment in fresh and (
                lacks_image or (follows_hub(intent.launch) and not intent.commit)
            ):
                key = each.deployment, intent.launch.image, intent.launch.model
                samples.setdefault(key, replace(each, intent=intent))
        lookups = [(each, self._lookup(each)) for each in samples.values()]
        for each, found in self._ask(lookups, [_UNTOUCHED]):
            launch = each.intent.launch
            pins[each.deployment] |= Pins(
                images={launch.image: found["image"]} if launch.image and found["image"] else {},
                commits={launch.model: found["commit"]} if found["commit"] else {},
            )
        return pins

    def prepare(self, planned: HostsPlan, untouched: bool = False) -> None:
        needed = {(each.slot.host, each.intent.launch.revision): each for each in _to_start(planned)}
        wanted = [each for key, each in needed.items() if key not in self._prepared]
        self._ask([(each, {"fetch": self._weights(each)}) for each in wanted], [_UNTOUCHED] * untouched)
        self._prepared |= needed.keys()
        if untouched:  # what has been running stays on its host, and an undo must not depend on a registry
            running = self._session.observation.running()
            self._prepared |= {(each.host, each.launch.revision) for each in running}

    def _lookup(self, wanted: Assignment) -> Json:
        launch = wanted.intent.launch
        hub_model = launch.model if follows_hub(launch) and not wanted.intent.commit else None
        return {"refresh": self._goal.refresh, "hubModel": hub_model}

    def _weights(self, wanted: Assignment) -> list[str]:
        """Where nothing of the deployment serves, the engine may as well fetch them as it starts."""
        arguments = fetch_arguments(wanted.intent.launch, wanted.intent.commit)
        running = self._session.observation.running(wanted.deployment)
        serving = [
            (each.host, each.replica.spec.intent) for each in running if each.replica.state in _HAS_LOADED
        ]
        here = (fetch_arguments(i.launch, i.commit) for host, i in serving if i and host == wanted.slot.host)
        return arguments if serving and arguments not in here else []

    def _ask(
        self, requests: Sequence[tuple[Assignment, Json]], remarks: list[str]
    ) -> list[tuple[Assignment, Json]]:
        by_host: dict[str, list[tuple[Assignment, Json]]] = defaultdict(list)
        for each, fields in requests:
            operation = {"op": "prepare", "spec": replica_spec(self._goal.pool, each), **fields}
            operation |= {"pipIndex": self._goal.pool.mirrors.pip_index, "offline": self._offline}
            by_host[each.slot.host].append((each, operation))
        for host, pairs in by_host.items():
            self._progress.waiting(host, "; ".join(dict.fromkeys(_activity(*pair) for pair in pairs)))
        replies = self._session.ask({host: [pair[1] for pair in pairs] for host, pairs in by_host.items()})
        for host in by_host:
            self._progress.waiting(host, None)
        if errors := [f"{host}: {reply.error}" for host, reply in replies.items() if reply.error]:
            raise FleetError("\n".join([*errors, *remarks]))
        return [
            (pair[0], found)
            for host, pairs in by_host.items()
            for pair, found in zip(pairs, replies[host].results, strict=True)
        ]


def _to_start(planned: HostsPlan) -> Iterator[Assignment]:
    yield from (start.wanted for wave in planned.waves for start in wave.starts if start.action != "wait")
    yield from (canary.assignment for trial in planned.trials for canary in trial.canaries if canary.start)


def _activity(wanted: Assignment, operation: Json) -> str:
    launch = wanted.intent.launch
    weights = f", then fetching {launch.model}" if operation.get("fetch") else ""
    if wanted.intent.runtime != "process":
        return f"fetching {launch.image}{weights}"
    engine = (
        f"installing {' '.join(launch.install.pip)}" if launch.install else f"looking for {launch.command[0]}"
    )
    return engine + weights
