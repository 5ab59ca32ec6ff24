"""Keeps the history of a pool's HostProfiles, each of which is tried on one host of a kind first."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpufleet.hardware.table import identify
from gpufleet.model.facts import Facts
from gpufleet.model.gates import GateResult, worst
from gpufleet.model.launch import digest_of_fields
from gpufleet.model.record import Record, SettingsTrial, Verdict
from gpufleet.model.tuning import HostTuning, Settings
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import HISTORY_LENGTH

_SCHEME = "h1"


def settings_revision(goal: Goal) -> str:
    profile = goal.host_profile
    layers = [profile.given(), *([each.when, each.given()] for each in profile.overrides)] if profile else []
    return f"{_SCHEME}-{digest_of_fields(layers)}"


def kind_of(facts: Facts) -> str:
    """Hosts of one kind share a trial."""
    return "+".join(sorted({identify(gpu).name for gpu in facts.gpus})) or "cpu"


def needs_trial(goal: Goal, record: Record, facts: Facts, tuning: HostTuning) -> bool:
    """Repairing drift needs none, nor does a change that only waits for somebody's reboot."""
    takes_effect = any(change.cost != "reboot" or tuning.may_reboot for change in tuning.changes)
    if not takes_effect or tuning.wanted == (tuning.last_good or Settings()) or goal.destroy is not None:
        return False
    latest = next((each for each in reversed(record.settings) if each.hardware == kind_of(facts)), None)
    return not (latest and (latest.revision, latest.verdict) == (settings_revision(goal), "good"))


def settings_waiver(goal: Goal) -> str | None:
    accepted = {each.deployment.rollout.gates.accept for each in goal.deployments}
    return (
        "--skip-gates" if goal.skip_gates else "gates.accept" if settings_revision(goal) in accepted else None
    )


def rejected_settings(goal: Goal, record: Record) -> SettingsTrial | None:
    """The trial that rejected what the documents still say."""
    latest = record.settings[-1] if record.settings else None
    same = latest and (latest.revision, latest.documents) == (settings_revision(goal), _documents(goal))
    return latest if latest and same and latest.is_rejected and not goal.skip_gates else None


def held_settings(record: Record, host: str, tuning: HostTuning) -> Settings:
    """What a host has while no new settings may reach it: its last good ones."""
    latest = record.settings[-1] if record.settings else None
    if latest and latest.host == host and latest.is_unsettled:
        return latest.previous
    return tuning.last_good or Settings()


def begin_trial(
    record: Record, goal: Goal, host: str, facts: Facts, tuning: HostTuning, *, by: str, now: str
) -> Record:
    waived = settings_waiver(goal)
    trial = SettingsTrial(
        revision=settings_revision(goal),
        documents=_documents(goal),
        host=host,
        hardware=kind_of(facts),
        previous=held_settings(record, host, tuning),
        started_at=now,
        by=by,
        waived=waived,
        verdict="good" if waived else "in-progress",
    )
    earlier = finish_trial(record, "superseded").settings[1 - HISTORY_LENGTH :]
    return replace(record, settings=(*_bare(earlier), trial))


def judge_trial(record: Record, results: Sequence[GateResult]) -> Record:
    verdict = worst(each.verdict for each in results)
    reason = "; ".join(f"{each.deployment}: {each.summary}" for each in results if each.verdict != "pass")
    record = _with_latest(record, gates=tuple(results))
    return finish_trial(
        record, "good" if verdict == "pass" else "failed" if verdict == "fail" else verdict, reason or None
    )


def finish_trial(record: Record, verdict: Verdict, reason: str | None = None) -> Record:
    is_open = record.settings and record.settings[-1].verdict == "in-progress"
    return _with_latest(record, verdict=verdict, reason=reason) if is_open else record


def note_trial_undone(record: Record) -> Record:
    """The host has its earlier settings again."""
    if not record.settings or not record.settings[-1].is_unsettled:
        return record
    return _with_latest(finish_trial(record, "superseded", "it was interrupted"), undone=True)


def _with_latest(record: Record, **fields: object) -> Record:
    return replace(record, settings=(*record.settings[:-1], replace(record.settings[-1], **fields)))


def _bare(trials: Iterable[SettingsTrial]) -> Iterable[SettingsTrial]:
    for each in trials:
        gates = tuple(replace(result, checks=(), notes=()) for result in each.gates)
        yield replace(each, previous=Settings(), gates=gates)


def _documents(goal: Goal) -> str:
    return digest_of_fields([each.digest for each in goal.deployments])
