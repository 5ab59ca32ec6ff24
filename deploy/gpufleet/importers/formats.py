"""Recognises what a text is, and hands it to that format's importer."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import msgspec

from gpufleet.importers.draft import Choices, Draft
from gpufleet.importers.inferencex import import_inferencex
from gpufleet.importers.mad import import_mad
from gpufleet.importers.pasted.commands import NoCommandError, import_pasted
from gpufleet.importers.pasted.prose import LAUNCH
from gpufleet.importers.recipes.published import import_published
from gpufleet.importers.recipes.source import import_recipe
from gpufleet.importers.shapes import parse_yaml
from gpufleet.importers.vllm_config import import_config, is_config
from gpufleet.model.errors import InputError
from gpufleet.spec.problems import DocumentError

_RECIPE_CHOICES = ("variants", "strategy", "features")
# With one of these the text is meant as YAML, and a command inside it must not hide a syntax error.
_MEANT_AS_YAML = re.compile(r"^(variants:|meta:|compatible_strategies:|- benchmark:| +model-prefix:)", re.M)
_STARTS_AS_YAML = re.compile(r"(?:(?:#.*|---|[ \t]*)\n)*+(- )?[a-z][\w-]*:\s")
_MENTION = re.compile(r'vllm(?:",\s?"| )serve(?:",\s?"| )(?:--|[\w.-]*+/)')
_PASTE = "paste the command by itself, as `NAME=value vllm serve MODEL --flag ...`"
_KNOWN = "vllm-project/recipes, ROCm MAD and InferenceX files, vLLM's --config YAML, and pasted commands"


class _Format(NamedTuple):
    title: str
    read: Callable[[Any, Draft], None]
    choices: tuple[str, ...]


_RECIPE = _Format("a vLLM recipe", import_recipe, _RECIPE_CHOICES)
_PUBLISHED = _Format("a published vLLM recipe", import_published, _RECIPE_CHOICES)
_MAD = _Format("a ROCm MAD config", import_mad, ("model", "overlay"))
_INFERENCEX = _Format("an InferenceX master config", import_inferencex, ("model",))
_CONFIG = _Format("a vLLM config file", import_config, ("model",))
_PASTED = _Format("a pasted command", import_pasted, ("model",))


def import_text(text: str, source: str, choices: Choices) -> Draft:
    """Raises InputError, and nothing else, for a text that gives no documents."""
    draft = Draft(source, choices)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if fenced := re.fullmatch(r"\s*+```(?:ya?ml|json)(\n[^`]*)```\s*", text):
        text = fenced[1]
    if "\0" in text:
        raise draft.error("holds a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    if re.match(r'\s*\{\s*"', text):
        data = _parse_json(text, draft)
        return _import_as(_format_of(data, draft) or _unknown(draft), data, draft)
    syntax_error = None
    try:
        data = parse_yaml(text, draft)
    except InputError as error:
        first = error.problems[0] if isinstance(error, DocumentError) else None
        data, syntax_error = None, draft.error(first.message, first.line) if first else error
    if known := _format_of(data, draft):
        return _import_as(known, data, draft)
    if syntax_error and _MEANT_AS_YAML.search(text) and _STARTS_AS_YAML.match(text):
        raise syntax_error
    try:
        return _import_as(_PASTED, text, draft)
    except NoCommandError:
        if syntax_error and _STARTS_AS_YAML.match(text):
            raise syntax_error from None
        if mention := _MENTION.search(text):
            line = text.count("\n", 0, mention.start()) + 1
            raise draft.error(f"mentions `vllm serve`, but not as a shell command; {_PASTE}", line) from None
        raise draft.error(
            f"found no `vllm serve` command and no known format. gpufleet imports {_KNOWN}"
        ) from None


def _import_as(known: _Format, data: Any, draft: Draft) -> Draft:
    for name, value in vars(draft.choices).items():
        if value and name not in ("pool", *known.choices):
            raise draft.error(f"is {known.title}, to which --{name.removesuffix('s')} does not apply")
    known.read(data, draft)
    return draft


def _format_of(data: Any, draft: Draft) -> _Format | None:
    if isinstance(data, list):
        entries = (each for each in data if isinstance(each, dict) and "model" in each)
        return (
            _MAD if any(each.keys() & {"benchmark", "tp", "env", "extra_args"} for each in entries) else None
        )
    if not isinstance(data, dict):
        return None
    if data.keys() & {"recommended_command", "deploy_type", "hf_id"} and "vllm_args" not in data:
        return _PUBLISHED
    if isinstance(data.get("model"), dict) or data.keys() >= {"meta", "variants"}:
        return _RECIPE
    if any(isinstance(each, dict) and each.keys() & {"model-prefix", "scenarios"} for each in data.values()):
        return _INFERENCEX
    if str(data.get("apiVersion")).startswith("gpufleet/"):
        raise draft.error("is a gpufleet document already; check it with `gpufleet validate`")
    if data.keys() & {"apiVersion", "services"}:
        raise draft.error(f"is not in a format that gpufleet imports: from Compose or Kubernetes, {_PASTE}")
    return _CONFIG if is_config(data) and not LAUNCH.search(str(data)) else None


def _parse_json(text: str, draft: Draft) -> Any:
    try:
        data = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise draft.error(f"not valid JSON: {error}") from None
    # Read again as YAML, which bounds its depth. The prose is dropped: it may hold any character.
    kept = {key: value for key, value in data.items() if key != "guide"}
    try:
        return parse_yaml(msgspec.json.encode(kept).decode(), draft)
    except DocumentError as error:
        raise draft.error(error.problems[0].message) from None


def _unknown(draft: Draft) -> NoReturn:
    raise draft.error(f"is not in a format that gpufleet imports: {_KNOWN}")
