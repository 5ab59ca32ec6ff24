"""Keeps a deployment's history of rollouts."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpufleet.model.launch import Launch, combined_revision
from gpufleet.model.record import DeploymentRecord, Pins, Rollout, Verdict

HISTORY_LENGTH = 20


def begin_rollout(
    record: DeploymentRecord, launches: Mapping[str, Launch], *, by: str, now: str
) -> DeploymentRecord:
    """Notes that these launches are being rolled out. Scaling, repair and resuming add no entry."""
    if not launches:
        return record
    revision, pins = combined_revision(launches.values()), _pins_of(launches, record.pins)
    history = record.history
    if history and history[-1].revision == revision and not _moved(history[-1].pins, pins):
        if history[-1].verdict != "failed":
            resumed = replace(history[-1], launches=dict(launches), pins=pins)
            return replace(record, history=(*history[:-1], resumed))
    else:
        history = finish_rollout(record, "superseded").history
    rollout = Rollout(revision=revision, launches=dict(launches), pins=pins, started_at=now, by=by)
    return _trimmed(replace(record, history=(*history, rollout)))


def finish_rollout(record: DeploymentRecord, verdict: Verdict, reason: str | None = None) -> DeploymentRecord:
    if not record.history or record.history[-1].verdict != "in-progress":
        return record
    finished = replace(record.history[-1], verdict=verdict, reason=reason)
    return replace(record, history=(*record.history[:-1], finished))


def is_settled(record: DeploymentRecord, launches: Mapping[str, Launch]) -> bool:
    """Whether the history already ends with these launches, judged good."""
    if not launches:
        return True
    latest = record.history[-1] if record.history else None
    return bool(
        latest and (latest.revision, latest.verdict) == (combined_revision(launches.values()), "good")
    )


def _pins_of(launches: Mapping[str, Launch], pins: Pins) -> Pins:
    images, models = {each.image for each in launches.values()}, {each.model for each in launches.values()}
    return Pins(
        images={name: digest for name, digest in pins.images.items() if name in images},
        commits={name: commit for name, commit in pins.commits.items() if name in models},
    )


def _moved(before: Pins, after: Pins) -> bool:
    old, new = before.images | before.commits, after.images | after.commits
    return any(old[name] != new[name] for name in old.keys() & new.keys())


def _trimmed(record: DeploymentRecord) -> DeploymentRecord:
    recent, good = record.history[-HISTORY_LENGTH:], record.last_good
    return replace(record, history=recent if good is None or good in recent else (good, *recent[1:]))
