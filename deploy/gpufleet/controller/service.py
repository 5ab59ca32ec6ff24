"""The controller as a process: its routes, its Lease, and its start and end."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import ProcessCollector, generate_latest

from gpufleet import __version__
from gpufleet.controller.documents import Documents
from gpufleet.controller.events import log
from gpufleet.controller.fleet import WatchedFleet
from gpufleet.controller.settings import Settings
from gpufleet.controller.worker import Worker
from gpufleet.host.replicas.spec import url_of
from gpufleet.model.errors import FleetError
from gpufleet.rollout.driver import operator

if TYPE_CHECKING:
    from gpufleet.targets.cluster.election import Election

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ELECTION_SECONDS = 2


async def serve(settings: Settings, documents: Documents, stop: asyncio.Event) -> bool:
    """Runs until `stop` is set. Returns whether all its work has ended."""
    election = _election(settings.lease) if settings.lease else None
    fleet = WatchedFleet(settings, documents, (lambda: election.leads) if election else (lambda: True))
    workers = [_every(settings.tick, "documents", documents.look)]
    if election:
        workers.append(_every(_ELECTION_SECONDS, "election", election.campaign))
    runner = web.AppRunner(_routes(fleet, workers), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, *settings.listen)
        for worker in workers:
            worker.start()
        led = election is None
        while not stop.is_set():
            if election and election.leads != led:
                led = not led
                log("leading" if led else "standing-by", "info" if led else "warning", lease=settings.lease)
            fleet.tick()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), settings.tick)
        log("stopping")
    finally:
        has_ended = await fleet.stop()  # with the Lease still held, so that no other copy starts meanwhile
        for worker in workers:
            worker.stop()
        if election and has_ended:
            election.resign()
        await runner.cleanup()
    log("stopped", "info" if has_ended else "warning", unfinished=not has_ended or None)
    return has_ended


def _election(lease: str) -> "Election":
    # Imported here, because the Kubernetes client takes long to load, and much memory.
    from gpufleet.spec.cluster import KubernetesCluster
    from gpufleet.targets.cluster.client import Client
    from gpufleet.targets.cluster.election import Election

    namespace, _, name = lease.rpartition("/")
    return Election(Client(KubernetesCluster(namespace=namespace or None)), name, operator())


def _every(seconds: float, job: str, work: Callable[[], None]) -> Worker:
    def step() -> float:
        work()
        return seconds

    return Worker(job, None, step, (seconds, seconds))


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise FleetError(f"cannot listen on {host}:{port}: {why}; choose another --listen") from error
    log("started", version=__version__, url=url_of("http", *runner.addresses[0][:2]))


def _routes(fleet: WatchedFleet, workers: list[Worker]) -> web.Application:
    process = ProcessCollector(registry=None)

    async def metrics(_: web.Request) -> web.Response:
        page = fleet.page()
        page.merge(process.collect())
        body = await asyncio.to_thread(generate_latest, page)
        return web.Response(body=body, headers={"Content-Type": _METRICS_TYPE})

    async def targets(_: web.Request) -> web.Response:
        groups = fleet.targets()
        return web.Response(status=503, text="starting\n") if groups is None else web.json_response(groups)

    async def healthz(_: web.Request) -> web.Response:
        """Of the process alone: restarting it would not bring back a pool or an API server."""
        is_whole = all(worker.is_alive for worker in (*workers, *fleet.workers))
        return web.Response(
            status=200 if is_whole else 503, text="ok\n" if is_whole else "a thread has ended\n"
        )

    application = web.Application()
    application.add_routes(web.get(f"/{route.__name__}", route) for route in (metrics, targets, healthz))
    return application
