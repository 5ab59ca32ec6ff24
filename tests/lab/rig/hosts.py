"""Hosts: Debian with systemd, sshd and podman, each booted by systemd-nspawn."""

import contextlib
import ipaddress
import itertools
import json
import shutil
import tempfile
from pathlib import Path

from tests.lab.rig.cgroups import Cgroup
from tests.lab.rig.machines import Fleet, Machine
from tests.lab.rig.registry import REGISTRY_ADDRESS
from tests.lab.rig.rootfs import docker_rootfs, host_rootfs
from tests.lab.rig.seal import BOX_ADDRESS, BRIDGE, SCRATCH, mount_overlay
from tests.lab.rig.system import Daemon, run, write

# An address is never used twice, so no test meets an earlier one's SSH control socket.
_numbers = itertools.count(1)

# systemd-nspawn exits with 133 when the host asks to reboot.
_UNTIL_POWER_OFF = 'while "$@"; status=$?; [ $status = 133 ]; do :; done; exit $status'

_CLAMP_LIMITS = Path(__file__).with_name("clamp_limits.py").read_text()
_DOCKER_SETTINGS = {
    "bridge": "none",
    "ip-forward": False,
    "iptables": False,
    "insecure-registries": [REGISTRY_ADDRESS],
}
# What a container standing in for a machine needs, so that the product needs nothing special.
_QUIRKS = {
    "etc/docker/daemon.json": json.dumps(_DOCKER_SETTINGS),
    "etc/containers/registries.conf.d/lab.conf": f"""\
[[registry]]
location = "{REGISTRY_ADDRESS}"
insecure = true
""",
    "etc/containers/containers.conf": '[engine.runtimes]\ncrun = ["/usr/local/bin/crun"]\n',
    "usr/local/bin/crun": _CLAMP_LIMITS,
    "usr/local/sbin/runc": _CLAMP_LIMITS,
    # A boot must not empty folders that were bound in below /tmp.
    "etc/tmpfiles.d/tmp.conf": "",
    # This unit runs early in each boot. It opens the host's cgroups to container engines, and puts a plain
    # file over the read-only NUMA balancing sysctl, which starts as 1 and then follows sysctl.d.
    "etc/systemd/system/systemd-sysctl.service.d/lab.conf": """\
[Unit]
ConditionPathIsReadWrite=
[Service]
ExecStartPre=/usr/local/sbin/lab-boot
""",
    "usr/local/sbin/lab-boot": """\
#!/bin/sh -e
for hierarchy in $(findmnt -nlo TARGET -t cgroup); do mount -o remount,bind,rw $hierarchy; done
sysctl=/proc/sys/kernel/numa_balancing
if [ -e $sysctl ] && ! mountpoint -q $sysctl; then
    echo 1 > /run/numa_balancing
    mount --bind /run/numa_balancing $sysctl
fi
""",
}


class Host(Machine):
    def __init__(self, name, fleet, binds):
        number = next(_numbers)
        super().__init__(name, str(ipaddress.ip_address(BOX_ADDRESS) + number), 22, fleet.ssh_config)
        self._id = f"host{number}"  # names its network namespace, link and cgroup
        self._folder = SCRATCH / self._id
        self._cgroup = Cgroup.below_own(self._id)
        self._binds = binds
        self._nspawn = None
        self.root = self._folder / "root"  # its disk, which can be read while it is off or cut off

    def load_image(self, image, runtime="podman"):
        with image.archive.open("rb") as archive:
            self.run(runtime, "load", "--quiet", stdin=archive)

    def cut_link(self):
        """The host runs on, but nothing reaches it."""
        run("ip", "link", "set", self._id, "down")

    def restore_link(self):
        run("ip", "link", "set", self._id, "up")
        run("ip", "neighbour", "flush", "to", self.address)

    def power_off(self):
        """Pull the plug: nothing gets to shut down."""
        self._cgroup.destroy()
        if self._nspawn:
            self._nspawn.kill()
        self.cut_link()

    def power_on(self):
        self._boot()
        self.wait_until_booted()

    def _ensure_powered(self):
        self._nspawn.ensure_running()

    def _assemble(self, rootfs, cleanup):
        self.root.mkdir(parents=True)
        cleanup.callback(shutil.rmtree, self._folder)
        mount_overlay(rootfs, self._folder, self.root)
        cleanup.callback(run, "umount", "--lazy", self.root)
        self._write_identity(self.root)
        for path, text in _QUIRKS.items():
            write(self.root / path, text, 0o755 if text.startswith("#!") else 0o644)
        # The engines' overlays cannot stand on the root, which is one itself.
        for store in ("containers", "docker"):
            (self._folder / store).mkdir()
            self._binds.append(f"--bind={self._folder / store}:/var/lib/{store}")

        run("ip", "netns", "add", self._id)
        cleanup.callback(run, "ip", "netns", "delete", self._id)
        run(
            "ip", "link", "add", self._id, "master", BRIDGE, "type", "veth", "peer", "eth0", "netns", self._id
        )
        inside = f"address add {self.address}/16 dev eth0\nlink set eth0 up\nlink set lo up\n"
        run("ip", "-netns", self._id, "-batch", "-", input=inside)
        cleanup.callback(self.power_off)

    def _boot(self):
        self._cgroup.create()
        self.restore_link()
        self._nspawn = Daemon(
            self._folder / f"{self.name}.log",
            *self._cgroup.entering(),
            *("sh", "-c", _UNTIL_POWER_OFF, "sh"),
            *("systemd-nspawn", "--quiet", "--boot", f"--directory={self.root}", f"--machine={self._id}"),
            *("--register=no", "--keep-unit", "--console=passive", "--resolv-conf=off", "--link-journal=no"),
            f"--network-namespace-path=/run/netns/{self._id}",
            *("--capability=CAP_NET_ADMIN", "--system-call-filter=add_key keyctl bpf"),  # for the engines
            *self._binds,
        )


@contextlib.contextmanager
def running_hosts(count, *, docker=False, read_only=(), read_write=(), prefix="n"):
    """Boot `count` hosts named n1, n2, ... and yield them as a `Fleet`.

    `read_only` and `read_write` are bind mounts: paths, shown at the same place in the host, or a map from
    the path here to the path there. `{name}` in a path stands for each host's name.
    """
    rootfs = docker_rootfs() if docker else host_rootfs()
    with contextlib.ExitStack() as cleanup:
        fleet = Fleet(Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH))))
        for number in range(1, count + 1):
            name = f"{prefix}{number}"
            binds = _bind_flags("--bind-ro", read_only, name) + _bind_flags("--bind", read_write, name)
            host = Host(name, fleet, binds)
            host._assemble(rootfs, cleanup)
            host._boot()
            fleet.append(host)
        fleet.write_files()
        for host in fleet:
            host.wait_until_booted()
        yield fleet


def _bind_flags(flag, paths, name):
    def spelled(path):
        return str(path).replace("{name}", name).replace(":", r"\:")

    pairs = paths.items() if isinstance(paths, dict) else ((path, path) for path in paths)
    return [f"{flag}={spelled(here)}:{spelled(there)}" for here, there in pairs]


def venv_paths(venv):
    """What to bind in for a virtual environment to work: itself, and a base Python that is not Debian's."""
    base = Path(venv, "bin/python").resolve().parents[1]
    return [Path(venv)] if base == Path("/usr") else [Path(venv), base]
