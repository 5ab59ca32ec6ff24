"""A host whose kernel never answers a read."""

import os
import sys

import pytest

from gpufleet.spec.objects import Pool, SshHosts
from gpufleet.targets.hosts import ansible
from gpufleet.targets.hosts.pool import HostPool


@pytest.mark.long
def test_it_counts_as_unreachable_and_the_others_are_still_seen(tmp_path, monkeypatch):
    wedged = tmp_path / "stuck/proc/sys/kernel/random/boot_id"
    wedged.parent.mkdir(parents=True)
    os.mkfifo(wedged)
    writer = os.open(wedged, os.O_RDWR)
    inventory = tmp_path / "hosts.ini"
    local = f"ansible_connection=local ansible_python_interpreter={sys.executable}"
    inventory.write_text(
        "".join(f"{name} {local} gpufleet_root={tmp_path / name}\n" for name in ("fine", "stuck"))
    )
    monkeypatch.setattr(ansible, "_LOOK_SECONDS", 8)
    pool = Pool(name="rack", ssh=SshHosts(inventory=str(inventory), become=False))
    try:
        hosts = HostPool(pool, ansible.AnsibleTransport(pool))
        replies = hosts.ask_all({"op": "facts"})
        assert list(hosts.ask_all({"op": "facts"}, without=["stuck"])) == ["fine"]
    finally:
        wedged.unlink()
        os.close(writer)
    assert (replies["fine"].error, replies["stuck"].unreachable) == (None, True)
    assert "no answer in 8 s" in replies["stuck"].error
