"""The deployment and the LoadTest that the documents and the flags of `gpufleet bench` choose."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpufleet.cli import bench_flags, common
from gpufleet.cli.console import notice
from gpufleet.load.runner import Subject
from gpufleet.load.server import Server
from gpufleet.load.team import worker_sources
from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.status import ReplicaStatus
from gpufleet.rollout.driver import Driver, open_driver
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.objects import ModelDeployment


def chosen_test(fleet: Fleet, flags: argparse.Namespace) -> LoadTest | None:
    if flags.load_test:
        common.require_known("--load-test", "LoadTest", [flags.load_test], list(fleet.load_tests))
        return fleet.load_tests[flags.load_test]
    if len(fleet.load_tests) > 1:
        raise InputError(f"choose a LoadTest with --load-test: {', '.join(fleet.load_tests)}")
    return next(iter(fleet.load_tests.values()), None)


@contextlib.contextmanager
def connect(fleet: Fleet, flags: argparse.Namespace) -> Iterator[tuple[LoadTest, Subject, dict[str, str]]]:
    deployment, test = _chosen_deployment(fleet, flags), chosen_test(fleet, flags)
    pool = fleet.pools[deployment.pool]
    if flags.job and not pool.kubernetes:
        raise InputError(f"--job needs a Kubernetes pool, and {pool.name} is not one")
    driver = open_driver(pool)
    replicas = _serving(driver, deployment)
    test = test or LoadTest(name="default", input_len=64, output_len=32, concurrency=4 * len(replicas))
    test = bench_flags.apply_to(test, flags)
    gpus = sum(replica.gpus for replica in replicas)
    with contextlib.ExitStack() as stack:
        servers = [
            Server.of_replica(replica.name, stack.enter_context(driver.connect(replica, deployment)))
            for replica in replicas
        ]
        power = partial(driver.power, replicas) if gpus else None
        subject = Subject(servers=servers, gpus=gpus or None, power=power)
        labels = {"deployment": deployment.name, "pool": deployment.pool, "load_test": test.name}
        yield test, _from_a_job(subject, driver, replicas) if flags.job else subject, labels


def _from_a_job(subject: Subject, driver: Driver, replicas: list[ReplicaStatus]) -> Subject:
    # Imported here, because the Kubernetes client takes long to load.
    from gpufleet.rollout.cluster.driver import ClusterDriver
    from gpufleet.targets.cluster.load_job import job_workers

    assert isinstance(driver, ClusterDriver)
    pairs = zip(subject.servers, replicas, strict=True)
    servers = [replace(server, worker_url=replica.url) for server, replica in pairs]
    workers = partial(job_workers, driver.client, replicas[0].name, worker_sources())
    return replace(subject, servers=servers, workers=workers)


def _chosen_deployment(fleet: Fleet, flags: argparse.Namespace) -> ModelDeployment:
    if not fleet.deployments:
        raise InputError("these documents hold no ModelDeployment; add its file, or give a URL")
    goals = common.select(fleet, flags.deployment and [flags.deployment], flags.pool and [flags.pool])
    found = [wanted.deployment for goal in goals for wanted in goal.deployments]
    if len(found) != 1:
        raise InputError(
            f"choose a deployment with --name: {', '.join(one.name for one in found) or 'none here'}"
        )
    return found[0]


def _serving(driver: Driver, deployment: ModelDeployment) -> list[ReplicaStatus]:
    replicas = driver.status([deployment]).deployments[0].replicas
    serving = [replica for replica in replicas if replica.state == "ready" and replica.routed]
    for replica in replicas:
        if replica not in serving:
            state = "taking no traffic" if replica.state == "ready" else replica.state
            notice("note", f"{replica.name} is {state}, and is left out", "yellow")
    if not serving:
        advice = "see `gpufleet status`" if replicas else "run `gpufleet apply` first"
        raise FleetError(f"{deployment.name} has no ready replica; {advice}")
    return serving
