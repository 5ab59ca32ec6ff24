"""HostProfile documents, as the loader takes or refuses them."""

import pytest

from gpufleet.model.errors import InputError
from gpufleet.plan.checks import checked_fleet
from gpufleet.spec.hostprofile import HostProfile


def loaded(folder, spec):
    path = folder / "profile.yaml"
    path.write_text(f"apiVersion: gpufleet/v1\nkind: HostProfile\nmetadata: {{name: tuned}}\nspec: {spec}\n")
    return checked_fleet([str(path)]).host_profiles["tuned"]


@pytest.mark.parametrize("field", sorted(set(HostProfile.__struct_encode_fields__) - {"name", "overrides"}))
def test_null_sets_nothing_and_allows_no_reboot(tmp_path, field):
    profile = loaded(tmp_path, f"{{{field}: null}}")
    assert set(profile.given().values()) <= {None}
    assert profile.reboot != "ifNeeded"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{resetMethod: 2}", r"mode1 \(which is reset_method=2\)"),
        ("{powerCapWatts: 600000000}", "at most 5000"),
        ("{kernelArgs: ['iommu=pt quiet']}", "one kernel argument"),
        ("{performanceLevel: auto, determinismClockMhz: 1900}", "takes its place"),
        (
            "{overrides: [{when: {vendor: amd}, performanceLevel: low, determinismClockMhz: 900}]}",
            "takes its place",
        ),
        ("{overrides: [{when: {gpu: mi355}, powerCapWatts: 500}]}", "mi355x"),
    ],
)
def test_a_slip_is_explained(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, spec)
