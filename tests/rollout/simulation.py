"""Hosts in memory behind the real driver, which check at every operation what a rollout must never do.

An engine's env decides its fate: WRONG fails the gates, UNSURE leaves them inconclusive, and DIES_ON names
the replicas in which it cannot start.
"""

import contextlib
import json
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.gates.examination import Examination
from gpufleet.host import tuning
from gpufleet.host.agent import WRITES
from gpufleet.host.gpus.discover import read_facts
from gpufleet.model.gates import Check
from gpufleet.rollout.hosts import gating
from gpufleet.rollout.hosts.driver import HostsDriver
from gpufleet.targets.hosts import tunnel
from gpufleet.targets.hosts.transport import Login, Reply
from tests import fake_amdgpu
from tests.documents import goal_of

_READ = {}


class Killed(BaseException):
    """As kill -9: nothing that gpufleet does afterwards reaches a host."""


@dataclass
class Host:
    facts: dict
    tuning: dict
    record: dict | None = None
    lock: dict | None = None
    replicas: dict = field(default_factory=dict)  # by name: spec and state
    frontends: dict = field(default_factory=dict)


class Quiet:
    def event(self, text):
        pass

    def waiting(self, subject, text):
        pass


class Rack:
    def __init__(self, folder, monkeypatch, **hosts):
        """Each host is a preset's name and its arguments. `lb` is in the inventory, but not in the group."""
        self.folder, self.away, self.log = folder, set(), []
        self.hosts = {name: Host(*_read(folder, *preset)) for name, preset in hosts.items()}
        self.hosts["lb"] = Host({}, {})
        self.writes_left, self.fewest_routed = None, None
        monkeypatch.setattr(gating, "Examination", self._examination)
        monkeypatch.setattr(
            gating.Gatekeeper, "_way_to", lambda _, host, __, port: contextlib.nullcontext((host, port))
        )
        monkeypatch.setattr(tunnel, "host_address", lambda ssh: ssh[-1])

    def propose(self, documents, **options):
        goal = replace(goal_of(self.folder, *documents), **options)
        return HostsDriver(goal.pool, self).propose(goal)

    def apply(self, documents, **options):
        self.log.clear()
        proposal = self.propose(documents, **options)
        assert not proposal.plan.blockers
        return proposal.carry_out(Quiet()) if proposal.plan.steps else None

    def is_killed(self, writes, documents, **options):
        self.writes_left = writes
        with contextlib.suppress(Killed):
            self.apply(documents, **options)
        was_killed, self.writes_left = self.writes_left < 0, None
        for host in self.hosts.values():
            host.lock = None  # it expires
        return was_killed

    def running(self, key="V"):
        """Each replica's name, with a value from its env or else its state."""
        return sorted(
            (name, each["spec"]["env"].get(key) if each["state"] == "ready" else each["state"])
            for host in self.hosts.values()
            for name, each in host.replicas.items()
        )

    def routed(self):
        servers = (each["servers"] for each in self.hosts["lb"].frontends.values())
        return {name: self._at(address) for each in servers for name, address in each.items()}

    def stored(self):
        records = (host.record for host in self.hosts.values() if host.record)
        return max(records, key=lambda record: record["number"])["deployments"]["chat"]

    def withhold(self, variables):
        pass

    def ask_all(self, request, without=()):
        return self.ask(dict.fromkeys(self.hosts.keys() - {"lb", *without}, request), {})

    def ask(self, requests, secrets):
        return {
            name: self._answer(name, json.loads(json.dumps(each))) for name, each in sorted(requests.items())
        }

    def _answer(self, name, request):
        if name in self.away:
            return Reply(error="no route", unreachable=True)
        host, results = self.hosts[name], []
        for operation in request["operations"]:
            verb = operation["op"]
            if verb in WRITES and (host.lock or {}).get("token") != request["token"]:
                return Reply(error="this run has lost the pool's lock")
            if self.writes_left is not None:
                self.writes_left -= verb in WRITES and verb != "prepare"
                if self.writes_left < 0:
                    raise Killed
            results.append(getattr(self, f"_{verb}")(host, {**operation, "token": request["token"]}))
            self._check()
        return Reply(results=results, login=Login(host=name))

    def _check(self):
        for host in self.hosts.values():
            specs = [each["spec"] for each in host.replicas.values() if each["state"] != "down"]
            taken = [each for spec in specs for each in (spec["port"], *map(str, spec["devices"]))]
            assert len(taken) == len(set(taken)), "a port or a GPU is given twice"
        routed = self.routed()
        assert all(routed.values()), "requests go to a replica that does not serve"
        assert not any({"WRONG", "UNSURE"} & each["env"].keys() for each in routed.values()), (
            "users reach a canary"
        )
        if self.fewest_routed is not None:
            self.fewest_routed = min(self.fewest_routed, len(routed))

    def _at(self, address):
        host, port = address.split(":")
        replicas = self.hosts[host].replicas.values()
        return next(
            (e["spec"] for e in replicas if (e["spec"]["port"], e["state"]) == (int(port), "ready")), None
        )

    def _examination(rack, *arguments, **options):  # noqa: N805
        class Judge(Examination):
            def measure(self, old):
                rack.log.append(f"measure {rack._at(old.server.url.removeprefix('http://'))['name']}")

            def judge(self, new, old=None):
                spec = rack._at(new.server.url.removeprefix("http://"))
                rack.log.append(f"judge {spec['name']}" + (f" against {old.server.name}" if old else ""))
                verdict = (
                    "fail"
                    if "WRONG" in spec["env"]
                    else "inconclusive"
                    if "UNSURE" in spec["env"]
                    else "pass"
                )
                return [self._result("answers", [Check(name="sense", verdict=verdict)], [])]

        return Judge(*arguments, **options)

    def _observe(self, host, _):
        replicas = list(host.replicas.values())
        ports = [each["spec"]["port"] for each in replicas if each["state"] == "ready"]
        fields = {"facts": host.facts, "tuning": host.tuning, "record": host.record, "lock": host.lock}
        return {**fields, "ports": ports, "replicas": replicas, "frontends": list(host.frontends.values())}

    def _lock(self, host, operation):
        assert not host.lock or (operation.get("preempt") and host.lock["holder"]["yields"])
        host.lock = {"token": operation["token"], "holder": operation["holder"], "secondsLeft": 180}

    def _unlock(self, host, operation):
        if host.lock and host.lock["token"] == operation["token"]:
            host.lock = None

    def _record(self, host, operation):
        host.record = operation["record"]

    def _prepare(self, host, operation):
        self.log.append("fetch weights" if operation.get("fetch") else "prepare")
        return {"image": None, "commit": None}

    def _start(self, host, operation):
        spec = operation["spec"]
        self.log.append(f"start {spec['name']}")
        dies = spec["name"] in spec["env"].get("DIES_ON", "").split()
        host.replicas[spec["name"]] = {"spec": spec, "state": "failed" if dies else "ready", "reason": "so"}

    def _wait(self, host, operation):
        self.log.append("wait")
        return {name: host.replicas[name] for name in operation["names"]}

    def _stop(self, host, operation):
        for name in operation["names"]:
            self.log.append(f"stop {name}")
            host.replicas[name]["state"] = "down"

    def _remove(self, host, operation):
        for name in operation["names"]:
            del host.replicas[name]

    def _route(self, host, operation):
        fields = {key: operation[key] for key in ("deployment", "listen", "port", "servers")}
        host.frontends[operation["deployment"]] = {**fields, "intact": True}

    def _unroute(self, host, operation):
        del host.frontends[operation["deployment"]]

    def _tidy(self, host, operation):
        pass

    def _forget(self, host, operation):
        host.record = None


def _read(folder, preset, *arguments):
    if (preset, arguments) not in _READ:
        root = fake_amdgpu.dump(getattr(fake_amdgpu, preset)(*arguments), folder / f"{preset}{arguments}")
        facts = read_facts(root)
        _READ[preset, arguments] = facts, tuning.observe(root, root / "state", facts)
    return _READ[preset, arguments]
