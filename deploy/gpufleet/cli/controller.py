"""The command that keeps a fleet as its documents say."""

import contextlib
import os
import re
import resource
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace

from gpufleet.cli.check import Insecure, duration
from gpufleet.cli.common import Names, Offline, Pools, load, select
from gpufleet.model.errors import ExitCode, InputError

if TYPE_CHECKING:
    from gpufleet.controller.documents import Documents
    from gpufleet.controller.settings import Settings

_NAME = r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?"
_SHORTEST_INTERVAL = 0.1


def _duration(description: str) -> Any:
    return typer.Option(parser=duration, metavar="DURATION", help=description)


def controller(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH|URL]...", help="Documents to keep in force, or servers to only watch."),
    ] = None,
    endpoints: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Servers to only watch, one URL on each line.")
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics, /targets and /healthz.")
    ] = "127.0.0.1:9477",
    observe_only: Annotated[
        bool, typer.Option("--observe-only", help="Report drift, and change nothing.")
    ] = False,
    interval: Annotated[float, _duration("Between probes of a replica.")] = 15,
    timeout: Annotated[float, _duration("How long a probe waits for a token.")] = 30,
    reconcile_interval: Annotated[float, _duration("Between searches for drift.")] = 300,
    restart_after: Annotated[float, _duration("How long a replica stays dead before its restart.")] = 60,
    restart_budget: Annotated[
        int, typer.Option(min=0, metavar="COUNT", help="The most restarts in any ten minutes.")
    ] = 5,
    lease: Annotated[
        str | None,
        typer.Option(metavar="[NAMESPACE/]NAME", help="Act only while holding this Kubernetes Lease."),
    ] = None,
    names: Names = None,
    pools: Pools = None,
    insecure: Insecure = False,
    offline: Offline = False,
) -> None:
    """Apply documents whenever they or the pools change, restart hung replicas, and serve metrics.

    It does not ask before it acts. To see first what it would do, use --observe-only.

    Example: gpufleet controller fleet/ --listen 0.0.0.0:9477
    """
    from gpufleet.controller.documents import Contents, Documents
    from gpufleet.controller.endpoints import read_endpoints
    from gpufleet.controller.settings import Settings

    urls = [each for each in sources or () if "://" in each]
    paths = [each for each in sources or () if each not in urls]
    _refuse_bad_sources(paths, bool(urls or endpoints), bool(names or pools))
    if lease is not None and not re.fullmatch(f"({_NAME}/)?{_NAME}", lease):
        raise InputError("--lease: expected NAME or NAMESPACE/NAME, in lower-case letters, digits and dashes")
    if min(interval, timeout, reconcile_interval) < _SHORTEST_INTERVAL:
        raise InputError("--interval, --timeout and --reconcile-interval must be at least 100ms")
    settings = Settings(
        listen=_address(listen),
        interval=interval,
        timeout=timeout,
        reconcile_interval=reconcile_interval,
        restart_after=restart_after,
        restart_budget=restart_budget,
        observe_only=observe_only,
        insecure=insecure,
        lease=lease,
    )

    def read() -> Contents:
        others = read_endpoints(urls, endpoints)
        if not paths:
            return Contents(endpoints=others)
        fleet = load(paths)
        goals = [replace(goal, offline=offline) for goal in select(fleet, names, pools)]
        return Contents(goals, fleet.load_tests, others)

    _run(settings, Documents([*paths, *([str(endpoints)] if endpoints else [])], read))


def _refuse_bad_sources(paths: list[str], has_urls: bool, is_narrowed: bool) -> None:
    if not (paths or has_urls):
        raise InputError("give a PATH with documents, a URL, or --endpoints FILE")
    if "-" in paths:
        raise InputError("the controller rereads its documents, so it needs a file or a folder in place of -")
    if is_narrowed and not paths:
        raise InputError("--name and --pool need a PATH with documents")


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(
        r"(?:\[([0-9a-f:.]+)\]:|([a-z0-9][-a-z0-9]{0,62}(?:\.[-a-z0-9]{1,63})*):|:?)([0-9]{1,5})",
        text.lower(),
    )
    if not found or int(found[3]) > 65535:
        raise InputError("--listen: expected HOST:PORT, such as 127.0.0.1:9477 or 0.0.0.0:9477")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def _run(settings: "Settings", documents: "Documents") -> None:
    import asyncio

    from gpufleet.controller.service import serve

    async def until_signalled() -> bool:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        return await serve(settings, documents, stop)

    # Each stalled endpoint holds a socket, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    if not asyncio.run(until_signalled()):
        os._exit(ExitCode.FAILED)  # Python would wait for the threads that are stuck
