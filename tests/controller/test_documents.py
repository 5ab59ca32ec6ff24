"""Following documents on disk, and the schedule of load tests."""

import shutil
import subprocess

import pytest

from gpufleet.cli.common import load, select
from gpufleet.controller.documents import Contents, Documents
from gpufleet.controller.monitor import schedule, why_too_busy
from gpufleet.host.progress import Reading
from gpufleet.model.status import DeploymentStatus, PoolStatus
from gpufleet.spec.loadtest import LoadTest
from tests.documents import deployment, document, pool, profile, write

BASE = (profile(), pool(local={}, hardware="cpu"))


def following(path):
    def read():
        fleet = load([str(path)])
        return Contents(select(fleet, None, None), fleet.load_tests)

    return Documents([str(path)], read)


def replicas(documents, looks=2):
    for _ in range(looks):
        documents.look()
    return {each.name: each.deployment.replicas for each in documents.pools["rack"].goal.deployments}


def test_a_configmap_swap_is_followed(tmp_path):
    def publish(count):
        (tmp_path / f"..{count}").mkdir()
        write(tmp_path / f"..{count}/fleet.yaml", *BASE, deployment(replicas=count))
        (tmp_path / "..next").symlink_to(f"..{count}")
        (tmp_path / "..next").replace(tmp_path / "..data")

    publish(1)
    (tmp_path / "fleet.yaml").symlink_to("..data/fleet.yaml")
    documents = following(tmp_path)
    publish(2)
    assert replicas(documents) == {"chat": 2}


def test_a_git_checkout_is_followed_once_it_stands_still(tmp_path):
    def git(*words):
        login = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        subprocess.run(["git", *login, *words], cwd=tmp_path, check=True, capture_output=True)

    git("init")
    for count in (1, 2):
        write(tmp_path / "fleet.yaml", *BASE, deployment(replicas=count))
        git("add", ".")
        git("commit", "-m", "Scale")
    documents = following(tmp_path)
    git("checkout", "HEAD~")
    assert (replicas(documents, looks=1), replicas(documents, looks=1)) == ({"chat": 2}, {"chat": 1})


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda folder: (folder / "fleet.yaml").write_text(""),
        lambda folder: write(folder / "fleet.yaml", *BASE, deployment(replicas=-1)),
    ],
)
def test_broken_documents_leave_the_last_good_ones_in_force(tmp_path, damage, capsys):
    write(tmp_path / "fleet.yaml", *BASE, deployment(replicas=3))
    documents = following(tmp_path)
    damage(tmp_path)
    assert (replicas(documents, looks=5), documents.is_valid) == ({"chat": 3}, False)
    assert capsys.readouterr().err.count("documents-refused") == 1
    tmp_path.mkdir(exist_ok=True)
    write(tmp_path / "fleet.yaml", *BASE, deployment(replicas=4))
    assert (replicas(documents), documents.is_valid) == ({"chat": 4}, True)


def test_a_vanished_pool_is_kept_until_its_deployments_are_known_to_be_removed(tmp_path):
    write(tmp_path / "other.yaml", pool("other", local={}))
    write(tmp_path / "rack.yaml", *BASE, deployment())
    documents = following(tmp_path)
    (tmp_path / "rack.yaml").unlink()
    assert (replicas(documents), documents.pools["rack"].vanished) == ({"chat": 1}, {"chat"})

    def told(revision, **more):
        found = DeploymentStatus(name="chat", pool="rack", revision=revision)
        documents.forget_removed("rack", PoolStatus(deployments=(found,), **more))
        return "rack" in documents.pools

    assert (told("r1-a"), told(None, unreachable={"n1": "timed out"}), told(None)) == (True, True, False)


def test_load_tests_are_spread_over_their_period(tmp_path):
    monitored = [deployment(name, port=ord(name) * 100, monitor={"loadTest": "short"}) for name in "abc"]
    write(tmp_path / "fleet.yaml", *BASE, *monitored, deployment(), document("LoadTest", "short"))
    assert list(schedule(following(tmp_path).pools).values()) == [(1800, 0), (1800, 600), (1800, 1200)]


@pytest.mark.parametrize(
    ("figures", "reason"),
    [
        ({"running": 4, "waiting": 0, "kv_usage": 0.1}, None),
        ({"running": 5}, "10 requests are running"),
        ({"running": 1, "waiting": 1}, "2 requests are queued"),
        ({"running": 1, "kv_usage": 0.8}, "a KV cache is 80% full"),
        ({}, "its traffic is unknown, since a replica shows no metrics"),
    ],
)
def test_a_load_test_gives_way_to_heavy_traffic(figures, reason):
    assert why_too_busy([Reading({"0": figures})] * 2, LoadTest(name="short", concurrency=(1, 16))) == reason
