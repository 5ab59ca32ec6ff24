"""Fetches a launch's models with the engine's own hub client, into the engine's own cache."""

import json
import re
from typing import Any

from gpufleet.model.launch import Launch

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# Runs in the engine's Python. Where that has no vLLM, the engine finds its models in some other way.
FETCH_SCRIPT = """\
import importlib.util, json, sys
if not all(map(importlib.util.find_spec, ["vllm", "huggingface_hub"])):
    sys.exit(0)
from pathlib import Path
from huggingface_hub import snapshot_download
for model in json.loads(sys.argv[1]):
    has_weights = model.pop("weights")
    try:
        small = ["*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.tiktoken"]
        folder = Path(snapshot_download(**model, allow_patterns=small, ignore_patterns="*/*"))
        index = folder / "model.safetensors.index.json"
        named = [sorted({*json.loads(index.read_text())["weight_map"].values()})] if index.exists() else []
        for patterns in [*named, "*.safetensors", "*.bin", "*.pt"] * has_weights:
            snapshot_download(**model, allow_patterns=patterns, ignore_patterns="original/*")
            if any(any(folder.glob(kind)) for kind in ["*.safetensors", "*.bin", "*.pt"]):
                break
    except Exception as error:
        sys.exit("%s cannot be fetched: %s" % (model["repo_id"], " ".join(str(error).split())))
"""


def hub_models(launch: Launch, commit: str | None) -> list[dict[str, Any]]:
    """The model, its tokenizer and its draft model, where they come from the hub."""
    args = launch.args
    if launch.env.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        return []
    draft = _speculation(args)
    real_weights = args.get("load-format") != "dummy"
    named = [
        (launch.model, args.get("revision", commit), real_weights),
        (args.get("tokenizer"), args.get("tokenizer-revision"), False),
        (draft.get("model", args.get("speculative-model")), draft.get("revision"), real_weights),
    ]
    return [
        {"repo_id": name, "revision": revision and str(revision), "weights": weights}
        | ({"cache_dir": args["download-dir"]} if weights and "download-dir" in args else {})
        for name, revision, weights in named
        if isinstance(name, str) and _HUB_ID.fullmatch(name)
    ]


def fetch_arguments(launch: Launch, commit: str | None) -> list[str]:
    """What to give the engine's Python, or nothing if there is nothing to fetch."""
    models = hub_models(launch, commit)
    return ["-c", FETCH_SCRIPT, json.dumps(models)] if models else []


def _speculation(args: dict[str, Any]) -> dict[str, Any]:
    given = args.get("speculative-config")
    try:
        whole = json.loads(given) if isinstance(given, str) else given
    except ValueError:  # vLLM will say what is wrong with it
        whole = None
    prefix = "speculative-config."
    dotted = {name.removeprefix(prefix): value for name, value in args.items() if name.startswith(prefix)}
    return (whole if isinstance(whole, dict) else {}) | dotted
