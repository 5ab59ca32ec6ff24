"""Decides for each object whether it must be written, and words the step."""

from dataclasses import dataclass

import msgspec

from gpufleet.host.files import Json
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Action, Change, Step
from gpufleet.model.record import DeploymentRecord
from gpufleet.plan.cluster import comparison, names, objects
from gpufleet.plan.cluster.names import dig, key_of, label
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.sizing import Share
from gpufleet.plan.diff import launch_changes

_HIDDEN = "(hidden)"


@dataclass(frozen=True)
class Write:
    body: Json
    step: Step


def plain_write(wanted: Json, live: Json | None, record: DeploymentRecord) -> Write | None:
    if live is None:
        return _write(wanted, "create", _if_lost(wanted, record))
    if not (comparison.is_outdated(wanted, live) or comparison.has_drifted(live)):
        return None
    return _write(wanted, "update", _drift(live), comparison.field_changes(wanted, live))


def secret_write(wanted: Json, live: Json | None) -> Write | None:
    """A Secret carries no stamp, because a digest of its values could be tested against guesses."""
    before, after = dig(live, "data") or {}, wanted["data"]
    ours = dig(comparison.owned(live), "data") or {} if live else {}
    changes = tuple(
        Change(
            field=key,
            before=_HIDDEN if key in before else None,
            after="(new value)" if key in after else None,
        )
        for key in sorted({*ours, *after})
        if before.get(key) != after.get(key)
    )
    return _write(wanted, "update" if live else "create", "", changes) if changes else None


def workload_write(share: Share, batch: int | str, record: DeploymentRecord) -> Write | None:
    live, launch = share.live, share.workload.launch
    body = _body(share, batch)
    counted = (
        Change(field="replicas", before=str(share.live_count) if live else None, after=str(share.count)),
    )
    if live is None:
        detail = _if_lost(body, record) or f"{_replicas(share.count)} of revision {launch.revision}"
        return _write(body, "create", detail, counted + launch_changes(None, launch))
    recounted = counted if share.count != share.live_count else ()
    if not (
        share.restarts or recounted or comparison.is_outdated(body, live) or comparison.has_drifted(live)
    ):
        return None
    if before := _earlier_launch(share, record):
        changes = recounted + launch_changes(before, launch)
    else:
        changes = comparison.field_changes(
            patched(body, {"spec": {"strategy": live["spec"]["strategy"]}}), live
        )
    if not share.restarts:
        return _write(body, "update", _drift(live), changes)
    cause = _drift(live) or ("" if changes else "a secret changed")
    return _write(body, "restart", "; ".join(filter(None, [cause, _manner(share, batch)])), changes)


def scaled(live: Json, count: int, full_count: int | None = None) -> Json:
    """The live Deployment with another count and nothing else changed. It notes a count to come back to."""
    annotations = {names.FULL_COUNT: None if full_count is None else str(full_count)}
    metadata = {"name": names.name_of(live), "annotations": annotations}
    change = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata,
        "spec": {"replicas": count},
    }
    return dict(patched(comparison.owned(live), change))


def _body(share: Share, batch: int | str) -> Json:
    ours = comparison.owned(share.live) if share.live else {}
    # Leaving out a count that is still ours alone would make the server reset it to 1.
    handed_over = share.is_external and dig(ours, "spec", "replicas") is None
    strategy = objects.update_strategy(batch, share.spare)
    body = objects.deployment_object(share.workload, None if handed_over else share.count, strategy)
    body["metadata"]["annotations"] = {
        names.OFFER: msgspec.json.encode(share.workload.offer, order="sorted").decode()
    }
    if share.live and not share.restarts:
        # As an earlier gpufleet worded it, and in the manner in which it may still be rolling out.
        body["spec"]["template"] = ours["spec"]["template"]
        if not comparison.has_drifted(share.live) and share.count <= share.live_count:
            body["spec"]["strategy"] = ours["spec"]["strategy"]
    return body


def _earlier_launch(share: Share, record: DeploymentRecord) -> Launch | None:
    """The launch that runs now, if it is another revision and the history has it."""
    wanted, running = share.workload.launch, label(share.live or {}, names.REVISION)
    launches = (rollout.launches.get(wanted.hardware) for rollout in record.history)
    return next((each for each in launches if each and wanted.revision != each.revision == running), None)


def _manner(share: Share, batch: int | str) -> str:
    if share.spare:
        return f"starts {_replicas(share.spare)} at a time before stopping old ones"
    return f"stops {_replicas(batch)} at a time first, as nothing is spare"


def _replicas(count: int | str) -> str:
    return f"{count} of the replicas" if isinstance(count, str) else f"{count} replica{'s' * (count != 1)}"


def _if_lost(wanted: Json, record: DeploymentRecord) -> str:
    return "drift: it is gone" if key_of(wanted) in record.objects and record.last_good else ""


def _drift(live: Json) -> str:
    if not comparison.has_drifted(live):
        return ""
    managers = comparison.other_managers(live, "spec")
    return f"drift: changed by {', '.join(managers)}" if managers else "drift"


def _write(body: Json, action: Action, detail: str, changes: tuple[Change, ...] = ()) -> Write:
    deployment = label(body, names.DEPLOYMENT)
    return Write(
        body, Step(action=action, subject=key_of(body), deployment=deployment, detail=detail, changes=changes)
    )
