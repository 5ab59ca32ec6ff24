"""The parts of a recipe that decide its command. Other keys describe it, and are not read."""

from typing import Any, NamedTuple

from msgspec import Struct, field

from gpufleet.importers.shapes import Scalar

Words = list[Scalar]
Size = int | dict[str, int] | None
Image = str | dict[str, str | dict[str, str]] | None


class Gpu(NamedTuple):
    """A node as the recipes' taxonomy has it."""

    name: str
    brand: str
    generation: str
    gigabytes: int  # of each GPU
    per_node: int = 8


# Those that both the taxonomy and gpufleet's hardware table have.
GPUS = (
    Gpu("h100", "nvidia", "hopper", 80),
    Gpu("h200", "nvidia", "hopper", 141),
    Gpu("b200", "nvidia", "blackwell", 180),
    Gpu("mi300x", "amd", "amd", 192),
    Gpu("mi325x", "amd", "amd", 256),
    Gpu("mi355x", "amd", "amd", 288),
)
# Each single-node strategy's flags. The parallel size follows the last one.
STRATEGIES = {
    "single_node_tp": ("--tensor-parallel-size",),
    "single_node_tep": ("--enable-expert-parallel", "--tensor-parallel-size"),
    "single_node_dep": ("--enable-expert-parallel", "--data-parallel-size"),
}


class Layer(Struct, kw_only=True):
    args: Words | None = None
    extra_args: Words = []
    extra_env: dict[str, Scalar] = {}
    docker_image: Image = None


class Layered(Layer, kw_only=True):
    hardware_overrides: dict[str, Layer] = {}


class Mode(Layered, kw_only=True):
    variants: list[str] = []
    hardware: dict[str, str] = {}


class Feature(Layered, kw_only=True):
    strategies: list[str] = []
    modes: dict[str, Mode] = {}
    default_mode: str | None = None
    env: dict[str, Scalar] = {}
    companion: Any = None


class Variant(Layered, kw_only=True):
    model_id: str | None = None
    precision: str = ""
    precision_hardware: dict[str, str] | None = None
    supported_hardware: list[str] = []
    vram_minimum_gb: float = 0
    tp: Size = None
    min_vllm_version: Scalar = ""
    nightly_required: bool = False
    default_modes: dict[str, str] = {}


class StrategyOverride(Layered, kw_only=True):
    tp: Size = None
    vllm_args: Words = []
    env: dict[str, Scalar] = {}


class Model(Struct, kw_only=True):
    model_id: str
    min_vllm_version: Scalar = ""
    docker_image: Image = None
    nightly_required: bool = False
    base_args: Words = []
    base_env: dict[str, Scalar] = {}


class Meta(Struct, kw_only=True):
    hardware: dict[str, str] = {}


class Dependency(Struct, kw_only=True):
    command: str = ""
    optional: bool = False


class Recipe(Struct, kw_only=True):
    meta: Meta = field(default_factory=Meta)
    model: Model
    variants: dict[str, Variant]
    features: dict[str, Feature] = {}
    opt_in_features: list[str] = []
    hardware_opt_in_features: dict[str, list[str]] = {}
    hardware_overrides: dict[str, Layer] = {}
    compatible_strategies: list[str] = []
    default_strategy: str | None = None
    strategy_overrides: dict[str, StrategyOverride] = {}
    strategy_hardware: dict[str, dict[str, str]] = {}
    strategy_min_gpus: int | dict[str, int | dict[str, int]] = 0
    dependencies: list[Dependency] = []
