"""Build what the lab lacks, then run pytest in a sealed box: python -m tests.lab [pytest arguments]"""

import argparse
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.lab.rig import images, rootfs, tools
from tests.lab.rig.box import run_in_box
from tests.lab.rig.system import LabError

NOT_SLOW = "not slow"
# The caller's arguments come later, and so win.
PYTEST = (sys.executable, "-m", "pytest", "-o", "testpaths=tests/lab", "-o", "timeout=900", "-m", NOT_SLOW)


def _may_select_slow_tests(arguments):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", default=NOT_SLOW)
    return parser.parse_known_args(arguments)[0].m != NOT_SLOW


def _build(with_guest):
    """Build side by side, and return the tool trees for the box."""
    trees = [tools.debian_tools]
    others = [tools.kubernetes_tools, rootfs.docker_rootfs, images.python_layer]
    if with_guest:
        trees.append(tools.qemu_tools)
        others.append(rootfs.guest_rootfs)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda build: build(), trees + others))[: len(trees)]


def main(arguments):
    if os.geteuid() != 0:
        sys.exit("lab: run this as root; it creates namespaces, mounts and control groups.")
    try:
        trees = _build(_may_select_slow_tests(arguments))
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        return run_in_box([*PYTEST, *arguments], trees)
    except LabError as error:
        sys.exit(f"lab: {error}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
