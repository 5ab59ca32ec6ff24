"""Carries out the waves of one plan."""

from collections.abc import Sequence

from gpufleet.model.hosts import Running
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.schedule import Wave
from gpufleet.plan.hosts.settings import is_disruptive
from gpufleet.rollout.driver import Progress
from gpufleet.rollout.hosts import tuning
from gpufleet.rollout.hosts.gating import Findings
from gpufleet.rollout.hosts.replicas import Replicas, replaced_by
from gpufleet.rollout.hosts.routing import Router
from gpufleet.targets.hosts.session import Session


def run_waves(
    session: Session, goal: Goal, waves: Sequence[Wave], router: Router, progress: Progress
) -> Findings:
    """A deployment's first setback ends its own steps. A host that cannot be tuned ends them all."""
    findings, replicas = Findings(), Replicas(session, goal, progress)
    for wave in waves:
        failed = {each.deployment for each in findings.setbacks}
        disrupted = [host for host, each in wave.tunings.items() if is_disruptive(each)]
        if disrupted and failed:  # its replicas would be stopped, and not all of them started again
            break
        removals = [each for each in wave.removals if each.found.spec.deployment not in failed]
        starts = [each for each in wave.starts if each.wanted.deployment not in failed]
        router.take_out([*replaced_by(starts), *(Running(each.host, each.found) for each in removals)])
        if wave.tunings:
            stuck = replicas.stop(replaced_by(starts), removals)
            findings.broken_hosts = stuck or tuning.tune(session, wave.tunings, progress)
            if findings.broken_hosts:
                break
            removals = []
        ready, setbacks = replicas.replace(removals, starts)
        router.put_in(each.wanted for each in ready)
        findings.setbacks += setbacks
        if disrupted and setbacks:
            first = setbacks[0].failure
            findings.broken_hosts = dict.fromkeys(disrupted, f"{first.subject}: {first.message}")
            break
    return findings
