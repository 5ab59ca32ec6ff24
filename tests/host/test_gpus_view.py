"""What `gpufleet facts` prints for a host."""

from rich.console import Console

from gpufleet.cli.facts_view import facts_view, report_as_json
from gpufleet.host import tuning
from gpufleet.model.facts import Facts, Gpu
from gpufleet.model.status import HostReport
from tests import fake_amdgpu as fake
from tests.fake_amdgpu.tuned import TunedHost


def printed(*arguments):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(facts_view(*arguments))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_a_partitioned_host_fits_80_columns_with_its_holders_and_drift(tmp_path, monkeypatch):
    host = TunedHost(fake.mi300x(2), tmp_path, monkeypatch)
    host.apply(memoryPartition="nps4", powerCapWatts=600)
    host.fake.gpus[0].cap = 750
    host.fake.hold(7, "[red]vllm", ("0000:45:00.0", 1), ("0000:45:00.0", 2))
    lines = printed("n1", host.facts(), tuning.observe(host.root, host.state))
    assert lines[0].startswith("n1 2 x mi300x (gfx942), kernel 6.12.0, ROCm 7.2.0, driver 6.16.6")
    assert "0000:45:00.0 0 0 cpx/nps4 8 0/192 150/600 41 132 0" in lines
    assert "[red]vllm (pid 7) holds 0000:45:00.0" in lines
    assert lines[-2:] == ["tuned by rack", "powerCapWatts is 750 W, wanted 600 W"]


def test_what_is_unknown_is_never_shown_as_zero():
    gpu = Gpu(pci="0000:01:00.0", vendor="amd", device_id="740f", arch="gfx90a", power_cap_watts=300)
    assert printed("n1", Facts(gpus=(gpu,), problems=("no KFD",)))[1:] == [
        "PCI Devs W/cap",
        "0000:01:00.0 0 ?/300",
        "problem: no KFD",
    ]
    assert printed("n1", Facts()) == ["n1 no GPUs"]


def test_json_has_the_promised_keys_with_null_for_the_unknown(tmp_path, monkeypatch):
    host = TunedHost(fake.v340(), tmp_path, monkeypatch)
    observed = {"settings": tuning.observe(host.root, host.state)["settings"]}
    report = report_as_json(HostReport(host="n1", facts=host.facts(), tuning=observed))
    gpu = report["gpus"][0]
    assert (report["host"], report["settings"]["host"]["resetMethod"], report["tunedBy"]) == (
        "n1",
        "auto",
        [],
    )
    assert [gpu[key] for key in ("pci", "arch", "numaNode", "computePartition")] == [
        "0000:05:00.0",
        "gfx900",
        0,
        None,
    ]
    assert gpu["devices"][0]["vramBytes"] == gpu["vramBytes"]
    assert report_as_json(HostReport(host="n2", error="timed out"))["error"] == "timed out"
