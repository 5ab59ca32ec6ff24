"""From a slot and a launch to what a host runs."""

import math
from typing import Any

import msgspec

from gpufleet.engine import command
from gpufleet.engine.images import image_reference
from gpufleet.host.replicas.spec import SPEC_VERSION, ReplicaSpec
from gpufleet.model.base import Value
from gpufleet.model.hosts import Intent, Running
from gpufleet.model.launch import Launch
from gpufleet.model.record import Pins, Slot
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.spec.units import seconds

EVERY_ADDRESS = ("0.0.0.0", "::")


class Assignment(Value, frozen=True, kw_only=True):
    """A replica as it should be."""

    deployment: str
    slot: Slot
    intent: Intent

    @property
    def key(self) -> tuple[str, str]:
        return self.slot.host, self.slot.name


def runtime_of(pool: Pool, launch: Launch) -> str:
    if pool.ssh:
        return pool.ssh.runtime or ("podman" if launch.image else "process")
    return pool.local.runtime if pool.local else "process"


def default_listen(pool: Pool) -> str:
    return "0.0.0.0" if pool.ssh else "127.0.0.1"


def listen_address(pool: Pool, deployment: ModelDeployment) -> str:
    return deployment.listen or default_listen(pool)


def assign(pool: Pool, deployment: ModelDeployment, slot: Slot, launch: Launch, pins: Pins) -> Assignment:
    runtime = runtime_of(pool, launch)
    intent = Intent(
        launch=launch,
        runtime=runtime,
        listen=listen_address(pool, deployment),
        drain_seconds=math.ceil(seconds(deployment.rollout.drain_timeout)),
        weight_cache=pool.weight_cache,
        image_pin=None if runtime == "process" else pins.images.get(launch.image or ""),
        commit=pins.commits.get(launch.model) if command.follows_hub(launch) else None,
    )
    return Assignment(deployment=deployment.name, slot=slot, intent=intent)


def as_it_runs(running: Running) -> Assignment:
    spec, hardware = running.replica.spec, running.launch.hardware
    assert spec.intent
    slot = Slot(name=spec.name, host=running.host, port=spec.port, hardware=hardware, devices=spec.devices)
    return Assignment(deployment=spec.deployment, slot=slot, intent=spec.intent)


def replica_spec(pool: Pool, assignment: Assignment) -> ReplicaSpec:
    slot, intent, launch = assignment.slot, assignment.intent, assignment.intent.launch
    is_process = intent.runtime == "process"
    return ReplicaSpec(
        version=SPEC_VERSION,
        pool=pool.name,
        deployment=assignment.deployment,
        name=slot.name,
        runtime=intent.runtime,
        argv=command.serving_argv(
            launch,
            listen=intent.listen,
            port=slot.port,
            drain_seconds=intent.drain_seconds,
            commit=intent.commit,
        ),
        env=command.serving_env(launch, pool.mirrors),
        secrets=sorted(launch.secrets),
        image=None if is_process else _image(pool, intent),
        install=_plain(launch.install) if is_process else None,
        mounts=[
            {"host": m.host, "path": m.target, "readOnly": m.read_only} for m in command.all_mounts(launch)
        ],
        shmMib=command.shared_memory_mib(launch),
        containerArgs=list(launch.container.args),
        devices=_plain(slot.devices),
        listen=intent.listen,
        port=slot.port,
        scheme=command.url_scheme(launch),
        servedModel=command.served_model(launch),
        startSeconds=launch.start_seconds,
        drainSeconds=intent.drain_seconds,
        drainsOnSigterm=command.drains_on_sigterm(launch),
        intent=_plain(intent),
    )


def _image(pool: Pool, intent: Intent) -> str:
    pin = intent.image_pin
    if pin and pin.startswith("id:"):  # an image that no registry knows
        return f"sha256:{pin.removeprefix('id:')}"
    return image_reference(intent.launch.image or "", pool.mirrors.registry, pin)


def _plain(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))
