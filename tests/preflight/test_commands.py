import shlex
import sys

import msgspec
import pytest

from gpufleet.engine.catalogue import Entry, catalogue_of
from gpufleet.targets.hosts import ansible
from tests import fake_amdgpu, standin
from tests.cli.conftest import DirectTransport
from tests.documents import deployment, document, pool, profile
from tests.preflight.world import llama_70b_fp8, write_model

IMAGE = {"image": "vllm/vllm-openai-rocm:v0.27.1"}
CPX = document("HostProfile", "cpx", computePartition="cpx")


def big(model="org/model", engine=IMAGE, **args):
    return profile(
        model=model, engine=engine, args={"max-model-len": 8192, **args}, env={"VLLM_ROCM_USE_AITER": 1}
    )


def fit_of(report):
    (fit,) = [each["memory"] for each in report["findings"] if each["id"] == "memory"]
    return fit


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", llama_70b_fp8())


@pytest.fixture
def on_host(tmp_path, monkeypatch):
    """Makes the local pool a host with one MI300X."""

    def on_host(compute):
        host = fake_amdgpu.mi300x(1)
        host.gpus[0].compute = compute
        root = fake_amdgpu.dump(host, tmp_path / "root")
        monkeypatch.setattr(DirectTransport, "root", str(root))
        monkeypatch.setattr(ansible, "AnsibleTransport", DirectTransport)

    return on_host


def test_a_finding_gives_its_line_id_reason_and_fix_and_render_runs_no_preflight(gpufleet):
    gpufleet.write(profile(engine=IMAGE, overrides=[{"when": {"gpu": "mi355x"}, "args": {"swap-space": 4}}]))
    line = 1 + next(n for n, text in enumerate(gpufleet.file.read_text().splitlines()) if "swap" in text)
    said = gpufleet("validate", code=2)
    assert f"fleet.yaml:{line}: model: vLLM 0.27.1 has no --swap-space: it was last seen in" in said
    assert "[flag-removed]\n  fix: remove it" in said
    report = gpufleet("validate", "-o", "json", code=2)
    assert (report["valid"], report["problems"][0]["line"], report["findings"][0]["line"]) == (
        False,
        line,
        line,
    )
    gpufleet("validate", "--hardware", "mi300x")
    assert "--swap-space 4" in gpufleet("render", "--hardware", "mi355x")


@pytest.mark.parametrize(
    "rack",
    [
        pool(ssh={"inventory": "x"}, hardware="mi300x", hostProfile="cpx"),
        pool(kubernetes={"gpuResource": "amd.com/cpx_nps4"}, hardware="mi300x"),
    ],
)
def test_validate_refuses_70b_fp8_on_one_cpx_partition(gpufleet, hub, rack):
    gpufleet.write(big(), CPX, rack, deployment())
    fit = fit_of(gpufleet("validate", "-o", "json", code=2))
    assert (fit["verdict"], fit["smallestTp"]) == ("no", 4)
    gpufleet.write(big(), pool(ssh={"inventory": "x"}), deployment())
    assert fit_of(gpufleet("validate", "--hardware", "mi300x", "-o", "json"))["verdict"] == "fits"


def test_validate_asks_the_pools_mirror_even_offline(gpufleet, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/public")
    gpufleet.write(big(), pool(local={}, hardware="mi300x"), deployment())
    assert (fit_of(gpufleet("validate", "--offline", "-o", "json"))["verdict"], hub.requests) == (
        "unknown",
        [],
    )
    gpufleet.write(big(), pool(local={}, hardware="mi300x", mirrors={"hubEndpoint": hub.url}), deployment())
    assert fit_of(gpufleet("validate", "--offline", "-o", "json"))["verdict"] == "fits"


def test_validate_checks_the_load_test_of_a_gate(gpufleet):
    long = document("LoadTest", "long", inputLen=8192)
    gpufleet.write(big(), long, pool(local={}), deployment(rollout={"gates": {"loadTest": "long"}}))
    assert "set max-model-len: 8320" in gpufleet("validate", code=2)


@pytest.mark.parametrize(
    ("found", "wanted", "code"), [("SPX", {}, 0), ("CPX", {}, 1), ("SPX", {"hostProfile": "cpx"}, 1)]
)
def test_plan_judges_by_the_devices_that_a_host_has_or_will_have(
    gpufleet, on_host, folder, found, wanted, code
):
    on_host(compute=found)
    engine = {"command": standin.COMMAND, "version": "0.32.0"}
    gpufleet.write(
        big(folder, engine), CPX, pool(local={"supervisor": "supervisord"}, **wanted), deployment()
    )
    (plan,) = gpufleet("plan", "-o", "json", code=code)
    assert fit_of(plan)["verdict"] == ("no" if code else "fits")
    if code:
        assert "Nothing was changed" in gpufleet.apply(code=1)
        assert "on each 24.0 GiB device [memory]" in gpufleet.transcript
        gpufleet("destroy", "--yes")


def test_a_fork_is_checked_against_the_catalogue_that_it_gave(gpufleet, tmp_path):
    stock = catalogue_of("0.32.0")
    fork = msgspec.structs.replace(
        stock, version="0.1.dev1", flags=stock.flags | {"ours": Entry(type="integer")}
    )
    (tmp_path / "answer").write_bytes(b"a banner\n" + msgspec.json.encode(fork))
    python = f"grep -q environment_variables && cat {shlex.quote(str(tmp_path / 'answer'))}"
    status, printed, _ = gpufleet._run(["flags", "--", "sh", "-c", python])
    assert status == 0
    (tmp_path / "fork.json").write_text(printed)
    own = {"engine": IMAGE, "preflight": {"catalogue": "fork.json"}}
    gpufleet.write(profile(args={"ours": 1}, **own))
    assert gpufleet("validate", "-o", "json")["findings"] == []
    gpufleet.write(profile(args={"ours": "x"}, **own))
    assert "--ours cannot be 'x'" in gpufleet("validate", code=2)
    (tmp_path / "fork.json").unlink()
    assert "fork.json cannot be read" in gpufleet("validate", code=2)


def test_flags_says_why_a_python_gave_no_catalogue(gpufleet):
    status, _, said = gpufleet._run(["flags", "--", sys.executable, "-I", "-S"])
    assert (status, "No module named 'vllm'" in said) == (1, True)
    assert gpufleet._run(["flags", "/no/such/python"])[0] == 2
