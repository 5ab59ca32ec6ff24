"""The API server, in plain dictionaries. Every call has a time limit, and every failure is our own kind."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
import urllib3
from kubernetes.client.rest import RESTClientObject

from gpufleet import __version__
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.retry import retry_transient
from gpufleet.plan.cluster.names import FIELD_MANAGER, name_of
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.targets.cluster.login import log_in

CONNECT_SECONDS = 10
READ_SECONDS = 30
PAGE_SIZE = 500
CONNECTIONS = 32


class Kind(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool = True


KINDS = {
    "ConfigMap": Kind("v1", "configmaps"),
    "Deployment": Kind("apps/v1", "deployments"),
    "Event": Kind("v1", "events"),
    "HorizontalPodAutoscaler": Kind("autoscaling/v2", "horizontalpodautoscalers"),
    "Job": Kind("batch/v1", "jobs"),
    "Lease": Kind("coordination.k8s.io/v1", "leases"),
    "Node": Kind("v1", "nodes", namespaced=False),
    "Pod": Kind("v1", "pods"),
    "PodDisruptionBudget": Kind("policy/v1", "poddisruptionbudgets"),
    "ReplicaSet": Kind("apps/v1", "replicasets"),
    "Secret": Kind("v1", "secrets"),
    "Service": Kind("v1", "services"),
}
ALL_NAMESPACES = "*"


class ApiError(FleetError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NotAllowedError(ApiError):
    """RBAC denies the call."""


class Call(NamedTuple):
    verb: str  # as RBAC spells it
    kind: str
    name: str | None = None
    subresource: str | None = None
    namespace: str | None = None


_METHODS = {
    "get": "GET",
    "list": "GET",
    "create": "POST",
    "update": "PUT",
    "patch": "PATCH",
    "delete": "DELETE",
}


class Client:
    """Calls go to the pool's namespace unless they name another. Threads may share one client."""

    def __init__(self, cluster: KubernetesCluster) -> None:
        self._cluster = cluster
        self._free_connections = threading.Semaphore(CONNECTIONS)
        self._connect()
        self.namespace = self.login.namespace
        self.server_time = datetime.now(UTC)  # as of the latest reply, to the second

    def get(self, kind: str, name: str, *, namespace: str | None = None) -> Json | None:
        with ignoring(HTTPStatus.NOT_FOUND):
            return self._json(Call("get", kind, name, namespace=namespace))
        return None

    def list(
        self,
        kind: str,
        labels: Mapping[str, str] | None = None,
        fields: str = "",
        *,
        namespace: str | None = None,
    ) -> list[Json]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        query = {"labelSelector": selector, "fieldSelector": fields, "limit": PAGE_SIZE}
        items: list[Json] = []
        while True:
            page = self._json(Call("list", kind, namespace=namespace), query)
            items += [{"kind": kind, **item} for item in page["items"] or ()]
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return items

    def apply(self, item: Json, *, dry_run: bool = False) -> Json:
        """Server-side apply. It takes over the fields that it names, so the object must be ours."""
        query = {**_WRITE, "force": "true", "dryRun": "All" if dry_run else None}
        return self._json(_about("patch", item), query, item, "application/apply-patch+yaml")

    def create(self, item: Json) -> Json:
        return self._json(_about("create", item)._replace(name=None), _WRITE, item)

    def update(self, item: Json) -> Json:
        """Fails with a conflict unless the item's resourceVersion is still the latest."""
        return self._json(_about("update", item), _WRITE, item)

    def merge(self, kind: str, name: str, patch: Json, *, dry_run: bool = False) -> Json:
        query = {**_WRITE, "dryRun": "All" if dry_run else None}
        return self._json(Call("patch", kind, name), query, patch, "application/merge-patch+json")

    def delete(self, item: Json, **options: Any) -> None:
        """Deletes that very object, and not a later one of the same name."""
        body = {
            "propagationPolicy": "Background",
            "preconditions": {"uid": item["metadata"]["uid"]},
            **options,
        }
        with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            self._json(_about("delete", item), {}, body)

    def evict(self, pod: Json) -> str | None:
        """Why a disruption budget does not allow it for now, or None."""
        metadata = {key: pod["metadata"][key] for key in ("name", "namespace")}
        options = {"preconditions": {"uid": pod["metadata"]["uid"]}}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
        try:
            with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                self._json(_about("create", pod)._replace(subresource="eviction"), {}, body)
        except ApiError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return str(error)
        return None

    def log(
        self, pod: str, *, follow: bool = False, namespace: str | None = None, **query: Any
    ) -> Iterator[str]:
        """A pod's lines. The query is the API's: container, tailLines, previous."""
        call = Call("get", "Pod", pod, "log", namespace)
        reply = self._send(call, {**query, "follow": follow}, None, "", None if follow else READ_SECONDS)
        try:
            with self._translated():
                rest = b""
                while chunk := reply.read1(2**16):
                    *lines, rest = (rest + chunk).split(b"\n")
                    yield from (line.decode(errors="replace").rstrip("\r") for line in lines)
                if rest:
                    yield rest.decode(errors="replace")
        finally:
            reply.close()

    def url(self, call: Call, query: Mapping[str, Any]) -> str:
        kind, namespace = KINDS[call.kind], call.namespace or self.namespace
        parts = ["apis" if "/" in kind.api_version else "api", kind.api_version]
        parts += ["namespaces", namespace] if kind.namespaced and namespace != ALL_NAMESPACES else []
        parts += [kind.plural, quote(call.name or "", safe=""), call.subresource or ""]
        given = {key: value for key, value in query.items() if value not in (None, "") and value is not False}
        return (
            f"{self.login.configuration.host.rstrip('/')}/{'/'.join(filter(None, parts))}?{urlencode(given)}"
        )

    def failure(self, call: Call, status: int, body: bytes) -> FleetError:
        """The error that a reply stands for."""
        said = _message(body) or f"HTTP {status}"
        subject = f"{call.kind}/{call.name}" if call.name else KINDS[call.kind].plural
        if status == HTTPStatus.UNAUTHORIZED:
            return ApiError(
                f"the API server refuses the credentials of {self.login.source}; log in again", status
            )
        if status == HTTPStatus.FORBIDDEN and " cannot " in said and 'resource "' in said:
            kind, namespace = KINDS[call.kind], call.namespace or self.namespace
            resource = "/".join(filter(None, [kind.plural, call.subresource]))
            verb = said.partition(" cannot ")[2].split()[0]  # applying a new object takes `create` as well
            scope = (
                f"namespace {namespace}" if kind.namespaced and namespace != ALL_NAMESPACES else "the cluster"
            )
            user = said.partition('User "')[2].partition('"')[0] or "this user"
            return NotAllowedError(
                f"{user} lacks the right to `{verb}` `{resource}` in {scope}; grant it in RBAC", status
            )
        throttled = status == HTTPStatus.TOO_MANY_REQUESTS and call.subresource != "eviction"
        # An apply that does not fit the schema is answered with 500.
        if throttled or (status >= HTTPStatus.INTERNAL_SERVER_ERROR and "typed patch" not in said):
            return TransientError(f"{subject}: the API server failed: {said}")
        return ApiError(f"{subject}: {said}", status)

    def _connect(self) -> None:
        self.login = log_in(self._cluster)
        self.login.configuration.retries = False
        self.login.configuration.connection_pool_maxsize = CONNECTIONS
        self._http = RESTClientObject(self.login.configuration).pool_manager

    def _json(
        self,
        call: Call,
        query: Mapping[str, Any] = {},
        body: Json | None = None,
        media: str = "application/json",
    ) -> Json:
        def once() -> Json:
            with self._free_connections, self._translated():
                reply = self._send(call, query, body, media, READ_SECONDS)
                return msgspec.json.decode(reply.data, type=Json)

        # A create or an update that was carried out and not answered would conflict with itself.
        attempt: Callable[[], Json] = once if call.verb in ("create", "update") else retry_transient(once)
        return attempt()

    def _send(
        self, call: Call, query: Mapping[str, Any], body: Json | None, media: str, seconds: float | None
    ) -> Any:
        for logged_in_again in (False, True):
            headers = {**self.login.headers(), "User-Agent": f"gpufleet/{__version__}"}
            with self._translated():
                reply = self._http.request(
                    _METHODS[call.verb],
                    self.url(call, query),
                    body=msgspec.json.encode(body) if body else None,
                    headers=headers | ({"Content-Type": media} if body else {}),
                    timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=seconds),
                    preload_content=False,
                )
                if date := reply.headers.get("Date"):
                    self.server_time = parsedate_to_datetime(date)
                if reply.status < HTTPStatus.MULTIPLE_CHOICES:
                    return reply
                said = reply.data
            if reply.status != HTTPStatus.UNAUTHORIZED or logged_in_again:
                break
            self._connect()  # a plugin's client certificate is not renewed otherwise
        raise self.failure(call, reply.status, said)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        server = f"the API server {self.login.configuration.host} of {self.login.source}"
        try:
            yield
        except urllib3.exceptions.SSLError as error:
            kind = FleetError if "CERTIFICATE" in str(error) else TransientError
            raise kind(f"{server} cannot be reached over TLS: {error}") from error
        except urllib3.exceptions.HTTPError as error:
            raise TransientError(f"{server} does not answer: {error.__cause__ or error}") from error
        except msgspec.DecodeError as error:
            raise FleetError(f"{server} does not answer in JSON; is it a Kubernetes API server?") from error


_WRITE = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}


@contextlib.contextmanager
def ignoring(*statuses: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def _about(verb: str, item: Json) -> Call:
    metadata = item["metadata"]
    return Call(
        verb, item["kind"], name_of(item) if "name" in metadata else None, None, metadata.get("namespace")
    )


def _message(body: bytes) -> str:
    try:
        status = msgspec.json.decode(body, type=Json)
    except msgspec.DecodeError:
        return ""
    causes = (status.get("details") or {}).get("causes") or ()
    budgets = [cause["message"] for cause in causes if cause.get("reason") == "DisruptionBudget"]
    return "; ".join(budgets) or str(status.get("message", ""))
