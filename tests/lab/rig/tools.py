"""The programs that the lab runs. They are unpacked, never installed, so no unit lands on the machine."""

import shutil
import tempfile
from pathlib import Path

from tests.lab.rig.cache import cached
from tests.lab.rig.system import DIES_WITH_CALLER, LabError, run

DEBIAN_PACKAGES = (
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "debootstrap",
    "fuse3",
    "iproute2",
    "iptables",
    "libsystemd-shared",
    "nftables",
    "openssh-client",
    "openssl",
    "runc",
    "systemd-container",
    "wget",
)
PROMETHEUS_PACKAGES = ("prometheus",)
QEMU_PACKAGES = ("qemu-system-x86",)
CONDA_PACKAGES = ("etcd", "kubernetes-client=1.34", "kubernetes-node=1.34", "kubernetes-server=1.34")


def debian_tools():
    """A tree whose `usr` the box lays over the machine's."""
    return cached("tools", DEBIAN_PACKAGES, lambda folder: _unpack(DEBIAN_PACKAGES, folder))


def qemu_tools():
    return cached("qemu", QEMU_PACKAGES, lambda folder: _unpack(QEMU_PACKAGES, folder))


def prometheus_tools():
    return cached("prometheus", PROMETHEUS_PACKAGES, lambda folder: _unpack(PROMETHEUS_PACKAGES, folder))


def haproxy_tools():
    return cached("haproxy", ("haproxy",), lambda folder: _unpack(("haproxy",), folder))


def kubernetes_tools():
    """A conda prefix with etcd and the Kubernetes programs in `bin`."""
    return cached("kubernetes", CONDA_PACKAGES, _create_conda_prefix)


def _unpack(packages, folder):
    """Unpack the packages, and those of their dependencies that this machine lacks."""
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for name in ("lists", "archives"):
            (work / name / "partial").mkdir(parents=True)
        apt = ["apt-get", "-qy", "-oDebug::NoLocking=1", "-oAcquire::Retries=3"]
        apt += [f"-oDir::State::lists={work}/lists", f"-oDir::Cache={work}"]
        # A broken third-party source fails the update but does no harm; a missing Debian one fails below.
        run(*apt, "update", check=False)
        run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for package in (work / "archives").glob("*.deb"):
            run("dpkg", "--extract", package, folder)
    for name in ("bin", "sbin", "lib"):
        if (folder / name).exists():
            run("cp", "--archive", "--link", "--force", folder / name, folder / "usr")


def _create_conda_prefix(folder):
    if not shutil.which("micromamba"):
        raise LabError(
            "micromamba is not on PATH. The lab gets Kubernetes and etcd from conda-forge with it: "
            "install micromamba and run again."
        )
    folder.rmdir()  # micromamba refuses a folder that it did not make
    channel = ("--override-channels", "--channel", "conda-forge")
    run(*DIES_WITH_CALLER, "micromamba", "create", "-qy", "--prefix", folder, *channel, *CONDA_PACKAGES)
