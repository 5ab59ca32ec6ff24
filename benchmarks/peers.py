"""Installs vLLM's two load generators, and gives the command line of each client."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

VLLM = "vllm==0.35.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the peers need a tokenizer; no weights are fetched
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def default_folder() -> Path:
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpufleet-benchmarks/vllm-0.35.0"
    )


def install(folder: Path) -> None:
    if any(folder.glob(f"lib/*/site-packages/{VLLM.replace('==', '-')}.dist-info")):
        return
    print(f"Installing {VLLM} into {folder}: about 9 GB", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    subprocess.run([folder / "bin/uv", "pip", "install", "--python", folder / "bin/python", VLLM], check=True)


def clients(folder: Path) -> dict[str, list[str]]:
    ours = [str(Path(sys.executable).with_name("gpufleet")), "bench"]
    tokenizer = ["--tokenizer", snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])]
    return {
        "gpufleet": ours,
        "sampled": [*ours, "--itl-sample", "16"],
        "rust": [str(next(folder.glob("lib/*/site-packages/vllm/vllm-rs"))), "bench", "serve", *tokenizer],
        "python": [str(folder / "bin/vllm"), "bench", "serve", *tokenizer],
    }
