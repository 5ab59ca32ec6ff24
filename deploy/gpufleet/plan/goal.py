"""What one run wants of one pool."""

from collections.abc import Mapping

from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import Hardware
from gpufleet.model.base import Value
from gpufleet.model.launch import Launch, combined_revision, digest_of_fields
from gpufleet.model.record import Record
from gpufleet.spec.hostprofile import HostProfile
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.objects import ModelDeployment, ModelProfile, Pool

ROLLBACK = "rollback"
GATES_ARE_OFF = "no gates"


class Wanted(Value, frozen=True, kw_only=True):
    deployment: ModelDeployment
    profile: ModelProfile
    load_test: LoadTest | None = None  # of the performance gate
    # These three are set by `steer`.
    replay: dict[str, Launch] = {}  # by hardware: recorded launches to use in place of the profile's
    rolls_back: bool = False
    skip_gates: bool = False

    @property
    def name(self) -> str:
        return self.deployment.name

    @property
    def revision_digest(self) -> str:
        """Of all that the documents say about the revision, on any hardware."""
        profile, deployment = self.profile, self.deployment
        return digest_of_fields(
            [
                [profile.model, profile.engine, profile.args, profile.env, profile.mounts, profile.overrides],
                [deployment.secrets, deployment.container, deployment.pod],
            ]
        )

    @property
    def digest(self) -> str:
        """Of all that can change a verdict."""
        gates = self.deployment.rollout.gates
        return digest_of_fields([self.revision_digest, self.profile.start_timeout, gates, self.load_test])

    def waiver(self, launches: Mapping[str, Launch]) -> str | None:
        """Why these launches need pass no gate."""
        gates = self.deployment.rollout.gates
        if self.rolls_back:
            return ROLLBACK
        if not gates.names:
            return GATES_ARE_OFF
        if self.skip_gates:
            return "--skip-gates"
        return "gates.accept" if launches and gates.accept == combined_revision(launches.values()) else None

    def launch_on(self, hardware: Hardware) -> Launch:
        return self.replay.get(hardware.name) or resolve(self.profile, hardware, self.deployment)

    def why_not_on(self, hardware: Hardware) -> str | None:
        if not self.replay:
            return why_not(self.profile, hardware)
        return None if hardware.name in self.replay else f"its recorded revision never ran on {hardware.name}"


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
    skip_gates: bool = False
    rollback: str | None = None  # a revision, or "" for the one before
    resume: bool = False
    # A controller's run retries nothing that was rejected, and its lock yields to a rollback.
    unattended: bool = False
    restartable: frozenset[str] | None = None  # if set, the only hung or failed replicas to restart
    quarantine: frozenset[str] = frozenset()  # replicas whose GPUs are to be taken out of placement
    away: dict[str, str] = {}  # hosts not to wait for, with the reason
    # A run sets these two itself, to undo a change or to keep it back until its trial.
    held: frozenset[str] = frozenset()  # deployments that stay at their last good revision
    holds_settings: bool = False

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
