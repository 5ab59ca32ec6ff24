"""The folder that gpufleet keeps on the operator's machine."""

import os
from pathlib import Path


def home() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return Path(os.environ.get("GPUFLEET_HOME") or data / "gpufleet").absolute()
