"""Resolves a profile for one GPU type."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from gpufleet.hardware.table import Hardware
from gpufleet.model.launch import Launch
from gpufleet.spec.objects import Engine, HardwareMatch, ModelDeployment, ModelProfile, Override
from gpufleet.spec.units import seconds

DEFAULT_COMMAND = ("vllm", "serve")


def why_not(profile: ModelProfile, hardware: Hardware) -> str | None:
    """Why the profile cannot run on this hardware, or None if it can."""
    if not _matches(profile.requires, hardware):
        named = [value for value in msgspec.structs.astuple(profile.requires) if value]
        wanted = " and ".join(value if isinstance(value, str) else " or ".join(value) for value in named)
        return f"{profile.name} requires {wanted}, and {hardware.name} is {hardware.arch or 'unknown'}"
    images = _overridden(profile, hardware).engine.image
    if isinstance(images, dict) and hardware.vendor not in images:
        return f"{profile.name} has no engine.image for {hardware.vendor}"
    return None


def resolve(profile: ModelProfile, hardware: Hardware, deployment: ModelDeployment | None = None) -> Launch:
    profile = _overridden(profile, hardware)
    engine = profile.engine
    launch = Launch(
        hardware=hardware.name,
        vendor=hardware.vendor,
        gpus=0 if hardware.vendor == "cpu" else _gpu_count(profile.args),
        start_seconds=seconds(profile.start_timeout),
        model=profile.model,
        command=engine.command or DEFAULT_COMMAND,
        version=engine.version,
        image=engine.image.get(hardware.vendor) if isinstance(engine.image, dict) else engine.image,
        install=engine.install,
        args=profile.args,
        env=profile.env,
        mounts=profile.mounts,
    )
    if deployment is None:
        return launch
    return replace(launch, secrets=deployment.secrets, container=deployment.container, pod=deployment.pod)


def _overridden(profile: ModelProfile, hardware: Hardware) -> ModelProfile:
    for override in profile.overrides:
        if _matches(override.when, hardware) and _has_args(profile.args, override.when.args):
            profile = _with_override(profile, override)
    return profile


def _with_override(profile: ModelProfile, override: Override) -> ModelProfile:
    return replace(
        profile,
        model=override.model or profile.model,
        engine=msgspec.convert(msgspec.to_builtins(profile.engine) | override.engine, Engine),
        args=_updated(profile.args, override.args),
        env=_updated(profile.env, override.env),
        mounts=profile.mounts if override.mounts is None else override.mounts,
        start_timeout=override.start_timeout or profile.start_timeout,
    )


def _updated(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**values, **changes}.items() if value is not None}


def _matches(match: HardwareMatch, hardware: Hardware) -> bool:
    return match.matches(arch=hardware.arch, vendor=hardware.vendor, gpu=hardware.name)


def _has_args(args: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(
        args.get(name) == value or (value is False and name not in args) for name, value in wanted.items()
    )


def _gpu_count(args: Mapping[str, Any]) -> int:
    copies = args.get("data-parallel-size-local", args.get("data-parallel-size", 1))
    split = ("tensor-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size")
    return int(copies * math.prod(args.get(name, 1) for name in split))
