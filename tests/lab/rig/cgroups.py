"""Child control groups, which keep a box's or a host's systemd and kubelet away from everyone else's."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

from tests.lab.rig.system import wait_for


class Hierarchy(NamedTuple):
    mount_point: Path
    kind: str  # cgroup or cgroup2
    controllers: str  # as in /proc/self/cgroup; empty for cgroup2
    mounted_group: str
    own_group: str


def hierarchies():
    memberships = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        *fields, kind, _, options = line.split(" ")
        root, mount_point = fields[3], Path(fields[4])
        if not mount_point.is_relative_to("/sys/fs/cgroup"):
            continue
        for controllers, group in memberships:
            is_v1 = kind == "cgroup" and controllers.split(",")[0] in options.split(",")
            if is_v1 or (kind == "cgroup2" and not controllers):
                yield Hierarchy(mount_point, kind, controllers, root, group)


class Cgroup:
    """One folder in each hierarchy."""

    def __init__(self, folders):
        self.folders = [Path(folder) for folder in folders]

    @classmethod
    def below_own(cls, name):
        return cls(
            each.mount_point / Path(each.own_group).relative_to(each.mounted_group) / name
            for each in hierarchies()
        )

    def create(self):
        for folder in self.folders:
            folder.mkdir()
            # A v1 cpuset starts empty and takes no process until it is filled.
            if (folder / "cpuset.mem_exclusive").exists():
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (folder / name).write_text((folder.parent / name).read_text())

    def entering(self):
        """A prefix that runs a command in this group."""
        script = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
        return ["sh", "-ec", script, "sh", *self.folders, "--"]

    def destroy(self):
        """Kill the group's processes and remove it, with all groups below it."""
        wait_for(self._try_destroy, f"{self.folders[0].name} to empty", timeout=60, interval=0.05)

    def _try_destroy(self):
        for folder in self.folders:
            for group, _, _ in os.walk(folder, topdown=False):
                with contextlib.suppress(OSError):  # busy, or gone already
                    for pid in map(int, Path(group, "cgroup.procs").read_text().split()):
                        if pid:  # 0 stands for a process in another PID namespace
                            os.kill(pid, signal.SIGKILL)
                    Path(group).rmdir()
        return not any(folder.exists() for folder in self.folders)
