"""What one run wants of one pool."""

from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import Hardware
from gpufleet.model.base import Value
from gpufleet.model.launch import Launch
from gpufleet.model.record import Record
from gpufleet.spec.hostprofile import HostProfile
from gpufleet.spec.objects import ModelDeployment, ModelProfile, Pool


class Wanted(Value, frozen=True, kw_only=True):
    deployment: ModelDeployment
    profile: ModelProfile
    replay: dict[str, Launch] = {}  # by hardware: recorded launches to use in place of the profile's

    @property
    def name(self) -> str:
        return self.deployment.name

    def launch_on(self, hardware: Hardware) -> Launch:
        return self.replay.get(hardware.name) or resolve(self.profile, hardware, self.deployment)

    def why_not_on(self, hardware: Hardware) -> str | None:
        return None if hardware.name in self.replay else why_not(self.profile, hardware)


class Goal(Value, frozen=True, kw_only=True):
    pool: Pool
    host_profile: HostProfile | None = None
    deployments: tuple[Wanted, ...] = ()  # to bring about; the pool's others are left as they are
    declared: frozenset[str] = frozenset()  # every deployment that the documents give this pool
    destroy: frozenset[str] | None = None  # set by `destroy`; empty for a pool with no deployment
    prune: bool = False
    purge: bool = False  # with the last deployment, remove the weight cache too
    refresh: bool = False  # look up image digests and model commits anew
    offline: bool = False
    drain: str | None = None  # a host to take out of service
    undrain: str | None = None

    def undeclared(self, record: Record) -> set[str]:
        return record.deployments.keys() - self.declared

    def removed(self, record: Record) -> set[str]:
        """A missing document deletes nothing without `prune`."""
        return set(self.destroy or ()) | (self.undeclared(record) if self.prune else set())

    def leftover_warnings(self, record: Record) -> list[str]:
        return [
            f"{name} runs in this pool and is in none of these documents; `apply --prune` removes it"
            for name in sorted(self.undeclared(record) - self.removed(record))
        ]
