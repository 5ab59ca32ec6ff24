"""Starts and stops replicas."""

from __future__ import annotations

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import HostError
from ..files import read_json, write_json
from ..site import Site, remove_if_empty
from .launcher import clear_up_after
from .spec import ReplicaSpec, read_secrets, read_spec, write_secrets, write_spec
from .supervisors import supervisor_of


def start_replica(site: Site, spec: ReplicaSpec, secrets: dict[str, str]) -> None:
    """Replaces a replica of the same name, if there is one."""
    folder, supervisor = site.replica_folder(spec["name"]), supervisor_of(site)
    _stop(site, spec["name"])
    site.cache.mkdir(parents=True, exist_ok=True)
    with site.exclusively():
        _refuse_overlap(site, spec)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "run.json").unlink(missing_ok=True)
        write_secrets(folder, secrets)
        write_spec(folder, spec)
    supervisor.start(spec)
    write_json(
        folder / "written.json", {"version": 1, "sha256": _sha256(supervisor.definition(spec["name"]))}
    )


def stop_replicas(site: Site, names: list[str]) -> None:
    """They drain side by side, and keep their places."""
    with ThreadPoolExecutor(max(1, len(names))) as threads:
        list(threads.map(lambda name: _stop(site, name), names))


def remove_replicas(site: Site, names: list[str]) -> None:
    stop_replicas(site, names)
    for name in names:
        if site.replica_folder(name).exists():
            shutil.rmtree(site.replica_folder(name))
    remove_if_empty(site.pool_folder / "replicas")


def secrets_for(site: Site, spec: ReplicaSpec, given: dict[str, str]) -> dict[str, str]:
    """A secret that was not sent keeps the value that this replica, or a sibling, was deployed with."""
    values: dict[str, str] = {}
    for folder in site.replica_folders():
        other = read_spec(folder)
        if other and (other["pool"], other["deployment"]) == (spec["pool"], spec["deployment"]):
            values |= read_secrets(folder)
    values |= read_secrets(site.replica_folder(spec["name"])) | given
    if missing := [name for name in spec["secrets"] if name not in values]:
        raise HostError(f"no value for the secret {', '.join(missing)} was sent, and none is deployed here")
    return {name: values[name] for name in spec["secrets"]}


def definition_is_intact(site: Site, name: str) -> bool:
    """Compared with what was written, not with what this release would write: an upgrade restarts nothing."""
    written = read_json(site.replica_folder(name) / "written.json")
    definition = supervisor_of(site).definition(name)
    return bool(written and definition.exists() and written["sha256"] == _sha256(definition))


def _stop(site: Site, name: str) -> None:
    if spec := read_spec(site.replica_folder(name)):
        supervisor_of(site).stop(spec)
        clear_up_after(site.replica_folder(name))


def _refuse_overlap(site: Site, spec: ReplicaSpec) -> None:
    """The plan has checked this, but another pool's run may have come in between."""
    for folder in site.replica_folders():
        other = read_spec(folder)
        if other is None or folder == site.replica_folder(spec["name"]):
            continue
        clashes = other["port"] == spec["port"] or any(each in other["devices"] for each in spec["devices"])
        # A replica that is stopped lends its place to a canary.
        if not clashes or (
            other["pool"] == site.pool
            and not supervisor_of(site).conditions([other["name"]])[other["name"]][0]
        ):
            continue
        owner = f"{other['name']} of pool {other['pool']}"
        if other["port"] == spec["port"]:
            raise HostError(f"port {spec['port']} belongs to {owner}")
        shared = next(device["pci"] for device in spec["devices"] if device in other["devices"])
        raise HostError(f"GPU {shared} belongs to {owner}")


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
