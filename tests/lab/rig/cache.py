"""Downloads and builds that are kept between runs."""

import fcntl
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

from tests.lab.rig.system import LabError

# Set inside the box, where there is no network to build with.
BOX_VARIABLE = "GPUFLEET_LAB_BOX"


def cache_root():
    return Path(os.environ.get("GPUFLEET_LAB_CACHE") or "~/.cache/gpufleet/lab").expanduser().resolve()


def cached(name, recipe, build):
    """Return the folder that `build(folder)` fills, building it once for each `recipe`.

    A conda prefix cannot be renamed, so an entry is built in place and counts only once its marker exists.
    """
    key = f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    folder, marker, lock = (cache_root() / f"{key}{suffix}" for suffix in ("", ".done", ".lock"))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if marker.exists() and folder.exists():
            return folder
        if BOX_VARIABLE in os.environ:
            raise LabError(f"{name} was not built before the box was sealed; slow tests need `-m slow`")
        marker.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        sys.stderr.write(f"lab: building {name}\n")
        started = time.monotonic()
        build(folder)
        marker.touch()
        sys.stderr.write(f"lab: built {name} in {time.monotonic() - started:.0f} s\n")
    return folder
