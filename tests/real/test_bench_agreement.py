"""`gpufleet bench` against a real vLLM, and beside vLLM's own client."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import pytest

from benchmarks import peers
from tests import standin
from tests.real.cpu_vllm import ENV, cpu_vllm

pytestmark = pytest.mark.timeout(1800)
OURS = [sys.executable, "-m", "gpufleet", "bench"]
LOAD = "--dataset-name random --random-input-len 64 --random-output-len 32 --max-concurrency 4"
MEDIANS = [f"median_{name}_ms" for name in ("ttft", "tpot", "itl", "e2el")]


@pytest.fixture(scope="module")
def server():
    """The flags that point a client at it."""
    vllm, port = cpu_vllm(), standin.free_port()
    flags = f"--host 127.0.0.1 --port {port}".split()
    command = [*vllm.command, vllm.model, *flags, "--max-model-len", "2048", "--enforce-eager"]
    with subprocess.Popen(command, env=os.environ | ENV | peers.QUIET, start_new_session=True) as process:
        try:
            while not standin.is_listening(port):
                assert process.poll() is None, "vLLM did not start"
                time.sleep(0.5)
            yield [*flags, "--model", str(vllm.model)]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def bench(server, tmp_path):
    def run(client, flags):
        path = tmp_path / "result.json"
        saving = ["--percentile-metrics", "ttft,tpot,itl,e2el", "--save-result", "--result-filename", path]
        subprocess.run([*client, *server, *flags.split(), *saving], env=os.environ | peers.QUIET, check=True)
        return json.loads(path.read_text())

    return run


def test_prompts_have_their_exact_length_and_miss_the_cache(bench):
    flags = "--random-input-len 300 --random-output-len 3 --num-prompts 4 --num-warmups 1 --save-detailed"
    result = bench(OURS, flags)
    assert (result["input_lens"], result["output_lens"]) == ([300] * 4, [3] * 4)
    assert (result["prefix_cache_hit_ratio"], result["preemptions"], result["notes"]) == (0, 0, [])


def test_a_shared_prefix_hits_the_cache(bench):
    flags = "--random-prefix-len 256 --random-input-len 64 --random-output-len 2 --max-concurrency 1"
    assert bench(OURS, f"{flags} --num-prompts 4")["prefix_cache_hit_ratio"] == pytest.approx(
        3 / 4 * 256 / 320
    )


def test_sampled_chat_streams_are_counted_whole(bench):
    result = bench(OURS, f"{LOAD} --num-prompts 4 --backend openai-chat --itl-sample 4")
    assert (result["completed"], result["total_output_tokens"]) == (4, 4 * 32)
    assert result["median_tpot_ms"] == pytest.approx(result["mean_itl_ms"], rel=0.4)


def test_a_file_s_prompts_get_the_chat_template_and_a_cache_of_their_own(bench, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Name a city. " * 40}))
    flags = f"--dataset-name custom --dataset-path {path} --output-len 2 --num-prompts 2 --max-concurrency 1"
    completions, chat = (bench(OURS, f"{flags} --backend {backend}") for backend in ("openai", "openai-chat"))
    assert completions["total_input_tokens"] == chat["total_input_tokens"] > 2 * 160
    assert completions["prefix_cache_hit_ratio"] == chat["prefix_cache_hit_ratio"] == 0


@pytest.mark.slow
def test_totals_and_medians_agree_with_vllm_s_own_client(bench):
    clients = {"ours": OURS, "theirs": peers.clients()["python"]}
    bench(OURS, f"{LOAD} --num-prompts 4")
    runs = {name: [] for name in clients}
    for repeat in range(4):
        for name, client in clients.items():
            runs[name].append(bench(client, f"{LOAD} --num-prompts 8 --seed {repeat}"))
    totals = {
        (run["total_input_tokens"], run["total_output_tokens"]) for each in runs.values() for run in each
    }
    assert totals == {(8 * 64, 8 * 32)}
    found = {key: [sorted(round(run[key], 1) for run in runs[name]) for name in clients] for key in MEDIANS}
    print("ours, theirs:", found)
    for key, (ours, theirs) in found.items():
        assert abs(statistics.median(ours) - statistics.median(theirs)) <= theirs[-1] - theirs[0], key
