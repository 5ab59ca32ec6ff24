"""The engines as targets for Prometheus's HTTP service discovery."""

from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from gpufleet.controller.pool import PoolState
from gpufleet.controller.replicas import Key
from gpufleet.host.files import Json
from gpufleet.model.status import Endpoint

_LOOPBACK = ("127.0.0.1", "::1")


def target_groups(pools: Iterable[PoolState], others: Iterable[Endpoint]) -> Iterator[Json]:
    for pool in pools:
        is_remote = pool.desired.goal.pool.ssh is not None
        for replica in pool.statuses():
            # Another host's loopback address would lead Prometheus to itself.
            if replica.url and not (is_remote and urlsplit(replica.url).hostname in _LOOPBACK):
                yield _group(replica.url, pool.key(replica), host=replica.host, hardware=replica.hardware)
    for endpoint in others:
        yield _group(endpoint.url, Key("", "", endpoint.url))


def _group(url: str, key: Key, **more: str | None) -> Json:
    parts = urlsplit(url)
    labels = {
        **key._asdict(),
        **more,
        "__scheme__": parts.scheme,
        "__metrics_path__": f"{parts.path}/metrics",
    }
    return {"targets": [parts.netloc], "labels": {name: value for name, value in labels.items() if value}}
