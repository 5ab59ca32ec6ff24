"""The gates on real vLLM. One good replica serves throughout, and each change is tried against it."""

import json
import os
import subprocess
import sys

import pytest

from gpufleet.gates.evaluation import evaluate
from gpufleet.load.server import Server
from gpufleet.spec.rollout import Evaluation
from tests import standin
from tests.documents import deployment, document, pool, profile
from tests.real.cpu_vllm import CACHE, ENV, PROFILE, cpu_vllm
from tests.running import Operator

pytestmark = pytest.mark.slow
LOAD = document("LoadTest", "load", inputLen=16, outputLen=16, concurrency=8, numPrompts=8)
ANSWERS = {
    "longPromptTokens": 600,
    "prompts": [{"prompt": "What is the capital of France?", "expect": "Paris", "maxTokens": 16}],
}
# Throughput varies by about 10% from run to run on a small shared machine.
BOTH = {"answers": ANSWERS, "loadTest": "load", "maxRegressionPercent": 40}


class Trials(Operator):
    def __init__(self, folder):
        super().__init__(folder)
        self.vllm, self.port = cpu_vllm(), 20000 + standin.free_port() % 8000

    def fleet(self, args, gates):
        engine = {"command": self.vllm.command, "version": PROFILE["engine"]["version"]}
        return (
            profile(model=str(self.vllm.model), engine=engine, env=ENV, args=PROFILE["args"] | args),
            pool(local={"supervisor": "supervisord"}, hardware="cpu"),
            deployment(port=self.port, rollout={"gates": gates, "drainTimeout": "1s"}),
            LOAD,
        )

    def attempt(self, args, gates, code):
        """The verdict of each gate, and the checks that did not pass."""
        self.write(*self.fleet(args, gates))
        (result,) = self("apply", "--yes", "-o", "json", code=code)
        found = result["outcome"]["gates"]
        print(json.dumps({"args": args, "gates": found}))
        failed = [check["name"] for each in found for check in each["checks"] if check["verdict"] != "pass"]
        return {each["gate"]: each["verdict"] for each in found}, failed


@pytest.fixture(scope="module")
def gpufleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFLEET_HOME", str(folder / "home"))
        trials = Trials(folder)
        try:
            assert trials.attempt({}, {"answers": ANSWERS}, 0) == ({"answers": "pass"}, [])
            yield trials
        finally:
            trials("destroy", "--yes")


def assert_rejected(gpufleet, args, gates, gate, check):
    before = gpufleet.replicas(code=0)
    verdicts, failed = gpufleet.attempt(args, gates, 1)
    assert (verdicts[gate], check in failed) == ("fail", True)
    assert gpufleet.replicas(code=0) == before


def test_random_weights_are_healthy_and_fast_and_are_rolled_back(gpufleet):
    assert_rejected(gpufleet, {"load-format": "dummy"}, BOTH, "answers", "surprise at a repeated passage")


def test_a_rope_theta_divided_by_ten_is_rolled_back(gpufleet):
    theta = json.loads((gpufleet.vllm.model / "config.json").read_text())["rope_theta"]
    args = {"hf-overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": theta / 10}}}
    assert_rejected(gpufleet, args, {"answers": {"longPromptTokens": 600}}, "answers", "drift in generating")


def test_one_sequence_at_a_time_is_rolled_back_for_its_speed(gpufleet):
    gates = BOTH | {"answers": False}
    assert_rejected(gpufleet, {"max-num-seqs": 1}, gates, "performance", "tokens/s at concurrency 8")


def test_lm_eval_scores_a_local_task(gpufleet, tmp_path, monkeypatch):
    tools = CACHE / "lm-eval"
    if not (tools / "bin/lm_eval").exists():
        uv = [sys.executable, "-m", "uv"]
        subprocess.run([*uv, "venv", "--quiet", "--clear", tools], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--quiet", "--python", tools, "lm-eval[api]>=0.4.10", "transformers"],
            check=True,
        )
    monkeypatch.setenv("PATH", f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}")
    rows = [("The capital of France is", "Paris"), ("The capital of Italy is", "Rome")]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"q": q, "a": a}) for q, a in rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_choice": ["Paris", "Rome", "Oslo"],
        "doc_to_target": "{{['Paris', 'Rome'].index(a)}}",
        "metric_list": [{"metric": "acc"}],
    }
    written = {"output_type": "generate_until", "doc_to_target": "{{a}}", "doc_to_choice": None}
    written |= {"generation_kwargs": {"until": ["."], "max_gen_toks": 1}, "task": "written"}
    written |= {"metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}]}
    for each in (task, task | written):
        (tmp_path / f"{each['task']}.yaml").write_text(json.dumps(each))
    server = Server(url=gpufleet.replicas()["chat-0"]["url"], name="chat-0").identified()

    def scored(name, least, **fields):
        evaluation = Evaluation(task=name, min_score=least, include_path=str(tmp_path), **fields)
        return evaluate(evaluation, server, offline=True)

    assert (check := scored("capitals", 1, tokenizer=str(gpufleet.vllm.model))).verdict == "pass", check
    assert (check := scored("written", 1.1)).verdict == "fail", check
    assert (check := scored("capitals", 1)).new.endswith("set lmEval.tokenizer"), check


def test_another_context_length_passes_both_gates(gpufleet):
    assert gpufleet.attempt({"max-model-len": 1024}, BOTH, 0) == (
        {"answers": "pass", "performance": "pass"},
        [],
    )


def test_float32_passes_the_answers_gate(gpufleet):
    assert gpufleet.attempt({"dtype": "float32"}, {"answers": ANSWERS}, 0) == ({"answers": "pass"}, [])
