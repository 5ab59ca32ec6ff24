"""Hosts that do exactly what a plan says, and refuse what a real host would refuse."""

import msgspec
from msgspec.structs import replace

from gpufleet.host import tuning
from gpufleet.host.gpus.discover import read_facts
from gpufleet.model.facts import Facts
from gpufleet.model.hosts import Host, Observation, Replica, StoredReplica
from gpufleet.model.record import Record
from gpufleet.plan.history import begin_rollout, finish_rollout
from gpufleet.plan.hosts.planner import plan_hosts
from tests import fake_amdgpu
from tests.documents import goal_of, pool, profile

RACK = pool(ssh={"inventory": "hosts.ini"})
_READ = {}


def tp(size, **spec):
    return profile(args={"tensor-parallel-size": size}, **spec)


def host_with(fake, folder):
    root = fake_amdgpu.dump(fake, folder)
    facts = read_facts(root)
    return Host(
        name="", facts=msgspec.convert(facts, Facts), tuning=tuning.observe(root, folder / "state", facts)
    )


class World:
    def __init__(self, folder, **hosts):
        """Each host is a fake, or the name of a preset."""
        self.folder, self.record, self.away, self.replicas, self.secrets = folder, Record(), set(), {}, {}
        self.hosts = {}
        for name, fake in hosts.items():
            self.install(name, fake)

    def install(self, name, fake):
        if isinstance(fake, str) and fake not in _READ:
            _READ[fake] = host_with(getattr(fake_amdgpu, fake)(), self.folder / fake)
        found = _READ[fake] if isinstance(fake, str) else host_with(fake, self.folder / f"{name}-{id(fake)}")
        self.hosts[name] = replace(found, name=name)

    def plan(self, *documents, **options):
        goal = replace(goal_of(self.folder, *documents), **options)
        hosts = {
            name: replace(
                host,
                record=self.record,
                replicas=(*host.replicas, *(each for key, each in self.replicas.items() if key[0] == name)),
            )
            for name, host in self.hosts.items()
            if name not in self.away
        }
        observation = Observation(
            pool="rack",
            supervisor="systemd",
            hosts=hosts,
            unreachable=dict.fromkeys(self.away, "no route"),
            fingerprints={each.name: self.secrets for each in goal.deployments},
        )
        return plan_hosts(goal, observation, self.record)

    def apply(self, *documents, **options):
        planned = self.plan(*documents, **options)
        assert not planned.plan.blockers
        for wave in planned.waves:
            for key in [*(each.key for each in wave.removals), *(each.wanted.key for each in wave.starts)]:
                self.replicas.pop(key, None)
            for start in wave.starts:
                self._start(start.wanted)
        rolled_out = {
            name: finish_rollout(
                begin_rollout(planned.record.deployments[name], launches, by="me", now="now"), "good"
            )
            for name, launches in planned.launches.items()
        }
        self.record = replace(planned.record, deployments=planned.record.deployments | rolled_out)
        return planned

    def set(self, name, **fields):
        self.replicas |= {
            key: replace(each, **fields) for key, each in self.replicas.items() if key[1] == name
        }

    def slots(self, deployment="chat"):
        return {slot.name: slot for slot in self.record.deployments[deployment].slots}

    def gpus(self, slot):
        return [gpu for ref in slot.devices for gpu in self.hosts[slot.host].facts.gpus if gpu.pci == ref.pci]

    def _start(self, wanted):
        slot = wanted.slot
        assert slot.host not in self.away
        for (host, _), other in self.replicas.items():
            assert host != slot.host or (
                other.spec.port != slot.port and not {*other.spec.devices} & {*slot.devices}
            )
        spec = StoredReplica(
            pool="rack",
            deployment=wanted.deployment,
            name=slot.name,
            port=slot.port,
            devices=slot.devices,
            intent=wanted.intent,
        )
        self.replicas[wanted.key] = Replica(spec=spec, state="ready", fingerprints=self.secrets)


def waves(planned):
    return [
        [*(f"remove {each.key[1]}" for each in wave.removals), *(f"tune {host}" for host in wave.tunings)]
        + [f"{each.action} {each.wanted.slot.name}" for each in wave.starts]
        for wave in planned.waves
    ]
