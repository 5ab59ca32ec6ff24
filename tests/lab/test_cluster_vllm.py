"""Real vLLM, on the CPU, in a pod. Its environment and its model are mounted in."""

import pytest

from tests import standin
from tests.lab.cluster_fleet import Fleet
from tests.lab.rig.system import wait_for
from tests.real.cpu_vllm import ENV, PROFILE, cpu_vllm


@pytest.mark.slow
def test_real_vllm_answers_through_the_service(cluster, namespace, tmp_path):
    vllm, fleet = cpu_vllm(), Fleet(cluster, namespace, tmp_path, gated=True)
    (packages,) = vllm.venv.glob("lib/python3*/site-packages")
    profile = {
        "model": str(vllm.model),
        "engine": {"command": ["python3", "-m", "vllm.entrypoints.cli.main", "serve"]},
        "args": PROFILE["args"] | {"served-model-name": "smol"},
        "env": ENV | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"},
        "mounts": [{"host": str(vllm.venv), "readOnly": True}],
        "startTimeout": "4m",
    }
    gates = {"answers": {"longPromptTokens": 256}}
    fleet.edit(profile=profile, pool={"hardware": "cpu"}, deployment={"rollout": {"gates": gates}})
    fleet.apply()
    wait_for(lambda: fleet.get("endpoints/chat").get("subsets"), "the Service")
    question = {"model": "smol", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    answer = standin.call(f"http://{fleet.service_address()}:8000/v1/completions", question)
    assert "Paris" in answer["choices"][0]["text"]
    assert fleet.status().deployments[0].replicas[0].state == "ready"
    fleet.destroy()
