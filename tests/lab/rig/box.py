"""The box from outside: start a command in namespaces of its own, and leave nothing of it behind."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tests.lab.rig.cache import BOX_VARIABLE, cache_root
from tests.lab.rig.cgroups import Cgroup
from tests.lab.rig.system import DIES_WITH_CALLER

CHECKOUT = Path(__file__).resolve().parents[3]
INTERRUPT_GRACE_S = 10

_UNSHARE = (
    *DIES_WITH_CALLER,
    *("unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"),
    *("--fork", "--kill-child", "--mount-proc"),
)


def run_in_box(argv, tools):
    """Run `argv` with the `usr` of each tree in `tools` laid over /usr, and return its exit status."""
    with _claimed_scratch() as scratch:
        cgroup = Cgroup.below_own(f"gpufleet-lab-{scratch.name}")
        (scratch / "cgroup.json").write_text(json.dumps([str(folder) for folder in cgroup.folders]))
        cgroup.create()
        layers = ":".join(str(tree / "usr") for tree in tools)
        init = [sys.executable, "-m", "tests.lab.rig.seal", layers, *argv]
        box = subprocess.Popen(
            [*cgroup.entering(), *_UNSHARE, *init], cwd=CHECKOUT, env=_environment(scratch)
        )
        try:
            status = box.wait()
        except KeyboardInterrupt:
            # A terminal sends Ctrl-C to pytest as well: let it print what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                box.wait(INTERRUPT_GRACE_S)
            raise
        finally:
            box.kill()
            box.wait()
        return status if status >= 0 else 128 - status


def _environment(scratch):
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return inherited | {
        BOX_VARIABLE: str(scratch),
        "GPUFLEET_LAB_CACHE": str(cache_root()),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
    }


@contextlib.contextmanager
def _claimed_scratch():
    """A folder that is locked while its owner lives, so that a later run can tell what was abandoned."""
    boxes = cache_root() / "boxes"
    boxes.mkdir(parents=True, exist_ok=True)
    scratch = boxes / secrets.token_hex(4)
    with contextlib.ExitStack() as until_done:
        with _locked(boxes):
            for other in boxes.iterdir():
                with contextlib.suppress(BlockingIOError, FileNotFoundError), _locked(other, fcntl.LOCK_NB):
                    _remove(other)
            scratch.mkdir()
            until_done.enter_context(_locked(scratch))
        until_done.callback(_remove, scratch)
        yield scratch


@contextlib.contextmanager
def _locked(folder, flags=0):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _remove(scratch):
    with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # killed before it made a cgroup
        Cgroup(json.loads((scratch / "cgroup.json").read_text())).destroy()
    shutil.rmtree(scratch)
