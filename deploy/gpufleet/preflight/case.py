"""Everything that is known of one launch when it is checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from gpufleet.engine.catalogue import Catalogue
from gpufleet.engine.version import Version, engine_version, parse_version
from gpufleet.hardware.table import Hardware
from gpufleet.model.launch import Launch
from gpufleet.preflight.checkpoint import Checkpoint, Unknown
from gpufleet.preflight.shape import Shape, shape_of
from gpufleet.preflight.values import json_flag, merged, size_of
from gpufleet.spec.loadtest import LoadTest

_NOT_READ = Unknown(why="it was not looked up")


@dataclass(frozen=True)
class Case:
    launch: Launch
    hardware: Hardware | None = None  # with the memory of one device, which may be a partition
    models: Mapping[str, Checkpoint | Unknown] = field(default_factory=dict)
    catalogue: Catalogue | None = None  # the profile's own
    load_tests: tuple[LoadTest, ...] = ()
    gating_test: str | None = None  # the one without which no rollout passes

    @property
    def args(self) -> dict[str, Any]:
        return self.launch.args

    @cached_property
    def version(self) -> Version | None:
        return parse_version(self.catalogue.version) if self.catalogue else engine_version(self.launch)

    @cached_property
    def model(self) -> Checkpoint | Unknown:
        found = self.models.get(self.launch.model, _NOT_READ)
        if isinstance(found, Unknown):
            return found
        return replace(found, config=merged(found.config, json_flag(self.args, "hf-overrides")))

    @property
    def config(self) -> dict[str, Any]:
        return self.model.config if isinstance(self.model, Checkpoint) else {}

    @cached_property
    def shape(self) -> Shape | None:
        return shape_of(self.config)

    @property
    def draft(self) -> Checkpoint | Unknown | None:
        name = draft_of(self.launch)
        return self.models.get(name, _NOT_READ) if name else None

    @property
    def context(self) -> int | None:
        """The longest request, unless vLLM is left to choose it."""
        if "max-model-len" in self.args:
            return size_of(self.args["max-model-len"])
        return self.shape.context if self.shape else None

    @property
    def has_hidden_settings(self) -> bool:
        """Whether files that preflight does not read may change the flags or the config."""
        return "config" in self.args or "hf-config-path" in self.args

    def size(self, kind: str) -> int:
        """One of the parallel sizes."""
        return size_of(self.args.get(f"{kind}-parallel-size")) or 1


def draft_of(launch: Launch) -> str | None:
    """The model that proposes tokens, if it has weights of its own."""
    name = json_flag(launch.args, "speculative-config").get("model") or launch.args.get("speculative-model")
    return name if isinstance(name, str) and "/" in name and name != launch.model else None
