"""What hosts and the guest have in common: they are reached over SSH, with checked host keys."""

import functools
import shlex

from tests.lab.rig.seal import SCRATCH
from tests.lab.rig.system import run, wait_for, write


def _new_key(path):
    """Write a private key and return its public half."""
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return path.with_suffix(".pub").read_text()


@functools.cache
def _client_key():
    path = SCRATCH / "id_ed25519"
    return path, _new_key(path)


class Machine:
    """One member of a `Fleet`."""

    def __init__(self, name, address, port, ssh_config):
        self.name, self.address, self.port, self.ssh_config = name, address, port, ssh_config
        self.host_key = None

    def __repr__(self):
        return f"<{self.name} at {self.address}>"

    def run(self, *command, check=True, user="root", timeout=300, **options):
        """Run one shell line, or an argv, and return the `CompletedProcess`, as text."""
        line = command[0] if len(command) == 1 else shlex.join(map(str, command))
        ssh = ("ssh", "-F", self.ssh_config, "-l", user, self.name)
        return run(*ssh, line, check=check, timeout=timeout, **options)

    def put(self, path, text, mode=0o644):
        self.run("install", "-D", "-m", f"{mode:o}", "/dev/stdin", path, input=text)

    def read(self, path):
        return self.run("cat", path).stdout

    def boot_id(self):
        """Differs after each boot; empty while the machine is down."""
        return self.run("cat /proc/sys/kernel/random/boot_id", check=False).stdout.strip()

    def reboot(self):
        before = self.boot_id()
        self.run("systemctl reboot", check=False)  # the connection may drop first
        self.wait_until_booted(other_than=before)

    def wait_until_booted(self, other_than=""):
        def answers():
            self._ensure_powered()
            return self.boot_id() not in ("", other_than)

        wait_for(answers, f"{self.name} to answer over SSH", timeout=600)
        self.run("systemctl is-system-running --wait", check=False)

    def _ensure_powered(self):
        raise NotImplementedError

    def _write_identity(self, root):
        """Give the root file system this machine's name and host key, and let the lab's key in."""
        write(root / "etc/hostname", f"{self.name}\n")
        write(root / "etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        write(root / "etc/ssh/authorized_keys", _client_key()[1])
        self.host_key = _new_key(root / "etc/ssh/ssh_host_ed25519_key")
        settings = (
            "AuthorizedKeysFile /etc/ssh/authorized_keys",
            "HostKey /etc/ssh/ssh_host_ed25519_key",
            "KexAlgorithms curve25519-sha256",  # the default costs several times the CPU for each login
        )
        write(root / "etc/ssh/sshd_config.d/lab.conf", "\n".join(settings) + "\n")


class Fleet(list):
    """Machines, and the files that an operator would have for them."""

    def __init__(self, folder):
        super().__init__()
        self.inventory = folder / "hosts.ini"  # logs in as root
        self.ops_inventory = folder / "ops.ini"  # logs in as `ops`, who needs `become`
        self.ssh_config = folder / "ssh_config"
        self.known_hosts = folder / "known_hosts"

    def write_files(self):
        members = "[gpu]\n" + "".join(f"{each.name} ansible_host={each.address}\n" for each in self)
        write(self.inventory, members)
        write(self.ops_inventory, f"{members}\n[gpu:vars]\nansible_user=ops\n")
        write(self.known_hosts, "".join(f"{each.name} {each.host_key}" for each in self))
        write(self.ssh_config, "\n".join(self._ssh_entry(each) for each in self))

    def _ssh_entry(self, machine):
        settings = {
            "HostName": machine.address,
            "Port": machine.port,
            "HostKeyAlias": machine.name,
            "User": "root",
            "IdentityFile": _client_key()[0],
            "IdentitiesOnly": "yes",
            "BatchMode": "yes",
            "ConnectTimeout": 30,
            "StrictHostKeyChecking": "yes",
            "UserKnownHostsFile": self.known_hosts,
        }
        lines = "".join(f"  {key} {value}\n" for key, value in settings.items())
        return f"Host {machine.name} {machine.address}\n{lines}"
