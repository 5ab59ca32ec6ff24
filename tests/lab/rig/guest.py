"""The guest: Debian's stock kernel in qemu, for the settings that need a kernel of their own."""

import contextlib
import socket
import tempfile
import uuid
from pathlib import Path

from tests.lab.rig.machines import Fleet, Machine
from tests.lab.rig.rootfs import guest_rootfs
from tests.lab.rig.seal import SCRATCH, mount_overlay
from tests.lab.rig.system import Daemon, run, write

# NUMA balancing is on at boot only with two nodes. A second emulated CPU stalls on a busy machine.
_HARDWARE = (
    *("-accel", "tcg", "-smp", "1", "-m", "1G", "-nodefaults", "-display", "none"),
    *("-object", "memory-backend-ram,id=m0,size=512M", "-numa", "node,cpus=0,memdev=m0"),
    *("-object", "memory-backend-ram,id=m1,size=512M", "-numa", "node,memdev=m1"),
    *("-device", "virtio-rng-pci", "-serial", "stdio"),
)
_NETWORK = "[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\n"


class Guest(Machine):
    def __init__(self, fleet, folder):
        super().__init__("guest", "127.0.0.1", _free_port(), fleet.ssh_config)
        rootfs = guest_rootfs()
        self._qemu = Daemon(
            folder / "guest.log",
            *("qemu-system-x86_64", *_HARDWARE),
            *("-kernel", rootfs / "vmlinuz", "-initrd", rootfs / "initrd.img"),
            *("-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"),
            *("-drive", f"file={self._make_disk(rootfs, folder)},format=raw,if=virtio,cache=unsafe"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:{self.address}:{self.port}-:22"),
        )

    def _make_disk(self, rootfs, folder):
        root, disk = folder / "root", folder / "disk.raw"
        root.mkdir()
        mount_overlay(rootfs, folder, root)
        try:
            self._write_identity(root)
            write(root / "etc/fstab", "/dev/vda / ext4 defaults 0 0\n")
            write(root / "etc/machine-id", f"{uuid.uuid4().hex}\n")
            write(root / "etc/systemd/network/lab.network", _NETWORK)
            run("chroot", root, "systemctl", "--root=/", "enable", "systemd-networkd")
            run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "3G")
        finally:
            run("umount", root)
        return disk

    def _ensure_powered(self):
        self._qemu.ensure_running()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_guest():
    """Boot the guest and yield it as a `Fleet` of one."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        fleet = Fleet(Path(folder))
        guest = Guest(fleet, Path(folder))
        try:
            fleet.append(guest)
            fleet.write_files()
            guest.wait_until_booted()
            yield fleet
        finally:
            guest._qemu.kill()
