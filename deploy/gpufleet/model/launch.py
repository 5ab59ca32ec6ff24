"""One replica's intent, resolved for one GPU type, and the revision that names it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from gpufleet.model.base import Value

REVISION_SCHEME = "r1"

API_KEY_VARIABLE = "VLLM_API_KEY"

# Users' values in these fields count even when they are empty or false.
_VERBATIM = ("args", "env", "pod")
_OUTSIDE_REVISION = ("hardware", "vendor", "gpus", "startSeconds")


class Mount(Value, frozen=True, kw_only=True):
    host: str
    path: str | None = None
    read_only: bool = False

    @property
    def target(self) -> str:
        return self.path or self.host


class Install(Value, frozen=True, kw_only=True):
    pip: tuple[str, ...]
    overrides: tuple[str, ...] = ()
    extra_index: str | None = None
    python: str | None = None


class KubernetesSecret(Value, frozen=True, kw_only=True):
    name: str
    key: str | None = None


class SecretRef(Value, frozen=True, kw_only=True):
    """Where a secret is found, as the document spells it, so that it reads alike on every machine."""

    env: str | None = None
    file: str | None = None
    kubernetes_secret: KubernetesSecret | None = None

    @property
    def remedy(self) -> str:
        return f"set ${self.env}" if self.env else f"create {self.file}"


class ContainerSettings(Value, frozen=True, kw_only=True):
    args: tuple[str, ...] = ()
    shm_size: str | None = None


class Launch(Value, frozen=True, kw_only=True):
    """Holds nothing that gpufleet adds by itself: no address, port, device or mirror."""

    hardware: str
    vendor: str
    gpus: int
    start_seconds: float
    model: str
    command: tuple[str, ...]
    version: str | None = None
    image: str | None = None
    install: Install | None = None
    args: dict[str, Any] = {}
    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    secrets: dict[str, SecretRef] = {}
    container: ContainerSettings = ContainerSettings()
    pod: dict[str, Any] = {}

    @property
    def model_is_folder(self) -> bool:
        return self.model.startswith("/")

    @property
    def intent(self) -> dict[str, Any]:
        """Unset fields are left out, so that a field added later changes no existing revision."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        intent = {
            name: value if name in _VERBATIM else _without_unset(value)
            for name, value in fields.items()
            if name not in _OUTSIDE_REVISION
        }
        return {name: value for name, value in intent.items() if value}

    @property
    def revision(self) -> str:
        return _digest(self.intent)


def combined_revision(launches: Iterable[Launch]) -> str:
    """A deployment's revision. It equals its replicas' own unless GPU types resolve differently."""
    revisions = sorted({launch.revision for launch in launches})
    return revisions[0] if len(revisions) == 1 else _digest(revisions)


def digest_of_fields(value: object) -> str:
    """Fields that are absent or empty do not count, so that one added later changes no digest."""

    def stated(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: stated(item) for key, item in part.items() if item not in (None, [], {})}
        return [stated(item) for item in part] if isinstance(part, list) else part

    return _digest(stated(msgspec.json.decode(msgspec.json.encode(value)))).partition("-")[2]


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _without_unset(item))}
    if isinstance(value, list):
        return [_without_unset(item) for item in value]
    return value


def _digest(value: object) -> str:
    return f"{REVISION_SCHEME}-{hashlib.sha256(msgspec.json.encode(value, order='sorted')).hexdigest()[:10]}"
