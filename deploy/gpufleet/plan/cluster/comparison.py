"""Compares a wanted object with the live one, without asking the API server.

The server fills in defaults and webhooks rewrite values, so the two are never simply equal. Each object
carries a stamp instead: a digest of what was sent, and digests of our fields as the server stored them.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpufleet.host.files import Json
from gpufleet.model.plan import Change
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig
from gpufleet.plan.cluster.patch import by_identity, patched
from gpufleet.plan.cluster.scheduling import thousandths
from gpufleet.plan.cluster.workload import digest
from gpufleet.plan.diff import value_changes

_STAMP_VERSION = "1"
_UNSTAMPED = {
    "metadata": {"annotations": {names.APPLIED: None, names.FULL_COUNT: None}},
    "spec": {"replicas": None},
}
# These follow from the inputs, from the other fields, or from how many GPUs happen to be spare.
_DERIVED = {"spec": {"template": None, "strategy": None}}
_QUANTITIES = (".resources.", ".sizeLimit")


class Stamp(NamedTuple):
    version: str
    sent: str
    stored: str
    stored_template: str


def stamped(wanted: Json, dry_run: Json) -> Json:
    """The object to send, given what the server made of it in a dry run."""
    stamp = " ".join([_STAMP_VERSION, _sent(wanted), *_stored(dry_run)])
    return dict(patched(wanted, {"metadata": {"annotations": {names.APPLIED: stamp}}}))


def owner_of(live: Json) -> tuple[str | None, str | None] | None:
    """The pool and the deployment for which gpufleet applied an object, if it did."""
    if not (_field_sets(live) or names.annotation(live, names.APPLIED)):
        return None
    return names.label(live, names.POOL), names.label(live, names.DEPLOYMENT)


def is_outdated(wanted: Json, live: Json) -> bool:
    return _stamp(live).sent != _sent(wanted)


def has_drifted(live: Json) -> bool:
    return _stamp(live).stored != _stored(live)[0]


def template_has_drifted(live: Json) -> bool:
    return _stamp(live).stored_template != _stored(live)[1]


def owned(live: Json) -> Json:
    """The live values of the fields that gpufleet manages. One that someone else changed is theirs now."""
    return dict(_extract(live, next(iter(_field_sets(live)), {})))


def other_managers(live: Json, *path: str) -> list[str]:
    """Who else has set a field under the path."""
    return sorted(
        {
            entry["manager"]
            for entry in dig(live, "metadata", "managedFields") or ()
            if entry["manager"] != names.FIELD_MANAGER
            and entry.get("subresource") != "status"
            and dig(entry.get("fieldsV1"), *(f"f:{name}" for name in path))
        }
    )


def field_changes(wanted: Json, live: Json) -> tuple[Change, ...]:
    """For people to read: where the live object differs, among the fields that are or will be ours."""
    ours, before, after = (_readable(item) for item in (owned(live), live, wanted))
    fields = {change.field for side in (ours, after) for change in value_changes({}, side)}
    return tuple(
        Change(field=_short(change.field), before=change.before, after=change.after)
        for change in value_changes(before, after)
        if change.field in fields and names.INPUTS not in change.field and not _same_value(change)
    )


def _stamp(live: Json) -> Stamp:
    parts = (names.annotation(live, names.APPLIED) or "").split()
    return Stamp(*parts) if len(parts) == len(Stamp._fields) else Stamp("", "", "", "")


def _sent(wanted: Json) -> str:
    # The namespace is left out: naming the one that was the default changes nothing.
    unplaced = patched(wanted, {"metadata": {"namespace": None}})
    return digest(patched(patched(unplaced, _UNSTAMPED), _DERIVED))


def _stored(live: Json) -> tuple[str, str]:
    ours = patched(owned(live), _UNSTAMPED)
    return digest(ours), digest(dig(ours, "spec", "template"))


def _field_sets(live: Json) -> list[Json]:
    return [
        entry["fieldsV1"]
        for entry in dig(live, "metadata", "managedFields") or ()
        if (entry["manager"], entry["operation"]) == (names.FIELD_MANAGER, "Apply") and "fieldsV1" in entry
    ]


def _extract(value: Any, fields: Json) -> Any:
    """The part of a value that a managedFields tree names. A leaf of the tree stands for all below it."""
    if isinstance(value, dict) and fields:
        return {
            name: _extract(item, fields[f"f:{name}"]) for name, item in value.items() if f"f:{name}" in fields
        }
    if isinstance(value, list) and fields:
        return list(_extract_items(value, fields))
    return value


def _extract_items(items: list[Any], fields: Json) -> Iterator[Any]:
    identities = [(name[0], json.loads(name[2:]), below) for name, below in fields.items() if name != "."]
    for item in items:
        for kind, identity, below in identities:
            if identity.items() <= item.items() if kind == "k" else identity == item:
                yield _extract(item, below)


def _readable(item: Json) -> Json:
    body = {name: value for name, value in item.items() if name in ("spec", "type")}
    return dict(_with_maps(body | {"labels": dig(item, "metadata", "labels")}))


def _with_maps(value: Any, field: str = "") -> Any:
    value = by_identity(field, value) or value
    return (
        {name: _with_maps(value[name], name) for name in sorted(value)}
        if isinstance(value, dict)
        else _sorted(value)
    )


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


def _short(field: str) -> str:
    return field.removeprefix("spec.").removeprefix("template.spec.").removeprefix("containers.")


def _same_value(change: Change) -> bool:
    """The server writes 2048Mi as 2Gi, and leaves out what is false or empty."""
    if change.before is None:
        return change.after in ("false", "", "{}", "[]")
    if change.after is None or not any(part in change.field for part in _QUANTITIES):
        return False
    try:
        return thousandths(change.before) == thousandths(change.after)
    except ValueError:
        return False
