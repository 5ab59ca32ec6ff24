"""Stops and starts the replicas of one wave, and waits until they generate."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from gpufleet.engine.failures import explain_exit, last_lines
from gpufleet.host.files import Json
from gpufleet.host.replicas.observe import STOPPED
from gpufleet.model.hosts import Condition
from gpufleet.model.plan import Failure
from gpufleet.plan.hosts.changes import Removal, Start
from gpufleet.plan.hosts.replicas import replica_spec
from gpufleet.rollout.driver import Progress
from gpufleet.spec.objects import Pool
from gpufleet.targets.hosts.session import Session
from gpufleet.targets.hosts.transport import Reply

# The longest that one call waits on a host. Each brings the progress up to date, and costs an Ansible run.
_WAIT_SECONDS = 15
# How long a host may stay silent while its replicas load, which can keep it too busy for SSH.
_SILENCE_SECONDS = 60

Failures = Iterator[tuple[str, Failure]]  # with the deployment's name


def stop(
    session: Session, removals: Sequence[Removal], starts: Sequence[Start], progress: Progress
) -> dict[str, str]:
    """Returns the hosts where it failed, with the reason."""
    replies = session.ask(_stopping(removals, starts, progress))
    for _ in _report_removals(removals, replies, progress):
        pass
    return {host: reply.error for host, reply in replies.items() if reply.error}


def replace(
    session: Session, pool: Pool, removals: Sequence[Removal], starts: Sequence[Start], progress: Progress
) -> Failures:
    operations = _stopping(removals, starts, progress)
    for start in (each for each in starts if each.action != "wait"):
        operations[start.wanted.slot.host].append({"op": "start", "spec": replica_spec(pool, start.wanted)})
        progress.waiting(_subject(start), "replacing" if start.found else "starting")
    replies = session.ask(operations)
    yield from _report_removals(removals, replies, progress)
    started = []
    for start in starts:
        if error := replies.get(start.wanted.slot.host, Reply()).error:
            progress.waiting(_subject(start), None)
            yield start.wanted.deployment, Failure(subject=_subject(start), message=error)
        else:
            started.append(start)
    yield from _until_ready(session, started, progress)


def _stopping(
    removals: Sequence[Removal], starts: Sequence[Start], progress: Progress
) -> dict[str, list[Json]]:
    stopped: dict[str, list[str]] = defaultdict(list)
    for host, name in [
        *(r.key for r in removals),
        *(s.wanted.key for s in starts if s.found and s.action != "wait"),
    ]:
        stopped[host].append(name)
    operations = defaultdict(
        list, {host: [{"op": "stop", "names": names}] for host, names in stopped.items()}
    )
    for host, name in (each.key for each in removals):
        operations[host].append({"op": "remove", "names": [name]})
        progress.waiting(f"{name} on {host}", "draining")
    return operations


def _report_removals(
    removals: Sequence[Removal], replies: Mapping[str, Reply], progress: Progress
) -> Failures:
    for removal in removals:
        subject = f"{removal.found.spec.name} on {removal.host}"
        progress.waiting(subject, None)
        if error := replies[removal.host].error:
            yield removal.found.spec.deployment, Failure(subject=subject, message=error)
        else:
            progress.event(f"{subject} is removed")


def _until_ready(session: Session, starts: list[Start], progress: Progress) -> Failures:
    began = time.monotonic()
    heard = {start.wanted.slot.host: began for start in starts}
    while starts:
        names: dict[str, list[str]] = defaultdict(list)
        for start in starts:
            names[start.wanted.slot.host].append(start.wanted.slot.name)
        replies = session.ask(
            {host: [{"op": "wait", "names": each, "seconds": _WAIT_SECONDS}] for host, each in names.items()}
        )
        now = time.monotonic()
        heard |= {host: now for host, reply in replies.items() if not reply.error}
        waiting, failed = [], set()
        for start in starts:
            host, subject = start.wanted.slot.host, _subject(start)
            condition = _condition(start, replies[host], patient=now - heard[host] < _SILENCE_SECONDS)
            if message := _why_failed(start, condition, now - began):
                failed.add(start.wanted.deployment)
                yield (
                    start.wanted.deployment,
                    Failure(subject=subject, message=message, log=last_lines(condition.log)),
                )
            elif condition.state == "ready":
                progress.event(f"{subject} is ready after {now - began:.0f} s: {condition.reason}")
            else:
                waiting.append(start)
                progress.waiting(
                    subject, "".join(last_lines(condition.log)[-1:]) or condition.reason or "starting"
                )
        # One failed start is enough to judge a deployment; its other replicas are not waited for.
        remaining = [start for start in waiting if start.wanted.deployment not in failed]
        for subject in set(map(_subject, starts)) - set(map(_subject, remaining)):
            progress.waiting(subject, None)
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
