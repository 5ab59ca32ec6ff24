"""Debian root file systems for the hosts, the guest and the container images."""

import os

from tests.lab.rig.cache import cached
from tests.lab.rig.system import DIES_WITH_CALLER, run, write
from tests.lab.rig.tools import debian_tools

SUITE = "bookworm"
HOST_PACKAGES = (
    "catatonit",
    "crun",
    "curl",
    "haproxy",
    "dbus",
    "iproute2",
    "iptables",
    "kmod",
    "libgomp1",
    "numactl",
    "openssh-server",
    "podman",
    "procps",
    "python3",
    "python3-venv",
    "sudo",
    "systemd",
    "systemd-sysv",
)
HOST_SETUP = """
useradd --create-home --shell /bin/bash --password '*' ops
echo 'ops ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/ops
rm -f /etc/ssh/ssh_host_* /var/lib/dbus/machine-id /etc/systemd/system/timers.target.wants/*
rm -f /etc/systemd/system/*.wants/podman*
: > /etc/machine-id
"""
GUEST_PACKAGES = ("linux-image-amd64", "udev")

# The mounts live in a namespace of their own, so a killed build leaves none behind.
_IN_CHROOT = """
mount -t proc -o ro proc "$1/proc"
for file in /etc/hosts /etc/resolv.conf; do touch "$1$file"; mount --bind -o ro $file "$1$file"; done
exec chroot "$1" env DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/usr/bin TMPDIR=/tmp sh -ec "$2"
"""
_OWN_NAMESPACES = (*DIES_WITH_CALLER, "unshare", "--mount", "--pid", "--fork", "--kill-child")


def host_rootfs():
    def build(root):
        _bootstrap(root)
        _install(root, HOST_PACKAGES, HOST_SETUP)

    return cached("host", (SUITE, HOST_PACKAGES, HOST_SETUP), build)


def docker_rootfs():
    return _extended("docker-host", ("docker.io",))


def guest_rootfs():
    return _extended("guest", GUEST_PACKAGES)


def _extended(name, packages):
    base = host_rootfs()

    def build(root):
        run("cp", "--archive", f"{base}/.", root)
        _install(root, packages)

    return cached(name, (base.name, packages), build)


def _bootstrap(root):
    tools = debian_tools() / "usr"
    environment = os.environ | {
        "DEBOOTSTRAP_DIR": f"{tools}/share/debootstrap",
        "PATH": f"/usr/sbin:/usr/bin:{tools}/bin",
        "LD_LIBRARY_PATH": f"{tools}/lib/x86_64-linux-gnu",  # for wget, where the machine has none
    }
    write(root / "etc/dpkg/dpkg.cfg.d/lab", "force-unsafe-io\n")
    debootstrap = (tools / "sbin/debootstrap", "--variant=minbase", SUITE, root)
    run(*_OWN_NAMESPACES, "--mount-proc", *debootstrap, env=environment)


def _install(root, packages, then=""):
    start_no_service = write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
    script = f"""
        apt-get -q -oAcquire::Retries=3 update
        apt-get -qy -oAcquire::Retries=3 install --no-install-recommends {" ".join(packages)}
        apt-get clean
        {then}
    """
    run(*_OWN_NAMESPACES, "sh", "-ec", _IN_CHROOT, "sh", root, script)
    start_no_service.unlink()
    (root / "etc/resolv.conf").write_text("")
