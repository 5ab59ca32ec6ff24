"""Stops and starts the replicas of one wave, and waits until they generate."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from gpufleet.engine.failures import explain_exit, last_lines
from gpufleet.host.files import Json
from gpufleet.host.replicas.observe import STOPPED
from gpufleet.model.hosts import Condition, Running
from gpufleet.model.plan import Failure
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.changes import Removal, Start
from gpufleet.plan.hosts.replicas import replica_spec
from gpufleet.rollout.driver import Progress
from gpufleet.targets.hosts.session import Session
from gpufleet.targets.hosts.transport import Reply

# The longest that one call waits on a host. Each brings the progress up to date, and costs an Ansible run.
_WAIT_SECONDS = 15
# How long a host may stay silent while its replicas load, which can keep it too busy for SSH.
_SILENCE_SECONDS = 60
_STARTING_PER_HOST = 8


@dataclass(frozen=True)
class Setback:
    deployment: str
    failure: Failure
    blames_engine: bool = False  # rather than its host or the way there


def replaced_by(starts: Sequence[Start]) -> list[Running]:
    return [
        Running(each.wanted.slot.host, each.found) for each in starts if each.found and each.action != "wait"
    ]


class Replicas:
    def __init__(self, session: Session, goal: Goal, progress: Progress) -> None:
        self._session, self._pool, self._progress = session, goal.pool, progress
        self._limits = {each.name: each.deployment.rollout.max_starting_per_host for each in goal.deployments}

    def stop(self, replicas: Sequence[Running], removals: Sequence[Removal] = ()) -> dict[str, str]:
        """Returns the hosts where it failed, with the reason. A stopped replica keeps its secrets."""
        replies = self._ask(self._stopping(replicas, removals), replicas, removals)
        return {host: reply.error for host, reply in replies.items() if reply.error}

    def replace(
        self, removals: Sequence[Removal], starts: Sequence[Start]
    ) -> tuple[list[Start], list[Setback]]:
        """Returns the replicas that became ready, and what went wrong."""
        ready: list[Start] = []
        setbacks: list[Setback] = []
        stopped = replaced_by(starts)
        while stopped or removals or starts:
            batch, starts = self._batch(starts)
            operations = self._stopping(stopped, removals)
            for start in (each for each in batch if each.action != "wait"):
                spec = replica_spec(self._pool, start.wanted)
                operations[start.wanted.slot.host].append({"op": "start", "spec": spec})
            replies = self._ask(operations, stopped, removals)
            subjects = [(each.host, each.found.spec.deployment, each.found.spec.name) for each in removals]
            subjects += [
                (each.wanted.slot.host, each.wanted.deployment, each.wanted.slot.name) for each in batch
            ]
            for host, deployment, name in subjects:
                if error := replies.get(host, Reply()).error:
                    setbacks.append(Setback(deployment, Failure(subject=f"{name} on {host}", message=error)))
            started = [each for each in batch if not replies.get(each.wanted.slot.host, Reply()).error]
            setbacks += self._until_ready(started, ready)
            failed = {each.deployment for each in setbacks}
            stopped, removals, starts = [], (), [s for s in starts if s.wanted.deployment not in failed]
        return ready, setbacks

    def _batch(self, starts: Sequence[Start]) -> tuple[list[Start], list[Start]]:
        """Many loads at once would fight over a host's disk, memory and compilers."""
        now: list[Start] = []
        later: list[Start] = []
        starting: Counter[str] = Counter()
        for start in starts:
            limit = self._limits.get(start.wanted.deployment) or _STARTING_PER_HOST
            fits = starting[start.wanted.slot.host] < limit
            starting[start.wanted.slot.host] += fits
            (now if fits else later).append(start)
        return now, later

    def _stopping(self, replicas: Sequence[Running], removals: Sequence[Removal]) -> dict[str, list[Json]]:
        names: dict[str, list[str]] = defaultdict(list)
        for host, name in [*(each.key for each in replicas), *(each.key for each in removals)]:
            names[host].append(name)
            self._progress.waiting(f"{name} on {host}", "draining")
        operations = defaultdict(
            list, {host: [{"op": "stop", "names": each}] for host, each in names.items()}
        )
        for host, name in (each.key for each in removals):
            operations[host].append({"op": "remove", "names": [name]})
        return operations

    def _ask(
        self, operations: dict[str, list[Json]], stopped: Sequence[Running], removals: Sequence[Removal]
    ) -> dict[str, Reply]:
        replies = self._session.ask(operations)
        for host, name in [*(each.key for each in stopped), *(each.key for each in removals)]:
            self._progress.waiting(f"{name} on {host}", None)
        for host, name in (each.key for each in removals if not replies[each.host].error):
            self._progress.event(f"{name} on {host} is removed")
        return replies

    def _until_ready(self, starts: list[Start], ready: list[Start]) -> Iterator[Setback]:
        began = time.monotonic()
        heard = {start.wanted.slot.host: began for start in starts}
        for start in starts:
            self._progress.waiting(_subject(start), "starting")
        while starts:
            names: dict[str, list[str]] = defaultdict(list)
            for start in starts:
                names[start.wanted.slot.host].append(start.wanted.slot.name)
            replies = self._session.ask(
                {
                    host: [{"op": "wait", "names": each, "seconds": _WAIT_SECONDS}]
                    for host, each in names.items()
                }
            )
            now = time.monotonic()
            heard |= {host: now for host, reply in replies.items() if not reply.error}
            waiting, failed = [], set()
            for start in starts:
                host, subject = start.wanted.slot.host, _subject(start)
                condition = _condition(start, replies[host], patient=now - heard[host] < _SILENCE_SECONDS)
                log = last_lines(condition.log)
                if message := _why_failed(start, condition, now - began):
                    failed.add(start.wanted.deployment)
                    is_meddled_with = condition.state == "unknown" or condition.reason == STOPPED
                    failure = Failure(subject=subject, message=message, log=log)
                    yield Setback(start.wanted.deployment, failure, blames_engine=not is_meddled_with)
                elif condition.state == "ready":
                    ready.append(start)
                    self._progress.event(f"{subject} is ready after {now - began:.0f} s: {condition.reason}")
                else:
                    waiting.append(start)
                    self._progress.waiting(subject, "".join(log[-1:]) or condition.reason or "starting")
            # One failed start is enough to judge a deployment; its other replicas are not waited for.
            remaining = [start for start in waiting if start.wanted.deployment not in failed]
            for subject in set(map(_subject, starts)) - set(map(_subject, remaining)):
                self._progress.waiting(subject, None)
            starts = remaining
            if any(reply.error for reply in replies.values()):
                time.sleep(1)


def _condition(start: Start, reply: Reply, patient: bool) -> Condition:
    if reply.error:
        return Condition(state="starting" if patient and reply.unreachable else "unknown", reason=reply.error)
    gone = {"state": "unknown", "reason": "something else has removed it"}
    return msgspec.convert(reply.results[0].get(start.wanted.slot.name, gone), Condition)


def _why_failed(start: Start, condition: Condition, elapsed: float) -> str | None:
    crashes_before = start.found.crashes if start.found and start.action == "wait" else 0
    if condition.state == "ready":
        return None
    if condition.state in ("failed", "unknown") or condition.crashes > crashes_before:
        return explain_exit(condition.reason, condition.log)
    if condition.state == "down" and condition.reason == STOPPED:
        return "something else has stopped it"
    if elapsed > (limit := start.wanted.intent.launch.start_seconds):
        return f"it made no token within the startTimeout of {limit:g} s"
    return None


def _subject(start: Start) -> str:
    return f"{start.wanted.slot.name} on {start.wanted.slot.host}"
