"""Plans the settings of all the hosts of a pool."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.model.facts import Facts
from gpufleet.model.hosts import Host, Observation
from gpufleet.model.plan import Change, Step
from gpufleet.model.record import DeviceRef, Record
from gpufleet.model.tuning import HostTuning
from gpufleet.plan.goal import Goal
from gpufleet.plan.settings_trials import held_settings, rejected_settings
from gpufleet.plan.tuning import facts_after, plan_host
from gpufleet.plan.tuning import plan_settings as plan_given_settings

# Begins the reason of a host that gpufleet drained by itself.
TUNING_FAILED = "tuning failed: "


@dataclass
class PoolSettings:
    facts: dict[str, Facts] = field(default_factory=dict)  # of the hosts in service, once tuned
    live: dict[str, HostTuning] = field(default_factory=dict)
    disruptive: dict[str, HostTuning] = field(default_factory=dict)
    is_held: bool = False  # at the last good settings, whatever the documents say
    must_go_back: bool = False  # a host still has settings that never passed their trial
    warnings: list[str] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)

    @property
    def repartitioned(self) -> set[str]:
        return {
            host
            for host, tuning in self.disruptive.items()
            if any(change.setting == "computePartition" for change in tuning.changes)
        }


def plan_settings(goal: Goal, observation: Observation, record: Record) -> PoolSettings:
    settings = PoolSettings()
    in_service = {
        name: host for name, host in sorted(observation.hosts.items()) if name not in record.drained
    }
    settings.facts = {name: host.facts for name, host in in_service.items()}
    stays = record.deployments.keys() - goal.removed(record)
    if goal.drain or goal.rollback is not None or (goal.destroy is not None and stays):
        return settings
    rejected = rejected_settings(goal, record) if goal.destroy is None else None
    if rejected:
        then = "they are not tried again until the documents change" if goal.unattended else "trying again"
        settings.warnings.append(
            f"host settings {rejected.revision} were rejected ({rejected.reason}); {then}"
        )
    settings.must_go_back = goal.destroy is None and any(
        each.is_unsettled and each.host in in_service for each in record.settings[-1:]
    )
    settings.is_held = goal.holds_settings or bool(rejected and goal.unattended)
    failed = sorted(host for host, reason in record.drained.items() if reason.startswith(TUNING_FAILED))
    for name, host in in_service.items():
        profile = goal.host_profile if goal.destroy is None else None
        tuning = plan_host(profile, goal.pool.name, host.facts, host.tuning)
        if settings.is_held:
            held = plan_given_settings(
                held_settings(record, name, tuning), goal.pool.name, host.facts, host.tuning
            )
            tuning = replace(held, may_reboot=tuning.may_reboot)
        if goal.destroy is not None and goal.host_profile:
            tuning = replace(tuning, may_reboot=goal.host_profile.reboot == "ifNeeded")
        settings.warnings += (f"{name}: {note}" for note in tuning.notes)
        settings.blockers += (f"{name}: {refusal}" for refusal in tuning.refusals)
        if failed and is_disruptive(tuning):
            settings.decisions.append(
                f"{name} is not tuned while {failed[0]} is drained; mend that, then undrain it"
            )
        else:
            _plan_one(settings, host, tuning, goal, record)
    return settings


def is_disruptive(tuning: HostTuning) -> bool:
    return tuning.needs_drain or (tuning.needs_reboot and tuning.may_reboot)


def tuning_step(host: str, tuning: HostTuning) -> Step:
    changes = tuple(Change(field=line) for line in tuning.describe())
    if tuning.needs_reboot and tuning.may_reboot:
        detail = "stops its replicas and reboots"
    else:
        detail = "stops its replicas" if tuning.needs_drain else "" if changes else "makes its settings last"
    return Step(action="tune", subject=host, detail=detail, changes=changes)


def _plan_one(settings: PoolSettings, host: Host, tuning: HostTuning, goal: Goal, record: Record) -> None:
    if tuning.needs_reboot and not tuning.may_reboot:
        waiting = replace(tuning, changes=tuple(each for each in tuning.changes if each.cost == "reboot"))
        settings.decisions.append(
            f"{host.name} needs a reboot for {'; '.join(waiting.describe())}; "
            "reboot it, or set `reboot: ifNeeded`"
        )
    if is_disruptive(tuning):
        settings.blockers += _bystanders(host, tuning, goal, record)
        settings.disruptive[host.name] = tuning
        settings.facts[host.name] = facts_after(host.facts, tuning)
    elif tuning.needs_apply:
        settings.live[host.name] = tuning


def _bystanders(host: Host, tuning: HostTuning, goal: Goal, record: Record) -> list[str]:
    """What runs on the host that this run has no right to stop."""
    left_alone = record.deployments.keys() - {each.name for each in goal.deployments} - goal.removed(record)
    problems = []
    for spec in (replica.spec for replica in host.replicas):
        if spec.pool != goal.pool.name:
            problems.append(
                f"{host.name}: tuning would stop {spec.name}; first drain the host in pool {spec.pool}"
            )
        elif spec.deployment in left_alone:
            problems.append(
                f"{host.name}: tuning would stop {spec.name}; include {spec.deployment} in this run"
            )
    ours = {ref for replica in host.replicas if replica.state != "down" for ref in replica.spec.devices}
    held_by_us = {
        holder.pid
        for gpu in host.facts.gpus
        for device in gpu.devices
        if DeviceRef(pci=gpu.pci, partition=device.partition) in ours
        for holder in device.holders
    }
    # Our API servers open the driver too, without a device, so such users count only on an idle host.
    for holder in tuning.blockers:
        is_on_a_device = any(holder in device.holders for gpu in host.facts.gpus for device in gpu.devices)
        if holder.pid not in held_by_us and (is_on_a_device or not ours):
            problems.append(
                f"{host.name}: {holder.command or 'a process'} (pid {holder.pid}) uses the GPUs, "
                "and gpufleet ends no process of others; stop it first"
            )
    return problems
