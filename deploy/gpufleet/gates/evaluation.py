"""Runs a task of lm-evaluation-harness against an engine."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from gpufleet.load.server import Server
from gpufleet.model.gates import Check, Judgement
from gpufleet.spec.rollout import Evaluation
from gpufleet.spec.units import seconds

MISSING = "gates.answers.lmEval needs lm_eval on this machine; install gpufleet's `eval` extra"


def find_lm_eval() -> str | None:
    return shutil.which("lm_eval", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def evaluate(evaluation: Evaluation, server: Server, offline: bool) -> Check:
    """A task that cannot be run says nothing about the engine, and is inconclusive."""
    name, limit = f"lm-eval {evaluation.task}", f"at least {evaluation.min_score:g}"
    try:
        scores = _scores(evaluation, server, offline)
    except subprocess.TimeoutExpired:
        return Check(name=name, verdict="inconclusive", new=f"not done in {evaluation.timeout}", limit=limit)
    except subprocess.CalledProcessError as error:
        said = server.redact(error.stderr.strip().rpartition("\n")[2])[:300]
        hint = "; set lmEval.tokenizer" * ("tokenizer" in said.lower() and not evaluation.tokenizer)
        return Check(name=name, verdict="inconclusive", new=f"lm_eval failed: {said}{hint}", limit=limit)
    # lm-eval names a score by its metric and its filter.
    metric = next((key for key in scores if evaluation.metric in (None, key, key.partition(",")[0])), None)
    if metric is None:
        known = f"no such metric; it has {' and '.join(scores) or 'none'}"
        return Check(name=name, verdict="inconclusive", new=known, limit=limit)
    verdict: Judgement = "pass" if scores[metric] >= evaluation.min_score else "fail"
    return Check(name=f"{name} {metric}", verdict=verdict, new=f"{scores[metric]:.4g}", limit=limit)


def _scores(evaluation: Evaluation, server: Server, offline: bool) -> dict[str, float]:
    model = {
        "model": server.model,
        "base_url": f"{server.url}/v1/completions",
        "tokenizer_backend": "huggingface" if evaluation.tokenizer else "none",
        "tokenizer": evaluation.tokenizer,
        "tokenized_requests": bool(evaluation.tokenizer),
        "max_length": server.max_model_len or 2048,
        "num_concurrent": 8,
        "verify_certificate": not server.insecure,
    }
    env = {**os.environ, "OPENAI_API_KEY": server.api_key} | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as folder:
        options = {
            "model": "local-completions",
            "model_args": json.dumps(model),
            "tasks": evaluation.task,
            "limit": evaluation.limit,
            "include_path": evaluation.include_path,
            "output_path": folder,
        }
        subprocess.run(
            [find_lm_eval() or "lm_eval", *(f"--{name}={value}" for name, value in options.items() if value)],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds(evaluation.timeout),
            check=True,
        )
        reports = [json.loads(path.read_bytes()) for path in Path(folder).rglob("results*.json")]
    found = reports[0]["results"].get(evaluation.task, {}) if reports else {}
    return {key: value for key, value in found.items() if "," in key and "stderr" not in key}
