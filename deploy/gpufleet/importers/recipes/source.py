"""Imports a recipe's YAML: one profile for each variant, with overrides for each GPU."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gpufleet.engine.command import as_text
from gpufleet.importers.draft import Draft, model_stem, one_or_more
from gpufleet.importers.factoring import by_gpu
from gpufleet.importers.recipes.rules import Rendering
from gpufleet.importers.recipes.shape import GPUS, STRATEGIES, Recipe, Variant, Words
from gpufleet.importers.server import Server, add_deployment, multi_node, note_deployment_part, server_of
from gpufleet.importers.shapes import Scalar, shaped
from gpufleet.spec.problems import suggest
from gpufleet.spec.writer import Inline

MAX_CHOICES = 64
_DESCRIPTIVE = {"guide", "kv_offload_support", "description", "label"}

Features = dict[str, str | bool]  # on, off, or on in this mode


def import_recipe(data: Mapping[str, Any], draft: Draft) -> None:
    refuse_omni(data, draft)
    recipe = shaped(data, Recipe, draft, "not a usable recipe")
    if not 0 < len(recipe.variants) <= MAX_CHOICES or len(recipe.features) > MAX_CHOICES:
        raise draft.error(
            f"a recipe must have from 1 to {MAX_CHOICES} variants, and at most as many features"
        )
    for name in draft.choices.variants:
        _require("--variant", name, recipe.variants, draft)
    strategy, features = _chosen_strategy(recipe, draft), _chosen_features(recipe, draft)
    made, refusals = [], []
    for variant in dict.fromkeys(draft.choices.variants or recipe.variants):
        servers, refused = _servers(recipe, variant, strategy, features, draft)
        refusals += [f"{variant} does not run on {', '.join(gpus)}: {why}" for why, gpus in refused.items()]
        if servers:
            made.append((_add_profile(recipe, variant, servers, draft), next(iter(servers.values()))))
    if not made:
        raise draft.error(f"nothing to import: {'; '.join(refusals)}")
    for refusal in refusals:
        draft.note(refusal)
    _note_the_rest(recipe, features, draft)
    _note_unknown_keys(data, draft)
    if draft.choices.pool and len(made) == 1:
        add_deployment(made[0][1], made[0][0], draft)
        return
    if draft.choices.pool:
        draft.note("--pool gives a deployment only of one profile; choose it with --variant")
    for _, server in made:
        note_deployment_part(server, draft)


def refuse_omni(data: Mapping[str, Any], draft: Draft) -> None:
    tasks = data["meta"].get("tasks") if isinstance(data.get("meta"), dict) else None
    if isinstance(tasks, list) and "omni" in tasks:
        raise draft.error("this is an omni recipe: it needs vLLM-Omni, and gpufleet runs only `vllm serve`")


def corrected_server(words: Words, env: Mapping[str, Scalar], image: str | None, draft: Draft) -> Server:
    """Puts right the slips that recipes are known to have."""
    server = server_of(list(_corrected(words, draft)), {k: as_text(v) for k, v in env.items()}, draft)
    if image and (pulled := re.fullmatch(r"\s*docker pull\s+(\S+)\s*", image)):
        draft.note(f'corrected: the image "{image}" is read as {pulled[1]}')
        image = pulled[1]
    if image and image.endswith((":latest", ":nightly")):
        draft.note("an image's tag is latest or nightly: pin a release, so that its flags can be checked")
    server.image = image
    return server


def _corrected(words: Words, draft: Draft) -> Iterator[str]:
    for word in filter(None, map(as_text, words)):
        if joined := re.fullmatch(r"(--[\w.-]+)\s+(.+)", word):
            draft.note(f"corrected: {joined[1]} and its value are one word in the recipe, and two here")
            yield from joined.groups()
        else:
            yield word


def _servers(
    recipe: Recipe, variant: str, strategy: str | None, features: Features, draft: Draft
) -> tuple[dict[str, Server], dict[str, list[str]]]:
    """The server on each GPU, and the other GPUs by the reason why they have none."""
    servers, too_small = {}, []
    refused: dict[str, list[str]] = {}
    for gpu in GPUS:
        rendering = Rendering(recipe, variant, gpu)
        allowed = [name for name in rendering.strategies() if strategy in (None, name)]
        lacking = f"the recipe has no {strategy} there" if strategy else "it is multi-node there"
        if why := rendering.refusal() or (None if allowed else lacking):
            refused.setdefault(why, []).append(gpu.name)
            continue
        layers = list(rendering.layers(allowed[0]))
        words: Words = [rendering.model, *(word for words, _ in layers for word in words)]
        words += _feature_words(rendering, allowed[0], features, draft)
        env = {name: value for _, variables in layers for name, value in variables.items()}
        servers[gpu.name] = corrected_server(words, env, rendering.image(), draft)
        if rendering.variant.vram_minimum_gb > gpu.gigabytes * gpu.per_node:
            too_small.append(gpu.name)
    if too_small:
        need = recipe.variants[variant].vram_minimum_gb
        draft.note(
            f"{variant} wants {need:g} GB by the recipe: more than one node of {' or '.join(too_small)}"
        )
    return servers, refused


def _feature_words(rendering: Rendering, strategy: str, chosen: Features, draft: Draft) -> Iterator[Scalar]:
    defaults = rendering.default_features()
    for name, feature in rendering.recipe.features.items():
        if not (wanted := chosen.get(name, name in defaults)):
            continue
        modes = rendering.modes(name)
        if (feature.strategies and strategy not in feature.strategies) or (feature.modes and not modes):
            if name in chosen:
                draft.note(
                    f"{name} is off wherever {rendering.variant_name} with {strategy} does not offer it"
                )
            continue
        mode = wanted if isinstance(wanted, str) and wanted in modes else next(iter(modes), None)
        if isinstance(wanted, str) and mode != wanted:
            draft.note(f"{rendering.variant_name} uses {name}={mode} wherever it does not offer {wanted}")
        if feature.env or feature.companion:
            draft.note(f"only the flags of {name} are imported, not its variables or companion process")
        yield from rendering.feature_words(feature, mode)


def _add_profile(recipe: Recipe, name: str, servers: dict[str, Server], draft: Draft) -> str:
    variant = recipe.variants[name]
    anywhere = len(servers) == len(GPUS) and not variant.supported_hardware
    spec = by_gpu(servers, None if anywhere else Inline(gpu=one_or_more(list(servers))))
    floors = [str(each) for each in (recipe.model.min_vllm_version, variant.min_vllm_version) if each]
    about = {"variant": name, "min-vllm-version": max(floors, key=_release, default=None)}
    suffix = "" if name == "default" else name
    return draft.add("ModelProfile", model_stem(recipe.model.model_id), spec, suffix=suffix, about=about)


def _release(version: str) -> list[float]:
    return [float(part) for part in re.findall(r"[0-9]+", version)] or [float("inf")]  # nightly


def _chosen_strategy(recipe: Recipe, draft: Draft) -> str | None:
    typed = (draft.choices.strategy or "").lower().replace("-", "_")
    offered = [
        name for name in STRATEGIES if name in (*recipe.compatible_strategies, *recipe.strategy_hardware)
    ]
    if not recipe.compatible_strategies and not offered:
        raise draft.error("not a usable recipe: it lists no compatible_strategies")
    if not offered:
        raise multi_node(draft, "every strategy of this recipe")
    if typed.startswith(("multi_node", "pd_", "kv_store")):
        raise multi_node(draft, f"--strategy {typed}", f"use {' or '.join(offered)}")
    if not typed:
        return None
    name = f"single_node_{typed}" if f"single_node_{typed}" in STRATEGIES else typed
    if name in STRATEGIES and name not in offered:
        raise draft.error(f"--strategy: the recipe has no {name}; use {' or '.join(offered)}")
    _require("--strategy", name, offered, draft)
    return name


def _chosen_features(recipe: Recipe, draft: Draft) -> Features:
    chosen: Features = {}
    for typed in (part.strip() for each in draft.choices.features for part in each.split(",")):
        name, _, mode = typed.replace(":", "=").partition("=")
        name = name if name in recipe.features else name.replace("-", "_")
        _require("--feature", name, recipe.features, draft)
        if mode not in ("", "on", "off"):
            _require(f"--feature {name}", mode, [*recipe.features[name].modes, "on", "off"], draft)
        chosen[name] = mode != "off" if mode in ("", "on", "off") else mode
    return chosen


def _require(flag: str, name: str, known: Collection[str], draft: Draft) -> None:
    if name not in known:
        raise draft.error(f'{flag}: the recipe has no "{name}"{suggest(name, known)}')


def _note_unknown_keys(data: Mapping[str, Any], draft: Draft) -> None:
    """The format keeps growing, and a newer key may change the command."""
    unknown = data.keys() - {*Recipe.__struct_fields__}
    for variant in filter(None, data["variants"].values()):
        unknown |= variant.keys() - {*Variant.__struct_fields__}
    if unknown := unknown - _DESCRIPTIVE:
        draft.note(f"these keys are not known to gpufleet, and are left out: {', '.join(sorted(unknown))}")


def _note_the_rest(recipe: Recipe, chosen: Features, draft: Draft) -> None:
    if unused := [name for name in recipe.opt_in_features if name in recipe.features.keys() - chosen]:
        spelled = ("=".join(filter(None, [name, "|".join(recipe.features[name].modes)])) for name in unused)
        draft.note(f"optional, with --feature: {', '.join(spelled)}")
    blocks: Iterable[Any] = [recipe, *recipe.variants.values(), *recipe.strategy_overrides.values()]
    known = {word for gpu in GPUS for word in (gpu.name, gpu.brand, gpu.generation)}
    if others := sorted({key for block in blocks for key in block.hardware_overrides} - known):
        draft.note(f"the settings for {', '.join(others)} are left out")
    for dependency in recipe.dependencies:
        need = "may need" if dependency.optional else "needs"
        draft.note(f"the recipe {need} this in the image: {dependency.command.strip()}")
