"""Installs vLLM's two load generators, and gives the command line of each client."""

import os
import subprocess
import sys
from pathlib import Path

from tests.real.cpu_vllm import cpu_vllm

VERSION = "0.35.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpufleet-benchmarks"


def clients() -> dict[str, list[str]]:
    """The makers' wheel runs on the libraries of the tests' CPU build, which saves 9 GB of CUDA."""
    base, folder = cpu_vllm(), CACHE / f"vllm-{VERSION}"
    python = str(base.venv / "bin/python")
    if not (folder / f"vllm-{VERSION}.dist-info").exists():
        install = ["pip", "install", "--python", python, "--no-deps", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "uv", *install, f"vllm=={VERSION}", "orjson"], check=True)
    ours = [sys.executable, "-m", "gpufleet", "bench"]
    theirs = ["bench", "serve", "--tokenizer", str(base.model)]
    return {
        "gpufleet": ours,
        "sampled": [*ours, "--itl-sample", "16"],
        "rust": [str(folder / "vllm/vllm-rs"), *theirs],
        "python": ["env", f"PYTHONPATH={folder}", python, "-m", "vllm.entrypoints.cli.main", *theirs],
    }
