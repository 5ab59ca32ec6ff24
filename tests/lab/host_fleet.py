"""What the tests of SSH pools share."""

from tests import standin
from tests.documents import pool

UNGATED = {"gates": {"answers": False}}
LEFT_BEHIND = (
    "find /etc /var/lib /var/cache /root /home /fake/etc -xdev -name '*gpufleet*' "
    "-not -path '/var/lib/containers/*' -not -path '/var/lib/docker/*';"
    "systemctl list-units --all --no-legend 'gpufleet*'; pgrep -af '[v]llm|[a]gent.pyz'; podman ps -aq"
)


def rack(hosts, runtime, inventory=None, hardware="cpu", **spec):
    ssh = {"inventory": str(inventory or hosts.inventory), "group": "gpu", "config": str(hosts.ssh_config)}
    return pool(ssh=ssh | {"runtime": runtime}, **({"hardware": hardware} if hardware else {}), **spec)


def with_standin(hosts):
    for host in hosts:
        host.put("/usr/local/bin/vllm", standin.ENGINE.read_text(), 0o755)
        host.put("/models/tiny/config.json", "{}")
    return hosts


def assert_nothing_is_left(hosts):
    left = {host.name: found for host in hosts if (found := host.run(LEFT_BEHIND, check=False).stdout)}
    assert not left, left
