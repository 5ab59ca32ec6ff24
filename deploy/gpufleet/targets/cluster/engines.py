"""Talks to the engines in a pool's pods: a way in, a probe, and their logs."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from gpufleet.host.files import Json
from gpufleet.host.probe import Health, probe
from gpufleet.host.replicas.spec import url_of
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.launch import API_KEY_VARIABLE
from gpufleet.model.status import Endpoint
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, name_of
from gpufleet.plan.cluster.pods import Judgement, scheme_of
from gpufleet.plan.cluster.secrets import decoded
from gpufleet.plan.cluster.template import engine_of
from gpufleet.targets.cluster import tunnel
from gpufleet.targets.cluster.client import Client, NotAllowedError, ignoring

# vLLM prints the cause of a failed start far above its last line.
_SEARCHED_LINES = 400
_NO_LOG = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)  # the container has not started, or the pod is gone


@contextlib.contextmanager
def connect(client: Client, pod: Json, local_key: str | None = None) -> Iterator[Endpoint]:
    """`local_key` serves a user who may not read the Secret with the API key."""
    model, key = names.annotation(pod, names.MODEL) or "", _api_key(client, pod, local_key)
    scheme, address = scheme_of(pod), dig(pod, "status", "podIP")
    # From outside, a pod's private address could be some other machine's, which would be sent the key.
    if client.login.in_cluster and address and tunnel.is_reachable(address, names.ENGINE_PORT):
        yield Endpoint(url=url_of(scheme, address, names.ENGINE_PORT), model=model, api_key=key)
        return
    with tunnel.forwarded(client, name_of(pod), names.ENGINE_PORT) as port:
        yield Endpoint(url=url_of(scheme, "127.0.0.1", port), model=model, api_key=key, via="API server")


def examine(client: Client, pod: Json, seconds: float, local_key: str | None = None) -> Health:
    """Raises NotAllowedError where the user may not reach it."""
    try:
        with connect(client, pod, local_key) as endpoint:
            return probe(endpoint.url, endpoint.model, endpoint.api_key, seconds)
    except NotAllowedError:
        raise
    except FleetError as error:
        return Health("unknown", str(error))


def last_words(client: Client, pod: Json, judgement: Judgement) -> list[str]:
    """The log of the run that was judged, as far as it can be had."""
    with contextlib.suppress(TransientError, NotAllowedError), ignoring(*_NO_LOG):
        container, previous = judgement.container, judgement.log_is_previous
        return list(
            client.log(name_of(pod), container=container, previous=previous, tailLines=_SEARCHED_LINES)
        )
    return []


def logs(client: Client, pods: Sequence[str], lines: int, follow: bool) -> Iterator[tuple[str, str]]:
    def read(pod: str) -> Iterator[tuple[str, str]]:
        with ignoring(*_NO_LOG):
            yield from (
                (pod, line)
                for line in client.log(pod, follow=follow, container=names.ENGINE, tailLines=lines)
            )

    return _interleaved(list(map(read, pods))) if follow else itertools.chain.from_iterable(map(read, pods))


def _interleaved(sources: list[Iterator[tuple[str, str]]]) -> Iterator[tuple[str, str]]:
    arrivals: queue.Queue[tuple[str, str] | FleetError | None] = queue.Queue(maxsize=1000)

    def pump(source: Iterator[tuple[str, str]]) -> None:
        try:
            for entry in source:
                arrivals.put(entry)
        except FleetError as error:
            arrivals.put(error)
        finally:
            arrivals.put(None)

    for source in sources:
        threading.Thread(target=pump, args=(source,), daemon=True).start()
    for _ in sources:
        for entry in iter(arrivals.get, None):
            if isinstance(entry, FleetError):
                raise entry
            yield entry


def _api_key(client: Client, pod: Json, local_key: str | None) -> str | None:
    variables = {each["name"]: each for each in engine_of(pod).get("env", ())}
    reference = dig(variables.get(API_KEY_VARIABLE), "valueFrom", "secretKeyRef")
    try:
        return decoded(client.get("Secret", reference["name"]), reference["key"]) if reference else None
    except NotAllowedError:
        if local_key is None:
            raise
        return local_key
