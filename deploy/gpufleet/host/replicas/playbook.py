"""Runs one replica for the gpufleet_replica role, outside any pool."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..errors import HostError
from ..files import Json
from ..site import Site
from . import lifecycle
from .observe import await_replicas
from .prepare import prepare_replica
from .spec import SPEC_VERSION, ReplicaSpec, read_secrets, read_spec
from .supervisors import supervisor_of


def ensure_replica(
    site: Site, given: Json, secrets: dict[str, str], install_agent: Callable[[], None]
) -> Json:
    name, folder = given["name"], site.replica_folder(given["name"])
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name):
        raise HostError("gpufleet_replica_name must be up to 40 lower-case letters, digits and dashes")
    site.require_supervisor()
    if given["state"] == "absent":
        changed = folder.exists()
        if changed and not given["check"]:
            lifecycle.remove_replicas(site, [name])
        return {"changed": changed}
    spec = _spec(site, given, secrets)
    changed = not (
        read_spec(folder) == spec
        and read_secrets(folder) == secrets
        and lifecycle.definition_is_intact(site, name)
        and all(supervisor_of(site).conditions([name])[name])
    )
    if changed and not given["check"]:
        prepare_replica(site, spec, None)
        install_agent()
        lifecycle.start_replica(site, spec, secrets)
        found = await_replicas(site, [name], spec["startSeconds"])[name]
        if found["state"] != "ready":
            raise HostError(
                "\n".join([f"{name} is {found['state']}: {found.get('reason')}", *found.get("log", [])[-40:]])
            )
    return {"changed": changed}


def _spec(site: Site, given: Json, secrets: dict[str, str]) -> ReplicaSpec:
    if not given["model"] or (given["runtime"] != "process" and not given["image"]):
        raise HostError("set gpufleet_replica_model, and for podman or docker gpufleet_replica_image")
    model, port = given["model"], int(given["port"])
    added = ["--served-model-name", given["servedModel"], "--host", given["listen"], "--port", str(port)]
    folders = [{"host": model, "path": model, "readOnly": True}] if model.startswith("/") else []
    return ReplicaSpec(
        version=SPEC_VERSION,
        pool=site.pool,
        deployment=given["name"],
        name=given["name"],
        runtime=given["runtime"],
        argv=[*map(str, given["command"]), model, *map(str, given["args"]), *added],
        env={name: str(value) for name, value in given["env"].items()},
        secrets=sorted(secrets),
        image=given["image"] or None,
        install=None,
        mounts=folders,
        shmMib=16 * 1024,
        containerArgs=list(given["containerArgs"]),
        devices=[{"pci": pci.lower(), "partition": 0} for pci in given["gpus"]],
        listen=given["listen"],
        port=port,
        scheme="http",
        servedModel=given["servedModel"],
        startSeconds=int(given["startSeconds"]),
        drainSeconds=60,
        drainsOnSigterm=False,
        intent=None,
    )
