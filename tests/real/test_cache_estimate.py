"""The estimate of the KV cache, against what real vLLM finds."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

from tests import standin
from tests.documents import profile, write
from tests.real.cpu_vllm import ENV, PROFILE, cpu_vllm


def logged_tokens(vllm):
    flags = f"--host 127.0.0.1 --port {standin.free_port()} --max-model-len 2048 --enforce-eager".split()
    with subprocess.Popen(
        [*vllm.command, vllm.model, *flags],
        env=os.environ | ENV,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            lines = (re.search(r"KV cache size: ([\d,]+) tokens", line) for line in process.stdout)
            return int(next(filter(None, lines))[1].replace(",", ""))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_smollm2s_cache_is_estimated_within_5_percent(tmp_path):
    vllm = cpu_vllm()
    path = write(tmp_path / "fleet.yaml", profile(**PROFILE | {"model": str(vllm.model)}))
    printed = subprocess.check_output(
        [sys.executable, "-m", "gpufleet", "validate", path, "--hardware=cpu", "-ojson"]
    )
    (fit,) = [each["memory"] for each in json.loads(printed)["findings"] if each["id"] == "memory"]
    logged = logged_tokens(vllm)
    print(f"estimated {fit['kvCacheTokens']} tokens, and vLLM logged {logged}")
    assert abs(fit["kvCacheTokens"] / logged - 1) < 0.05
    assert abs(fit["weightsBytes"] / (vllm.model / "model.safetensors").stat().st_size - 1) < 0.001
