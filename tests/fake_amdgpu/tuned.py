"""A fake host together with the calls that a rollout makes on it."""

import json

import msgspec

from gpufleet.host import tuning
from gpufleet.host.gpus.discover import read_facts
from gpufleet.model.facts import Facts
from gpufleet.plan.tuning import plan_host
from gpufleet.spec.hostprofile import HostProfile
from tests.fake_amdgpu.folder import attach


class TunedHost:
    def __init__(self, fake, folder, monkeypatch):
        self.fake = fake
        self.root = attach(fake, folder / "root", monkeypatch)
        self.state = folder / "state"

    def facts(self):
        return msgspec.convert(read_facts(self.root), Facts)

    def plan(self, pool="rack", **spec):
        """With no settings, the plan of a pool that has no HostProfile."""
        profile = msgspec.convert({"name": "tuned", **spec}, HostProfile) if spec else None
        observed = json.loads(json.dumps(tuning.observe(self.root, self.state)))
        return plan_host(profile, pool, self.facts(), observed)

    def apply(self, pool="rack", trial=False, **spec):
        plan = self.plan(pool, **spec)
        assert not plan.refusals
        return self.send(msgspec.to_builtins(plan.wanted), pool, trial=trial)

    def send(self, wanted, pool="rack", **options):
        return tuning.apply(self.root, self.state, pool, wanted, **options)

    def reboot(self):
        self.fake.boot()
        tuning.boot(self.root, self.state)

    def boot_failure(self):
        return tuning.boot_failure(self.root, self.state)

    def files(self):
        """What gpufleet has left on the disk."""
        paths = [*(self.root / "etc").rglob("*"), *self.state.rglob("*")]
        return sorted(path.name for path in paths if path.is_symlink() or path.is_file())

    def all(self, field):
        return {getattr(gpu, field) for gpu in self.fake.gpus}
