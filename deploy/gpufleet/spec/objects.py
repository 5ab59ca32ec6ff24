"""Documents as typed objects. The schemas describe each field; the defaults are here."""

from typing import Any, Literal

from gpufleet.model.base import Value
from gpufleet.model.launch import ContainerSettings, Install, Mount, SecretRef
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.spec.rollout import Frontend, RolloutPolicy

Runtime = Literal["podman", "docker", "process"]
OneOrMore = str | tuple[str, ...] | None


class HardwareMatch(Value, frozen=True, kw_only=True):
    arch: OneOrMore = None
    vendor: OneOrMore = None
    gpu: OneOrMore = None

    def matches(self, *, arch: str | None, vendor: str, gpu: str) -> bool:
        return _allows(self.arch, arch) and _allows(self.vendor, vendor) and _allows(self.gpu, gpu)


def _allows(wanted: OneOrMore, found: str | None) -> bool:
    if wanted is None:
        return True
    return found in {name.lower() for name in ([wanted] if isinstance(wanted, str) else wanted)}


class When(HardwareMatch, frozen=True, kw_only=True):
    args: dict[str, Any] = {}


class Engine(Value, frozen=True, kw_only=True):
    version: str | None = None
    image: str | dict[str, str] | None = None
    command: tuple[str, ...] | None = None
    install: Install | None = None


class Override(Value, frozen=True, kw_only=True):
    when: When
    model: str | None = None
    engine: dict[str, Any] = {}  # untyped, to tell a field that is left out from one that is removed
    args: dict[str, Any] = {}
    env: dict[str, str | None] = {}
    mounts: tuple[Mount, ...] | None = None
    start_timeout: str | None = None


class Preflight(Value, frozen=True, kw_only=True):
    ignore: tuple[str, ...] = ()
    catalogue: str | None = None


class ModelProfile(Value, frozen=True, kw_only=True):
    name: str
    model: str
    engine: Engine = Engine()
    requires: HardwareMatch = HardwareMatch()
    args: dict[str, Any] = {}
    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    start_timeout: str = "30m"
    overrides: tuple[Override, ...] = ()
    preflight: Preflight = Preflight()


class SshHosts(Value, frozen=True, kw_only=True):
    inventory: str
    group: str = "all"
    config: str | None = None
    become: bool = True
    runtime: Runtime | None = None


class LocalHost(Value, frozen=True, kw_only=True):
    runtime: Runtime = "process"
    supervisor: Literal["systemd", "supervisord"] | None = None


class Mirrors(Value, frozen=True, kw_only=True):
    registry: str | None = None
    pip_index: str | None = None
    hub_endpoint: str | None = None


class Pool(Value, frozen=True, kw_only=True):
    name: str
    ssh: SshHosts | None = None
    kubernetes: KubernetesCluster | None = None
    local: LocalHost | None = None
    hardware: str | None = None
    host_profile: str | None = None
    weight_cache: str | None = None
    mirrors: Mirrors = Mirrors()


class Placement(Value, frozen=True, kw_only=True):
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    exclude_gpus: tuple[str, ...] = ()


class Monitor(Value, frozen=True, kw_only=True):
    load_test: str
    every: str = "30m"


class ModelDeployment(Value, frozen=True, kw_only=True):
    name: str
    profile: str
    pool: str
    replicas: int | dict[str, int] | Literal["fill", "external"] = 1
    port: int = 8000
    listen: str | None = None
    placement: Placement = Placement()
    secrets: dict[str, SecretRef] = {}
    secret_files: dict[str, str] = {}  # the absolute path of each `file` reference; set by the loader
    container: ContainerSettings = ContainerSettings()
    pod: dict[str, Any] = {}
    frontend: Frontend | None = None
    rollout: RolloutPolicy = RolloutPolicy()
    monitor: Monitor | None = None
