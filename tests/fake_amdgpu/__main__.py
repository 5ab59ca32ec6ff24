"""Writes a fake host into a folder, for `gpufleet facts --root`."""

import argparse

from tests.fake_amdgpu.folder import dump
from tests.fake_amdgpu.presets import PRESETS

parser = argparse.ArgumentParser(prog="python -m tests.fake_amdgpu", description=__doc__)
parser.add_argument("preset", choices=PRESETS)
parser.add_argument("folder")
arguments = parser.parse_args()
dump(PRESETS[arguments.preset](), arguments.folder)
