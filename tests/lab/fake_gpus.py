"""Fake GPUs for lab hosts and pods, served through FUSE."""

import contextlib
import tempfile
from pathlib import Path

from tests.fake_amdgpu.fuse import BOOT, MOUNT, mounted
from tests.lab.rig.hosts import running_hosts
from tests.lab.rig.seal import SCRATCH

ROOT = "/fake"
# Tells the fake of each boot, however the host was restarted, before any service can look.
BOOT_UNIT = f"""\
[Unit]
DefaultDependencies=no
Before=sysinit.target

[Service]
Type=oneshot
ExecStart=/bin/sh -c 'cat /proc/sys/kernel/random/boot_id > {ROOT}/{MOUNT}/{BOOT}'

[Install]
WantedBy=sysinit.target
"""


@contextlib.contextmanager
def fake_root(fake):
    """A folder to give to a pod as a hostPath. Its systemd is fake too: a reboot only resets the fake."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, mounted(fake, Path(folder)) as root:
        yield root


@contextlib.contextmanager
def running_gpu_hosts(*fakes, read_write=(), prefix="n", **options):
    """One lab host for each fake, which is its `.gpus` and is mounted at /fake.

    The inventories set `gpufleet_root`. Units and reboots go to the lab host's real systemd.
    """
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH)))
        for number, fake in enumerate(fakes, start=1):
            _use_real_systemd(cleanup.enter_context(mounted(fake, folder / f"{prefix}{number}")))
        binds = read_write if isinstance(read_write, dict) else {path: path for path in read_write}
        binds = {**binds, folder / "{name}": ROOT}
        hosts = cleanup.enter_context(running_hosts(len(fakes), read_write=binds, prefix=prefix, **options))
        for host, fake in zip(hosts, fakes, strict=True):
            host.gpus = fake
            (host.root / "etc/systemd/system/fake-gpus.service").write_text(BOOT_UNIT)
            host.run("systemctl enable --now fake-gpus.service")
        for inventory in (hosts.inventory, hosts.ops_inventory):
            inventory.write_text(f"{inventory.read_text()}\n[all:vars]\ngpufleet_root={ROOT}\n")
        yield hosts


def _use_real_systemd(root):
    (root / "etc").mkdir()
    for path in ("etc/systemd", "usr/bin/systemctl", "usr/bin/systemd-run"):
        (root / path).unlink(missing_ok=True)
        (root / path).symlink_to(f"/{path}")
