"""The box from inside: its PID 1, which seals it and then runs the command."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.lab.rig.cache import BOX_VARIABLE
from tests.lab.rig.cgroups import hierarchies
from tests.lab.rig.system import run

# The box's scratch folder, under a name short enough for socket paths.
SCRATCH = Path("/run/lab")
# Hosts, pods and containerd all reach the box's own servers here.
BOX_ADDRESS = "10.78.0.1"
BRIDGE = "lab0"


def _seal_files(tool_layers):
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    SCRATCH.mkdir()
    run("mount", "--bind", os.environ[BOX_VARIABLE], SCRATCH)
    run("mount", "-t", "overlay", "overlay", "-o", f"lowerdir={tool_layers}:/usr", "/usr")
    for folder in ("/etc", "/var/cache", "/var/lib", "/var/log"):
        mount_overlay(folder, SCRATCH / "overlays" / Path(folder).name, folder)
    for name, text in {"hosts": "127.0.0.1 localhost lab\n", "resolv.conf": ""}.items():
        Path("/etc", name).unlink(missing_ok=True)
        Path("/etc", name).write_text(text)


def mount_overlay(lower, changes, target):
    """Show `lower` at `target`, with every write going to the folder `changes`."""
    for name in ("upper", "work"):
        (changes / name).mkdir(parents=True)
    options = f"lowerdir={lower},upperdir={changes}/upper,workdir={changes}/work"
    run("mount", "-t", "overlay", "overlay", "-o", options, target)


def _seal_kernel():
    run("mount", "--bind", "/proc/sys", "/proc/sys")
    run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")  # the box's own, so it stays writable
    run("mount", "-o", "remount,bind,ro", "/proc/sys")
    own = list(hierarchies())
    run("umount", "--recursive", "/sys")
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/sys/fs/cgroup")
    # Mounted afresh, each hierarchy has the box's group as its root.
    for hierarchy in own:
        hierarchy.mount_point.mkdir(exist_ok=True)
        options = hierarchy.controllers or "rw"
        if options.startswith("name="):
            options = f"none,{options}"
        run("mount", "-t", hierarchy.kind, "-o", options, hierarchy.kind, hierarchy.mount_point)


def add_bridge(name, address):
    # Without an address of its own a bridge borrows a port's, and changes it when that port goes.
    mac = "02:00:" + ":".join(f"{octet:02x}" for octet in socket.inet_aton(address.partition("/")[0]))
    run("ip", "link", "add", name, "address", mac, "type", "bridge")
    run("ip", "address", "add", address, "dev", name)
    run("ip", "link", "set", name, "up")


def _supervise(argv):
    # Whatever would otherwise be shared through the home folder, above all Ansible's SSH control sockets.
    private = {"ANSIBLE_HOME": "ansible", "ANSIBLE_SSH_CONTROL_PATH_DIR": "cp", "GPUFLEET_HOME": "gpufleet"}
    environment = os.environ | {name: str(SCRATCH / folder) for name, folder in private.items()}
    command = subprocess.Popen(argv, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        pid, status = os.wait()  # PID 1 inherits every orphan
        if pid == command.pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def main(tool_layers, *argv):
    if os.getpid() != 1:
        sys.exit("This seals the namespaces it runs in, so only the box may start it: python -m tests.lab")
    socket.sethostname("lab")
    _seal_kernel()
    _seal_files(tool_layers)
    run("mount", "--make-rshared", "/")
    run("ip", "link", "set", "lo", "up")
    add_bridge(BRIDGE, f"{BOX_ADDRESS}/16")
    return _supervise(argv)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
