"""Settings of the whole host, their files, and what waits for a reboot."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.host import machine, tuning
from gpufleet.host.errors import HostError
from tests import fake_amdgpu as fake
from tests.fake_amdgpu.model import BOOT_ARGS
from tests.fake_amdgpu.tuned import TunedHost

ARGS = ["pci=realloc=off", "pci=bfsort", "iommu=pt"]
families = pytest.mark.parametrize("family", ["debian", "rhel"])


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    return lambda model: TunedHost(model, tmp_path, monkeypatch)


def old_kernel(**fields):
    return fake.mi300x(1, reset_method_writable=False, **fields)


def pending(result):
    return [change["setting"] for change in result["pendingReboot"]]


@pytest.mark.parametrize("found", [1, 2, 3])
def test_any_kind_of_numa_balancing_counts_as_on_and_comes_back_as_it_was(tuned, found):
    host = tuned(fake.mi300x(1))
    with host.fake.changing():
        host.fake.numa_balancing = found
    assert not host.plan(numaBalancing=True).changes
    assert host.apply(numaBalancing=False)["changed"]
    assert not host.apply(numaBalancing=False)["changed"]
    host.fake.boot()
    assert host.fake.numa_balancing == 0
    host.apply()
    assert host.fake.numa_balancing == found


def test_drift_of_a_value_or_of_its_file_is_repaired(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(numaBalancing=False)
    with host.fake.changing():
        host.fake.numa_balancing = 1
    assert host.plan(numaBalancing=False).describe() == ["numaBalancing: on -> off (live)"]
    host.apply(numaBalancing=False)
    files = host.files()
    for path in [path for path in (host.root / "etc").rglob("*") if path.is_file()]:
        path.unlink()
        assert host.apply(numaBalancing=False)["changed"]
        assert host.files() == files


def test_huge_pages_and_governors_survive_a_reboot_and_go_back_cpu_by_cpu(tuned):
    host = tuned(fake.mi300x(1))
    with host.fake.changing():
        host.fake.governors[2] = "powersave"
    host.apply(cpuGovernor="performance", transparentHugePages="always")
    host.reboot()
    assert (set(host.fake.governors), host.fake.huge_pages) == ({"performance"}, "always")
    host.apply()
    assert host.fake.governors == ["schedutil", "schedutil", "powersave", "schedutil"]
    assert host.fake.huge_pages == "madvise"


def test_a_writable_reset_method_needs_no_reboot(tuned):
    host = tuned(fake.mi300x(1))
    assert not pending(host.apply(resetMethod="mode1"))
    assert host.fake.reset_method == 2


@families
def test_a_module_option_and_kernel_arguments_are_pending_until_the_reboot(tuned, family):
    host = tuned(old_kernel(family=family))
    spec = {"resetMethod": "mode1", "kernelArgs": ARGS}
    assert pending(host.apply(**spec)) == ["resetMethod", "kernelArgs"]
    plan = host.plan(**spec)
    assert (plan.needs_apply, plan.needs_reboot) == (False, True)
    again = host.apply(**spec)
    assert (again["changed"], pending(again)) == (False, ["resetMethod", "kernelArgs"])

    host.reboot()
    assert host.fake.reset_method == 2
    assert sorted(host.fake.cmdline.split()) == sorted(BOOT_ARGS.split() + ARGS)
    assert host.plan(**spec).cost is None

    assert pending(host.apply()) == ["resetMethod", "kernelArgs"]
    assert host.files() == []
    host.reboot()
    assert (host.fake.reset_method, sorted(host.fake.cmdline.split())) == (-1, sorted(BOOT_ARGS.split()))


@families
def test_removing_one_setting_stays_pending_and_spares_the_hosts_own_arguments(tuned, family):
    host = tuned(old_kernel(family=family))
    host.apply(resetMethod="mode1", kernelArgs=[*ARGS, "quiet"])
    host.reboot()
    host.apply(kernelArgs=["pci=bfsort"])
    plan = host.plan(kernelArgs=["pci=bfsort"])
    assert (plan.needs_apply, [change.cost for change in plan.changes]) == (False, ["reboot", "reboot"])
    host.reboot()
    assert sorted(host.fake.cmdline.split()) == sorted([*BOOT_ARGS.split(), "pci=bfsort"])
    assert not host.apply(kernelArgs=["pci=bfsort"])["changed"]


@families
def test_an_argument_added_again_before_its_removal_took_effect_is_still_ours(tuned, family):
    host = tuned(old_kernel(family=family))
    host.apply(kernelArgs=["iommu=pt"])
    host.reboot()
    host.apply()
    host.apply(kernelArgs=["iommu=pt"])
    host.apply()
    host.reboot()
    assert host.fake.cmdline == BOOT_ARGS


@families
def test_a_new_value_for_an_argument_replaces_ours(tuned, family):
    host = tuned(old_kernel(family=family))
    for argument in ("iommu=pt", "iommu=off"):
        host.apply(kernelArgs=[argument])
        host.reboot()
    assert [one for one in host.fake.cmdline.split() if "iommu" in one] == ["iommu=off"]


@pytest.mark.parametrize("argument", ["amdgpu.reset_method=4", "amdgpu.reset-method=4"])
def test_a_command_line_that_beats_modprobe_is_refused_not_rebooted(tuned, argument):
    plan = tuned(old_kernel(extra_args=argument)).plan(resetMethod="mode1", reboot="ifNeeded")
    assert f"{argument} on the kernel command line beats modprobe.d" in plan.refusals[0]
    assert not plan.needs_reboot


def test_a_file_that_modprobe_reads_later_is_named(tuned):
    host = tuned(old_kernel())
    (host.root / "etc/modprobe.d").mkdir(parents=True)
    for name in ("amdgpu.conf", "zzz.conf"):
        assert not host.plan(resetMethod="mode1").refusals
        (host.root / "etc/modprobe.d" / name).write_text("options amdgpu noretry=1 reset_method=4\n")
    assert "/etc/modprobe.d/zzz.conf sets reset_method=4" in host.plan(resetMethod="mode1").refusals[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"bootloader_ignores_config": True}, "still none after a reboot"),
        ({"extra_args": "iommu=off"}, "iommu=off comes after iommu=pt"),
    ],
)
def test_a_reboot_that_did_not_help_is_not_asked_for_again(tuned, fault, message):
    host = tuned(old_kernel(**fault))
    host.apply(kernelArgs=["iommu=pt"])
    host.reboot()
    plan = host.plan(kernelArgs=["iommu=pt"])
    assert message in plan.refusals[0]
    assert not plan.needs_reboot
    assert not pending(host.apply())
    assert host.files() == []


def test_a_failed_rebuild_is_repeated(tuned):
    host = tuned(old_kernel(broken={"update-initramfs": "No space left on device"}))
    with pytest.raises(HostError, match="No space left"):
        host.apply(resetMethod="mode1")
    host.reboot()
    host.fake.broken.clear()
    assert pending(host.apply(resetMethod="mode1")) == ["resetMethod"]
    host.reboot()
    assert host.fake.reset_method == 2


def test_pools_share_equal_settings_until_the_last_one_leaves(tuned):
    host = tuned(fake.mi300x(1))
    host.apply("a", powerCapWatts=600)
    assert not host.apply("stranger")["changed"]
    with pytest.raises(
        HostError, match=r"pool a also tunes this host and wants powerCapWatts .* 600 W, not 500 W"
    ):
        host.send({"gpus": {"*": {"powerCapWatts": 500}}}, "b")
    host.apply("b", powerCapWatts=600)
    host.apply("a")
    assert host.all("cap") == {600}
    host.apply("b")
    assert (host.all("cap"), host.files()) == ({750}, [])


def test_the_boot_unit_runs_the_agent_with_paths_kept_as_text(tuned):
    host = tuned(fake.mi300x(1))
    host.state = host.state.with_name('my "50%" $tate')
    host.send({"host": {"numaBalancing": False}}, python="/usr/bin/python3")
    unit = (host.root / "etc/systemd/system/multi-user.target.wants/gpufleet-tuning.service").read_text()
    state = f'{host.state.parent}/my \\"50%%\\" $$tate'
    assert (
        f'ExecStart=/usr/bin/python3 "{state}/agent.pyz" boot --root {host.root} --state "{state}"\n' in unit
    )


def test_reboot_answers_with_the_old_boot_id(tuned):
    host = tuned(fake.mi300x(1))
    before = host.fake.boot_id
    assert tuning.reboot(host.root)["bootId"] == before != host.fake.boot_id


def test_under_another_root_the_machines_own_programs_are_out_of_reach(tmp_path):
    with pytest.raises(HostError, match="true is not installed"):
        machine.run(tmp_path, "true")


def test_a_program_that_hangs_is_given_up_on(tmp_path):
    program = tmp_path / "bin/stuck"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\nexec sleep 5\n")
    program.chmod(0o755)
    with pytest.raises(HostError, match="did not finish"):
        machine.run(tmp_path, "stuck", timeout=0.05)


profiles = st.fixed_dictionaries(
    {},
    optional={
        "numaBalancing": st.booleans(),
        "resetMethod": st.sampled_from(["mode1", "baco"]),
        "kernelArgs": st.lists(st.sampled_from([*ARGS, "quiet"]), unique=True),
        "powerCapWatts": st.sampled_from([400, 750]),
        "determinismClockMhz": st.sampled_from([1500, 2100]),
        "computePartition": st.sampled_from(["spx", "dpx", "qpx", "cpx"]),
        "memoryPartition": st.sampled_from(["nps1", "nps2", "nps4"]),
    },
)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(profiles, st.booleans()), min_size=1, max_size=4), st.sampled_from(["debian", "rhel"])
)
def test_any_history_of_profiles_and_reboots_converges_and_is_undone(tmp_path_factory, history, family):
    with pytest.MonkeyPatch.context() as monkeypatch:
        host = TunedHost(old_kernel(family=family), tmp_path_factory.mktemp("host"), monkeypatch)
        found = host.facts().gpus
        for spec, reboots in history:
            if not host.plan(**spec).refusals:
                host.apply(**spec)
                if reboots:
                    host.reboot()
                plan = host.plan(**spec)
                assert (plan.refusals, plan.needs_apply, plan.needs_reboot and reboots) == ((), False, False)
        host.apply()
        assert (host.facts().gpus, host.files()) == (found, [])
        host.reboot()
        assert (host.fake.numa_balancing, host.fake.reset_method) == (1, -1)
        assert sorted(host.fake.cmdline.split()) == sorted(BOOT_ARGS.split())
