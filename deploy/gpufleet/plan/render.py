"""What the documents amount to, worked out without contacting a pool."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpufleet.engine.command import intended_argv
from gpufleet.engine.images import image_reference
from gpufleet.engine.resolve import resolve
from gpufleet.hardware.table import Hardware
from gpufleet.host.replicas.unit import render_unit, unit_name
from gpufleet.host.site import SYSTEM_CACHE, Site
from gpufleet.model.errors import InputError
from gpufleet.model.launch import Launch
from gpufleet.model.record import Pins, Slot
from gpufleet.plan.checks import named_hardware
from gpufleet.plan.cluster.render import render_objects
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.hosts.replicas import assign, replica_spec, runtime_of
from gpufleet.spec.objects import ModelProfile, Pool

Item = dict[str, Any]


def command_of(profile: ModelProfile, hardware: Hardware) -> Item:
    launch = resolve(profile, hardware)
    return {
        "name": profile.name,
        "hardware": hardware.name,
        "model": launch.model,
        "image": launch.image,
        "argv": intended_argv(launch),
        "env": launch.env,
        "gpus": launch.gpus,
    }


def units_of(goal: Goal, hardware: Hardware | None) -> list[Item]:
    """The first replica's unit on each GPU type. The others differ only in name and port."""
    pool = goal.pool
    site = Site(pool.name, cache=Path(pool.weight_cache or SYSTEM_CACHE), python="/usr/bin/python3")
    units = []
    for wanted in goal.deployments:
        for number, kind in enumerate(_hardware_for(pool, wanted, hardware)):
            launch = wanted.launch_on(kind)
            if runtime_of(pool, launch) != "process" and not launch.image:
                raise InputError(f"{wanted.profile.name} has no engine.image, which pool {pool.name} needs")
            slot = Slot(
                name=f"{wanted.name}-{number}", host="", port=wanted.deployment.port, hardware=kind.name
            )
            unit = render_unit(
                site, replica_spec(pool, assign(pool, wanted.deployment, slot, launch, Pins()))
            )
            units.append({"name": unit_name(pool.name, slot.name), "hardware": kind.name, "unit": unit})
    return units


def objects_of(goal: Goal, hardware: Hardware | None) -> list[Item]:
    return [
        item
        for wanted in goal.deployments
        for item in render_objects(
            replace(goal, deployments=(wanted,)), _hardware_for(goal.pool, wanted, hardware)
        )
    ]


def artifacts_of(goals: Sequence[Goal], hardware: Hardware | None) -> list[Item]:
    """All that a site with no internet must mirror, by its public name."""
    found = {
        artifact
        for goal in goals
        for wanted in goal.deployments
        for kind in _hardware_for(goal.pool, wanted, hardware)
        for artifact in _artifacts(goal.pool, wanted.launch_on(kind))
    }
    return [{"kind": kind, "name": name} for kind, name in sorted(found)]


def _artifacts(pool: Pool, launch: Launch) -> Iterator[tuple[str, str]]:
    if launch.image and (pool.kubernetes or runtime_of(pool, launch) != "process"):
        yield "image", image_reference(launch.image)
    elif launch.install:
        yield from (("package", name) for name in ("uv", *launch.install.pip, *launch.install.overrides))
    speculation = launch.args.get("speculative-config")
    draft = (
        speculation.get("model")
        if isinstance(speculation, dict)
        else launch.args.get("speculative-config.model")
    )
    for model in (launch.model, draft, launch.args.get("tokenizer")):
        if isinstance(model, str) and not model.startswith("/"):
            yield "model", model


def _hardware_for(pool: Pool, wanted: Wanted, given: Hardware | None) -> list[Hardware]:
    kinds = [given] if given else named_hardware(pool, wanted.deployment)
    if not kinds:
        raise InputError(f"pool {pool.name} does not name its hardware; give it, such as --hardware mi300x")
    for reason in filter(None, map(wanted.why_not_on, kinds)):
        raise InputError(f"{wanted.name}: {reason}")
    return kinds
