import re
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model.errors import InputError
from gpufleet.plan.cluster.scheduling import demands_of
from tests import standin
from tests.plan.cluster.world import node, rendered, wanted


def template(deployment, **options):
    return rendered(deployment, **options)["Deployment"]["spec"]["template"]


def engine(deployment, **options):
    return template(deployment, **options)["spec"]["containers"][0]


@pytest.mark.parametrize(("timeout", "seconds"), [("30m", 1800), ("2h", 7200), ("45s", 45)])
def test_the_startup_probe_outlasts_the_start_timeout(timeout, seconds):
    objects = rendered(wanted(profile={"startTimeout": timeout}))
    probe = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= seconds
    assert objects["Deployment"]["spec"]["progressDeadlineSeconds"] > seconds


def test_tensor_parallelism_gets_its_gpus_and_more_shared_memory():
    spec = template(wanted(tp=2))["spec"]
    assert spec["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "2"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16384Mi"}} in spec["volumes"]
    assert (
        template(wanted(container={"shmSize": "64Gi"}))["spec"]["volumes"][0]["emptyDir"]["sizeLimit"]
        == "65536Mi"
    )


@pytest.mark.parametrize(
    ("hardware", "chosen", "limits"),
    [
        ("h100", None, {"nvidia.com/gpu": "1"}),
        ("mi300x", "amd.com/cpx_nps4", {"amd.com/cpx_nps4": "1"}),
        ("h100", "amd.com/cpx_nps4", {"nvidia.com/gpu": "1"}),
        ("cpu", None, None),
    ],
)
def test_the_gpu_resource_follows_the_vendor_and_the_pool(hardware, chosen, limits):
    found = engine(wanted(), hardware=hardware, pool={"kubernetes": {"gpuResource": chosen}})
    assert found.get("resources", {}).get("limits") == limits


def test_a_deployment_named_vllm_gets_no_service_links_and_no_token():
    spec = template(wanted("vllm"))["spec"]
    assert (spec["enableServiceLinks"], spec["automountServiceAccountToken"]) == (False, False)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(alphabet="$()HF_OME{}\"' %", min_size=1))
def test_any_text_survives_kubelets_expansion(text):
    def expanded(word):
        return re.sub(r"\$\$|\$\([^)]*\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", word)

    found = engine(wanted(profile={"args": {"chat-template": text}, "env": {"A": text}}))
    assert expanded(found["args"][found["args"].index("--chat-template") + 1]) == text
    assert expanded(found["env"][0]["value"]) == text


def test_the_grace_period_covers_unrouting_and_draining():
    spec = template(wanted(rollout={"drainTimeout": "2m"}))["spec"]
    assert spec["containers"][0]["args"][-2:] == ["--shutdown-timeout", "120"]
    assert spec["terminationGracePeriodSeconds"] > 120 + int(
        spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1]
    )


def test_a_pod_waits_for_an_engine_that_cannot_drain_by_itself():
    found = engine(wanted(profile={"engine": {"version": "0.11.0"}}))
    assert "--shutdown-timeout" not in found["args"]
    script = found["lifecycle"]["preStop"]["exec"]["command"][2].replace("time.sleep(5)", "")
    with standin.serve(hang=True) as server:
        body = {"model": standin.MODEL, "prompt": "Hi", "max_tokens": 2}
        request = threading.Thread(target=standin.call, args=(f"{server.url}/v1/completions", body))
        request.start()
        with subprocess.Popen([sys.executable, "-c", script.replace(":8000", f":{server.port}")]) as hook:
            time.sleep(1)
            assert hook.poll() is None
            server.fault(hang=False)
            assert hook.wait(20) == 0
        request.join()


def test_selectors_hold_no_revision_and_a_pod_can_be_unrouted_without_being_orphaned():
    objects = rendered(wanted())
    selector = objects["Deployment"]["spec"]["selector"]["matchLabels"]
    assert selector == {
        "gpufleet/deployment": "chat",
        "gpufleet/hardware": "mi300x",
        "gpufleet/track": "stable",
    }
    assert objects["Service"]["spec"]["selector"] == {
        "gpufleet/deployment": "chat",
        "gpufleet/traffic": "enabled",
    }
    assert objects["PodDisruptionBudget"]["spec"]["maxUnavailable"] == 1


def test_a_patch_merges_by_name_and_null_removes():
    changed = {"name": "engine", "livenessProbe": None, "env": [{"name": "HF_HOME", "value": "/hf"}]}
    spec = template(
        wanted(pod={"patch": {"spec": {"containers": [changed, {"name": "side", "image": "x"}]}}})
    )["spec"]
    first, second = spec["containers"]
    assert ("livenessProbe" in first, "startupProbe" in first, second["name"]) == (False, True, "side")
    assert (first["env"][0], len(first["env"])) == ({"name": "HF_HOME", "value": "/hf"}, 4)


def test_gpu_type_placement_and_the_users_affinity_must_all_hold():
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": zones}}
    }
    demands = demands_of(template(wanted(placement={"hosts": ["n1", "n2"]}, pod={"affinity": affinity})))
    candidates = [
        ("n1", "74a1", "a"),
        ("n2", "74a1", "b"),
        ("n3", "74a1", "a"),
        ("n1", "75a3", "a"),
        ("n1", "74a1", "c"),
    ]
    admitted = [
        demands.admits(node(name, labels={"amd.com/gpu.device-id": kind, "zone": zone}))
        for name, kind, zone in candidates
    ]
    assert admitted == [True, True, False, False, False]


def test_a_render_refers_to_secrets_and_holds_none(monkeypatch):
    monkeypatch.setenv("TOKEN", "marker")
    objects = rendered(wanted(secrets={"HF_TOKEN": {"env": "TOKEN"}}))
    assert "marker" not in str(objects)
    assert "{'secretKeyRef': {'name': 'chat-secrets', 'key': 'HF_TOKEN'}}" in str(objects)


def test_an_external_count_is_left_out_and_fill_cannot_be_rendered():
    assert "replicas" not in rendered(wanted(replicas="external"))["Deployment"]["spec"]
    with pytest.raises(InputError, match="depends on the nodes"):
        rendered(wanted(replicas="fill"))


def test_the_digest_of_a_pods_inputs_never_changes():
    """If it did, upgrading gpufleet would restart every replica."""
    assert template(wanted())["metadata"]["annotations"]["gpufleet/inputs"] == "f129c9645267"
