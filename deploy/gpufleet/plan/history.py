"""Keeps a deployment's history of rollouts."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpufleet.model.gates import GateResult, worst
from gpufleet.model.launch import Launch, combined_revision
from gpufleet.model.record import DeploymentRecord, Rollout, Verdict
from gpufleet.plan.goal import Wanted

HISTORY_LENGTH = 20
# The evidence of older rollouts is dropped, so that a pool's record fits into a ConfigMap.
_WITH_EVIDENCE = 3


def unproven(record: DeploymentRecord, launches: Mapping[str, Launch]) -> list[str]:
    """The GPU types on which these launches are neither the last good ones nor have passed their gates."""
    good, latest = record.last_good, record.latest
    passed = latest.passed if latest and latest.verdict == "in-progress" else ()
    return [
        hardware
        for hardware, launch in sorted(launches.items())
        if not (good and good.holds(launch, record.pins))
        and not (latest and hardware in passed and latest.holds(launch, record.pins))
    ]


def needs_gates(wanted: Wanted, record: DeploymentRecord, launches: Mapping[str, Launch]) -> list[str]:
    """The GPU types that need a canary."""
    return [] if wanted.replay or wanted.waiver(launches) else unproven(record, launches)


def begin_rollout(
    record: DeploymentRecord,
    launches: Mapping[str, Launch],
    *,
    by: str,
    now: str,
    wanted: Wanted | None = None,
    replicas: Mapping[str, int] | None = None,
) -> DeploymentRecord:
    """Notes that these launches are being rolled out. Scaling, repair, undoing and resuming add no entry."""
    if not launches or (wanted and wanted.replay and not wanted.rolls_back):
        return record
    waived, latest = wanted.waiver(launches) if wanted else None, record.latest
    rollout = Rollout(
        revision=combined_revision(launches.values()),
        launches=dict(launches),
        pins=record.pins.of(launches.values()),
        replicas=dict(replicas or {}),
        source=wanted.revision_digest if wanted else None,
        started_at=now,
        by=by,
        documents=wanted.digest if wanted else None,
        waived=waived,
        passed=tuple(sorted(launches)) if waived else (),
    )
    if latest and _continues(record, launches):
        resumed = replace(
            latest, launches=latest.launches | rollout.launches, pins=rollout.pins, replicas=rollout.replicas
        )
        if waived and latest.verdict == "in-progress" and unproven(record, launches):
            resumed = replace(resumed, waived=waived, passed=rollout.passed)
        return _with_latest(record, resumed)
    return _trimmed(replace(record, history=(*finish_rollout(record, "superseded").history, rollout)))


def note_gates(record: DeploymentRecord, results: Sequence[GateResult]) -> DeploymentRecord:
    """Adds one canary's results. Unless all of them pass, that ends the rollout."""
    assert record.latest
    verdict = worst(each.verdict for each in results)
    passed = {*record.latest.passed, *(each.hardware for each in results if verdict == "pass")}
    noted = replace(record.latest, gates=(*record.latest.gates, *results), passed=tuple(sorted(passed)))
    if verdict == "pass":
        return _with_latest(record, noted)
    reason = "; ".join(each.summary for each in results if each.verdict == verdict)
    return finish_rollout(_with_latest(record, noted), "failed" if verdict == "fail" else verdict, reason)


def finish_rollout(record: DeploymentRecord, verdict: Verdict, reason: str | None = None) -> DeploymentRecord:
    if not record.latest or record.latest.verdict != "in-progress":
        return record
    return _with_latest(record, replace(record.latest, verdict=verdict, reason=reason))


def note_undone(record: DeploymentRecord) -> DeploymentRecord:
    """The last good revision runs again."""
    latest = record.latest
    return _with_latest(record, replace(latest, undone=True)) if latest and latest.is_rejected else record


def is_settled(record: DeploymentRecord, launches: Mapping[str, Launch]) -> bool:
    """Whether the history has nothing to learn from a run that finds these launches running."""
    good = record.last_good
    if not launches or not good:
        return not launches
    same = good.revision == combined_revision(launches.values()) and not unproven(record, launches)
    return same and not record.is_unsettled


def _continues(record: DeploymentRecord, launches: Mapping[str, Launch]) -> bool:
    latest = record.latest
    if not latest or latest.revision != combined_revision(launches.values()):
        return False
    if latest.verdict == "in-progress":
        return not latest.pins.contradict(record.pins)
    return latest.verdict == "good" and not unproven(record, launches)


def _with_latest(record: DeploymentRecord, rollout: Rollout) -> DeploymentRecord:
    return replace(record, history=(*record.history[:-1], rollout))


def _trimmed(record: DeploymentRecord) -> DeploymentRecord:
    recent, good = record.history[-HISTORY_LENGTH:], record.last_good
    kept = recent if good is None or good in recent else (good, *recent[1:])
    bare = (
        replace(each, gates=tuple(replace(result, checks=(), notes=()) for result in each.gates))
        for each in kept[:-_WITH_EVIDENCE]
    )
    return replace(record, history=(*bare, *kept[-_WITH_EVIDENCE:]))
