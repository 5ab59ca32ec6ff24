"""Weights are fetched by the engine's own hub client, from the real hub."""

import pytest

from gpufleet.engine.weights import fetch_arguments
from gpufleet.hardware.table import by_name
from gpufleet.host.errors import HostError
from gpufleet.host.replicas.weights import fetch_weights
from gpufleet.host.site import Site
from gpufleet.model.record import Pins, Slot
from gpufleet.plan.hosts.replicas import assign, replica_spec
from tests.documents import deployment, goal_of, pool, profile
from tests.real.cpu_vllm import PROFILE, cpu_vllm


def fetch(folder, model, **args):
    model = profile(model=model, engine={"command": cpu_vllm().command}, args=args)
    goal = goal_of(folder, model, pool(local={}, hardware="cpu"), deployment())
    (wanted,) = goal.deployments
    launch, slot = wanted.launch_on(by_name("cpu")), Slot(name="chat-0", host="", port=1, hardware="cpu")
    spec = replica_spec(goal.pool, assign(goal.pool, wanted.deployment, slot, launch, Pins()))
    fetch_weights(Site("rack", state=folder, cache=folder), spec, fetch_arguments(launch, None), {})


def test_a_draft_models_weights_land_in_the_cache_and_a_missing_model_is_named(tmp_path):
    fetch(tmp_path, str(tmp_path), **{"speculative-config": {"model": PROFILE["model"]}})
    (snapshot,) = tmp_path.glob("huggingface/hub/models--*/snapshots/*")
    names = {path.name for path in snapshot.iterdir()}
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= names
    assert not names & {"onnx", "training_args.bin"}
    with pytest.raises(HostError, match=f"{PROFILE['model']} cannot be fetched"):
        fetch(tmp_path, PROFILE["model"], revision="no-such-branch")
