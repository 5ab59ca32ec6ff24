import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.hardware.table import all_hardware, by_name, identify
from gpufleet.host.gpus.products import product_of
from gpufleet.model.errors import InputError
from gpufleet.model.facts import Gpu

GIB = 2**30


def gpu(vendor, **fields):
    return Gpu(pci="0000:01:00.0", vendor=vendor, **fields)


@pytest.mark.parametrize(("typed", "name"), [("MI300X", "mi300x"), (" cpu", "cpu"), ("MI250X", "mi250")])
def test_a_name_is_found_however_it_is_typed(typed, name):
    assert by_name(typed).name == name


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"did you mean mi355x\?"):
        by_name("mi355")


def test_the_table_agrees_with_what_hosts_report():
    for entry in all_hardware():
        for device_id in entry.device_ids:
            assert identify(gpu(entry.vendor, device_id=device_id)) == entry
            if entry.vendor == "amd":
                assert product_of(device_id)[:2] == (entry.product, entry.arch)


@pytest.mark.parametrize(
    ("vendor", "label", "name"),
    [
        ("nvidia", "NVIDIA-H100-80GB-HBM3", "h100"),
        ("nvidia", "NVIDIA-A100-SXM4-40GB", "a100-40gb"),
        ("nvidia", "NVIDIA A100 80GB PCIe", "a100"),
        ("nvidia", "NVIDIA-L40S-SHARED", "l40s"),
        ("nvidia", "NVIDIA RTX A1000", "rtx-a1000"),
        ("nvidia", "NVIDIA GH200 480GB", "gh200-480gb"),
        ("amd", "AMD_Instinct_MI300X_OAM", "mi300x"),
    ],
)
def test_a_product_label_names_the_type(vendor, label, name):
    assert identify(gpu(vendor, product=label)).name == name


def test_a_variant_with_other_memory_keeps_its_name_and_its_own_size():
    assert identify(gpu("amd", device_id="6864", vram_bytes=16 * GIB - 2**24)) == by_name("v340")
    small = identify(gpu("amd", device_id="6864", vram_bytes=8 * GIB))
    assert (small.name, small.vram_bytes) == ("v340", 8 * GIB)


def test_an_unlisted_gpu_takes_what_is_known_of_its_architecture():
    unlisted = identify(gpu("amd", device_id="74ff", arch="gfx942"))
    assert (unlisted.name, unlisted.dtypes) == ("amd-74ff", by_name("mi300x").dtypes)
    assert identify(gpu("amd", arch="gfx1100")).dtypes is None


@settings(derandomize=True, database=None)
@given(st.none() | st.text("aZ0 -_.é中\n"))
def test_any_product_gets_a_dns_safe_name(product):
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?", identify(gpu("nvidia", product=product)).name)
