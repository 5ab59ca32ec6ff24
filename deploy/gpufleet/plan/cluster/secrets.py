"""Secrets reach pods by reference. Values from this machine go into one Secret for each deployment."""

import base64
import hashlib
import hmac
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.launch import Launch, SecretRef
from gpufleet.model.record import DeploymentRecord
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig
from gpufleet.plan.goal import Wanted
from gpufleet.spec.objects import ModelDeployment


def secret_sources(deployment: str, secrets: Mapping[str, SecretRef]) -> dict[str, tuple[str, str]]:
    """The Secret and the key behind each variable."""
    return {
        variable: (given.name, given.key or variable)
        if (given := reference.kubernetes_secret)
        else (names.secret_name(deployment), variable)
        for variable, reference in sorted(secrets.items())
    }


def with_replayed_secrets(wanted: Wanted) -> Wanted:
    """A recorded revision needs the secrets that it had, whatever the document names now."""
    launch = next(iter(wanted.replay.values()), None)
    return (
        replace(wanted, deployment=replace(wanted.deployment, secrets=launch.secrets)) if launch else wanted
    )


def earlier_secrets(record: DeploymentRecord, launches: Collection[Launch]) -> Mapping[str, SecretRef]:
    """Those of the good revision before these launches, to which an undo or a rollback would go."""
    revisions = {launch.revision for launch in launches}
    for rollout in (each for each in reversed(record.history) if each.verdict == "good"):
        if revisions.isdisjoint(launch.revision for launch in rollout.launches.values()):
            return next(iter(rollout.launches.values())).secrets
    return {}


def own_data(
    secrets: Mapping[str, SecretRef], available: Mapping[str, str], live: Json | None
) -> dict[str, str]:
    """What a deployment's Secret should hold. A value that is not available here stays as deployed."""
    values = (dig(live, "data") or {}) | {
        name: base64.b64encode(value.encode(errors="surrogateescape")).decode()
        for name, value in available.items()
    }
    return {
        name: values[name]
        for name, reference in secrets.items()
        if not reference.kubernetes_secret and name in values
    }


def missing_secrets(deployment: ModelDeployment, secrets: Mapping[str, Json]) -> Iterator[str]:
    for variable, (name, key) in secret_sources(deployment.name, deployment.secrets).items():
        reference, secret = deployment.secrets[variable], secrets.get(name)
        if dig(secret, "data", key) is not None:
            continue
        if not reference.kubernetes_secret:
            yield f"secret {variable} has no value here and none deployed; {reference.remedy}"
        elif secret is None:
            yield f"secret {variable}: the namespace has no Secret {name}"
        else:
            yield f"secret {variable}: Secret {name} has no key {key}"


def secrets_stamp(deployment: ModelDeployment, secrets: Mapping[str, Json]) -> str | None:
    """Keyed by each Secret's uid, so that whoever may only read pods cannot test guesses against it."""
    stamp = hashlib.sha256()
    for name, key in secret_sources(deployment.name, deployment.secrets).values():
        uid, value = dig(secrets.get(name), "metadata", "uid"), dig(secrets.get(name), "data", key)
        stamp.update(hmac.digest((uid or "").encode(), (value or "").encode(), "sha256"))
    return stamp.hexdigest() if deployment.secrets else None


def decoded(secret: Json | None, key: str) -> str | None:
    value = dig(secret, "data", key)
    return base64.b64decode(value).decode(errors="replace") if value else None
