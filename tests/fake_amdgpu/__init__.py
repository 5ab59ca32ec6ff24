"""A stand-in for amdgpu, nvidia-smi and the kernel's settings.

`dump` writes a host into a folder, `attach` also gives this process the driver's answers to writes,
and tests/lab/fake_gpus.py serves it to other processes through FUSE.
"""

from tests.fake_amdgpu.folder import attach, dump
from tests.fake_amdgpu.presets import h100, mi250, mi300x, mi355x, v340

__all__ = ["attach", "dump", "h100", "mi250", "mi300x", "mi355x", "v340"]
