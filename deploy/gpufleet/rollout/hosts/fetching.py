"""Gets images and environments onto the hosts, and pins what each name stands for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpufleet.engine.command import follows_hub
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.record import Pins
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.planner import HostsPlan
from gpufleet.plan.hosts.replicas import Assignment, replica_spec
from gpufleet.rollout.driver import Progress
from gpufleet.targets.hosts.session import Session


def find_pins(session: Session, goal: Goal, planned: HostsPlan, progress: Progress) -> dict[str, Pins]:
    """Asks one host about each new image or model, so that all the hosts then get the same."""
    pins = {name: planned.record.deployments[name].pins for name in planned.launches}
    samples: dict[tuple[str, str | None, str], Assignment] = {}
    for each in planned.assignments if goal.refresh else _to_start(planned):
        intent = replace(each.intent, image_pin=None, commit=None) if goal.refresh else each.intent
        lacks_image = intent.runtime != "process" and not intent.image_pin
        if lacks_image or (follows_hub(intent.launch) and not intent.commit):
            samples.setdefault(
                (each.deployment, intent.launch.image, intent.launch.model), replace(each, intent=intent)
            )
    for each, found in _fetch(session, goal, list(samples.values()), progress, pinning=True):
        old, launch = pins[each.deployment], each.intent.launch
        pins[each.deployment] = Pins(
            images=old.images | ({launch.image: found["image"]} if launch.image and found["image"] else {}),
            commits=old.commits | ({launch.model: found["commit"]} if found["commit"] else {}),
        )
    return pins


def prepare(session: Session, goal: Goal, planned: HostsPlan, progress: Progress) -> None:
    one_of_each = {(each.slot.host, each.deployment, each.slot.hardware): each for each in _to_start(planned)}
    _fetch(session, goal, list(one_of_each.values()), progress, pinning=False)


def _to_start(planned: HostsPlan) -> Iterable[Assignment]:
    return (start.wanted for wave in planned.waves for start in wave.starts if start.action != "wait")


def _fetch(
    session: Session, goal: Goal, assignments: Sequence[Assignment], progress: Progress, pinning: bool
) -> list[tuple[Assignment, Json]]:
    by_host: dict[str, list[Assignment]] = defaultdict(list)
    for each in assignments:
        by_host[each.slot.host].append(each)
    for host, wanted in by_host.items():
        progress.waiting(host, "; ".join(dict.fromkeys(map(_activity, wanted))))
    replies = session.ask(
        {host: [_operation(goal, each, pinning) for each in wanted] for host, wanted in by_host.items()}
    )
    for host in by_host:
        progress.waiting(host, None)
    if errors := [f"{host}: {reply.error}" for host, reply in replies.items() if reply.error]:
        raise FleetError("\n".join([*errors, "No replica was touched."]))
    return [
        pair for host, wanted in by_host.items() for pair in zip(wanted, replies[host].results, strict=True)
    ]


def _operation(goal: Goal, wanted: Assignment, pinning: bool) -> Json:
    launch = wanted.intent.launch
    return {
        "op": "prepare",
        "spec": replica_spec(goal.pool, wanted),
        "pipIndex": goal.pool.mirrors.pip_index,
        "refresh": pinning and goal.refresh,
        "hubModel": launch.model if pinning and follows_hub(launch) and not wanted.intent.commit else None,
        "offline": goal.offline and not goal.pool.mirrors.hub_endpoint,
    }


def _activity(wanted: Assignment) -> str:
    launch = wanted.intent.launch
    if wanted.intent.runtime != "process":
        return f"fetching {launch.image}"
    return (
        f"installing {' '.join(launch.install.pip)}" if launch.install else f"looking for {launch.command[0]}"
    )
