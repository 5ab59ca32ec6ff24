"""Runs one client against the paced server, and measures its whole process tree."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.peers import MODEL, QUIET

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Measured:
    cpu_seconds: float
    peak_megabytes: float
    tokens: int
    ttft_error_ms: float
    itl_error_ms: float
    valid: bool  # only gpufleet ever says no


@contextlib.contextmanager
def paced_server() -> Iterator[str]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    command = [sys.executable, str(Path(__file__).with_name("paced_server.py")), MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def measure(client: list[str], url: str, **flags: object) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        result_file, log = Path(folder, "result.json"), Path(folder, "log")
        flags = {"base_url": url, "model": MODEL, "dataset_name": "random", "random_input_len": 32, **flags}
        words = [
            word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))
        ]
        command = [*client, *words, "--disable-tqdm", "--save-result", "--result-filename", str(result_file)]
        cpu_seconds, peak_bytes = _run(command, log)
        if not result_file.exists():
            raise SystemExit(f"{' '.join(command)} gave no result:\n{log.read_text()[-3000:]}")
        result = json.loads(result_file.read_text())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/sent") as reply:
        sent = json.load(reply)
    if result["failed"] or result["total_output_tokens"] != sent["tokens"]:
        counts = f"{result['failed']} failures and {result['total_output_tokens']} of {sent['tokens']} tokens"
        raise SystemExit(f"{' '.join(command)} reported {counts}")
    errors = (result[key] - sent[key] for key in ("median_ttft_ms", "median_itl_ms"))
    return Measured(cpu_seconds, peak_bytes / 1e6, sent["tokens"], *errors, valid=result.get("valid", True))


def _run(command: list[str], log: Path) -> tuple[float, int]:
    """CPU seconds of the process and of the children that it waited for, and the peak of their summed RSS."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | QUIET
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with log.open("wb") as output, psutil.Popen(command, stdout=output, stderr=output, env=env) as process:
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.kill()
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(True))))
            time.sleep(0.1)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak
