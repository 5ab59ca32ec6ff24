import json
from importlib import resources

import pytest

from gpufleet.plan.checks import checked_fleet
from gpufleet.plan.cluster.patch import patched
from gpufleet.spec.problems import DocumentError

SPECS = {
    "ModelProfile": {"model": "org/model", "engine": {"image": "vllm/vllm-openai:v0.27.1"}},
    "Pool": {"kubernetes": {}},
    "ModelDeployment": {"profile": "chat", "pool": "chat"},
}
ON_HOSTS = {"Pool": {"kubernetes": None, "local": {}}}


def deployment(**fields):
    return {"ModelDeployment": fields}


def patch(**spec):
    return deployment(pod={"patch": {"spec": spec}})


@pytest.mark.parametrize(
    ("change", "field", "said"),
    [
        (deployment(listen="0.0.0.0"), "listen", "does nothing on Kubernetes"),
        (deployment(placement={"gpus": ["0000:e5:00.0"]}), "placement.gpus", "device plugin"),
        (deployment(container={"args": ["--init"]}), "container.args", "pod.patch"),
        (
            deployment(rollout={"drainTimeout": "120s"}, pod={"terminationGracePeriodSeconds": 30}),
            "pod.terminationGracePeriodSeconds",
            "more than 125",
        ),
        (
            patch(terminationGracePeriodSeconds=30),
            "pod.patch.spec.terminationGracePeriodSeconds",
            "more than 65",
        ),
        (patch(containers="engine"), "pod.patch", "does not make a pod"),
        (patch(containers=[]), "pod.patch", "removes the container"),
        (
            patch(containers=[{"name": "engine", "resources": {"limits": {"cpu": "lots"}}}]),
            "pod.patch",
            "quantity",
        ),
        (
            deployment(
                pod={"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}}}
            ),
            "pod.affinity",
            "does not make a pod",
        ),
        (deployment(pod={"labels": {"gpufleet/track": "x"}}), "pod.labels.gpufleet/track", "gpufleet's own"),
        (deployment(pod={"labels": {"model": "org/model"}}), "pod.labels.model", "63 letters"),
        (deployment(pod={"memory": "16GB"}), "pod.memory", "256Gi"),
        ({"ModelProfile": {"engine": None}}, "profile", "no engine.image"),
        (
            {"Pool": {"weightCache": "/w", "kubernetes": {"weightCacheClaim": "w"}}},
            "weightCache",
            "remove one",
        ),
        ({"Pool": {"kubernetes": {"nodePods": {"root": "/"}}}}, "kubernetes.nodePods.root", "other than /"),
        (ON_HOSTS | deployment(pod={"cpu": 1}), "pod", "needs a Kubernetes pool"),
        (ON_HOSTS | deployment(replicas="external"), "replicas", "needs a Kubernetes pool"),
        (
            ON_HOSTS | deployment(secrets={"A": {"kubernetesSecret": {"name": "a"}}}),
            "secrets.A.kubernetesSecret",
            "env or file",
        ),
    ],
)
def test_a_mistake_is_found_offline_at_its_field(tmp_path, change, field, said):
    documents = (
        {"apiVersion": "gpufleet/v1", "kind": kind, "metadata": {"name": "chat"}, "spec": spec}
        for kind, spec in patched(SPECS, change).items()
    )
    (tmp_path / "fleet.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    with pytest.raises(DocumentError) as raised:
        checked_fleet([str(tmp_path)])
    (problem,) = raised.value.problems
    assert problem.field == f"spec.{field}"
    assert said in problem.message


@pytest.mark.parametrize(
    "example",
    sorted((resources.files("gpufleet.manifests") / "examples").glob("kubernetes*.yaml")),
    ids=lambda path: path.name,
)
def test_the_examples_have_no_mistake(example):
    assert checked_fleet([str(example)]).deployments
