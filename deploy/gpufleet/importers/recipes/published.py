"""Imports the JSON that the recipes site publishes: one finished command, for one GPU type."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from gpufleet.importers.draft import Draft
from gpufleet.importers.factoring import requiring
from gpufleet.importers.recipes.shape import Words
from gpufleet.importers.recipes.source import corrected_server, refuse_omni
from gpufleet.importers.server import add_server, multi_node
from gpufleet.importers.shapes import Scalar, shaped

_USE_THE_SOURCE = "import the recipe's YAML, models/ORG/NAME.yaml in vllm-project/recipes"


class _Node(Struct):
    brand: str = ""


class _Page(Struct):
    hardware: str
    deploy_type: str = "single_node"
    strategy: str = ""
    variant: str = "default"
    argv: Words = []
    env: dict[str, Scalar] = {}
    docker_image: str | None = None
    hardware_profile: _Node = field(default_factory=_Node)


def import_published(data: Mapping[str, Any], draft: Draft) -> None:
    refuse_omni(data, draft)
    page = shaped(data.get("recommended_command", data), _Page, draft, "not a usable published recipe")
    if page.deploy_type != "single_node":
        advice = f"take another GPU's page, or {_USE_THE_SOURCE}"
        raise multi_node(draft, f"the command for {page.hardware}", advice)
    choices = draft.choices
    other_strategy = choices.strategy and not page.strategy.endswith(choices.strategy)
    if choices.features or other_strategy or set(choices.variants) - {page.variant}:
        raise draft.error(
            f"holds one command ({page.variant}, {page.strategy}); to choose, {_USE_THE_SOURCE}"
        )
    if page.argv[:2] != ["vllm", "serve"] or len(page.argv) < 3:
        raise draft.error("not a usable published recipe: its argv does not start with `vllm serve MODEL`")
    vendor = page.hardware_profile.brand.strip().lower() or (
        "amd" if page.hardware.startswith("mi") else "nvidia"
    )
    if vendor not in ("amd", "nvidia"):
        raise draft.error(f'is for the brand "{vendor}", and gpufleet drives AMD and NVIDIA GPUs')
    server = corrected_server(page.argv[2:], page.env, page.docker_image, draft)
    floor = data["model"].get("min_vllm_version") if isinstance(data.get("model"), dict) else None
    about = {"variant": page.variant, "min-vllm-version": floor if isinstance(floor, str) else None}
    add_server(server, draft, requires=requiring(page.hardware, vendor, draft), about=about)
    draft.note(f"this is the command for {page.hardware} only; for every GPU and variant, {_USE_THE_SOURCE}")
