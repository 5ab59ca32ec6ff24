"""The rules by which a recipe gives a command for one variant on one node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gpufleet.importers.recipes.shape import (
    STRATEGIES,
    Feature,
    Gpu,
    Image,
    Layer,
    Recipe,
    StrategyOverride,
    Variant,
    Words,
)
from gpufleet.importers.shapes import Scalar

T = TypeVar("T")

_BLACKWELL_ONLY = {"brand": "NVIDIA", "generation": "blackwell"}
_STOCK_IMAGES = {"nvidia": "vllm/vllm-openai", "amd": "vllm/vllm-openai-rocm"}


@dataclass(frozen=True)
class Rendering:
    recipe: Recipe
    variant_name: str
    gpu: Gpu

    @property
    def variant(self) -> Variant:
        return self.recipe.variants[self.variant_name]

    @property
    def model(self) -> str:
        return self.variant.model_id or self.recipe.model.model_id

    def refusal(self) -> str | None:
        variant, gpu = self.variant, self.gpu
        needs = variant.precision_hardware
        if needs is None:
            needs = _BLACKWELL_ONLY if variant.precision in ("nvfp4", "fp4") else {}
        if any(needs[key].lower() != getattr(gpu, key) for key in needs.keys() & {"brand", "generation"}):
            return f"its {variant.precision} weights need other GPUs"
        if self.recipe.meta.hardware.get(gpu.name) == "unsupported":
            return "the recipe marks the GPU as unsupported"
        if variant.supported_hardware and gpu.name not in variant.supported_hardware:
            return f"it is only for {', '.join(variant.supported_hardware)}"
        return None

    def strategies(self) -> list[str]:
        """The single-node strategies that are allowed here, the default first."""
        offered = [*self.recipe.compatible_strategies, *self.recipe.strategy_hardware]
        default = (
            self.recipe.default_strategy if self.recipe.default_strategy in offered else "single_node_tp"
        )
        ordered = dict.fromkeys([default or "", *offered])
        return [name for name in ordered if name in STRATEGIES and self._allows(name)]

    def layers(self, strategy: str) -> Iterator[tuple[Words, dict[str, Scalar]]]:
        """Flags and variables, in the order in which later ones win."""
        recipe, variant = self.recipe, self.variant
        special = recipe.strategy_overrides.get(strategy, StrategyOverride())
        yield recipe.model.base_args, recipe.model.base_env
        yield from _extras(variant, variant.hardware_overrides.get(self.gpu.name))
        yield [*STRATEGIES[strategy], self._parallel_size(strategy, special)], {}
        yield [*special.extra_args, *special.vllm_args], special.env | special.extra_env
        if family := self._family(special.hardware_overrides):
            yield from _extras(family)
        else:
            yield from _extras(*map(self._family, [recipe.hardware_overrides, variant.hardware_overrides]))
        yield from _extras(special.hardware_overrides.get(self.gpu.name))

    def default_features(self) -> set[str]:
        recipe = self.recipe
        opt_in = {*recipe.opt_in_features, *recipe.hardware_opt_in_features.get(self.gpu.name, ())}
        return (recipe.features.keys() - opt_in) | self.variant.default_modes.keys()

    def modes(self, name: str) -> list[str]:
        """The modes of a feature that are allowed here, the default first."""
        feature = self.recipe.features[name]
        allowed = [
            key
            for key, mode in feature.modes.items()
            if (not mode.variants or self.variant_name in mode.variants)
            and "unsupported"
            not in (mode.hardware.get(self.gpu.name), mode.hardware.get(self.gpu.generation))
        ]
        preferred = [self.variant.default_modes.get(name), feature.default_mode]
        return list(dict.fromkeys(key for key in [*preferred, *allowed] if key and key in allowed))

    def feature_words(self, feature: Feature, mode: str | None) -> Words:
        chosen = feature.modes[mode] if mode else feature
        pick = self._keyed if mode else self._family
        special = pick(chosen.hardware_overrides)
        return special.args if special and special.args is not None else chosen.args or []

    def image(self) -> str:
        exact = self.variant.hardware_overrides.get(self.gpu.name, Layer()).docker_image
        if isinstance(exact, str):
            return exact
        pinned = (exact, self.variant.docker_image, self.recipe.model.docker_image)
        tag = "nightly" if self.recipe.model.nightly_required or self.variant.nightly_required else "latest"
        return next(filter(None, map(self._pinned, pinned)), f"{_STOCK_IMAGES[self.gpu.brand]}:{tag}")

    def _pinned(self, image: Image) -> str | None:
        found: Any = image
        if isinstance(found, dict) and found.keys() & _STOCK_IMAGES.keys():
            found = found.get(self.gpu.brand)
        elif self.gpu.brand != "nvidia":
            return None
        if isinstance(found, dict):
            found = found.get("cu130") or found.get("cu129")
        return found if isinstance(found, str) else None

    def _allows(self, strategy: str) -> bool:
        gate = self._keyed(self.recipe.strategy_hardware.get(strategy, {}))
        listed = strategy in self.recipe.compatible_strategies if gate is None else gate != "unsupported"
        floors = self.recipe.strategy_min_gpus
        for_gpu = floors.get(self.gpu.name, 0) if isinstance(floors, dict) else 0
        return listed and max(_floor(floors, strategy), _floor(for_gpu, strategy)) <= self.gpu.per_node

    def _parallel_size(self, strategy: str, special: StrategyOverride) -> int:
        if strategy != "single_node_tp":
            return self.gpu.per_node
        for declared in (self.variant.tp, special.tp):
            size = self._keyed(declared) if isinstance(declared, dict) else declared
            if size and size > 0:
                return min(size, self.gpu.per_node)
        return 1 if 0 < self.variant.vram_minimum_gb <= self.gpu.gigabytes else self.gpu.per_node

    def _keyed(self, choices: Mapping[str, T]) -> T | None:
        keys = (self.gpu.name, self.gpu.generation, self.gpu.brand, "default")
        return next((choices[key] for key in keys if key in choices), None)

    def _family(self, choices: Mapping[str, T]) -> T | None:
        return next((choices[key] for key in (self.gpu.generation, self.gpu.brand) if key in choices), None)


def _extras(*layers: Layer | None) -> Iterator[tuple[Words, dict[str, Scalar]]]:
    return ((layer.extra_args, layer.extra_env) for layer in layers if layer)


def _floor(block: Any, strategy: str) -> int:
    if isinstance(block, dict):
        block = block.get(strategy, block.get(strategy.removeprefix("single_node_")))
    return block if isinstance(block, int) else 0
