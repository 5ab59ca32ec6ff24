"""Brings a new image and new weights to the nodes on which pods will stop, while those still serve."""

import functools

from gpufleet.engine.failures import last_lines
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.plan import Failure
from gpufleet.plan.cluster.deployments import DeploymentPlan
from gpufleet.plan.cluster.names import dig
from gpufleet.plan.cluster.pods import engine_status, judge, node_of
from gpufleet.plan.cluster.pulling import fetch_pods
from gpufleet.rollout.cluster.threads import side_by_side
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster import engines
from gpufleet.targets.cluster.errands import errand, watch
from gpufleet.targets.cluster.lease import LockLostError
from gpufleet.targets.cluster.session import Session

_DOWNLOAD_SECONDS = 6 * 3600


def fetch(session: Session, plans: list[DeploymentPlan], progress: Progress) -> dict[str, Failure]:
    """The deployments for which it failed. A rollback must be quick, and fetches nothing ahead."""
    failures: dict[str, Failure] = {}

    def on_node(name: str, pod: Json, start_seconds: float) -> None:
        subject = f"{name} on {node_of(pod)}"
        progress.waiting(subject, "fetching its image and weights")
        try:
            with errand(session.writer, pod) as created:
                if failure := _await(session, subject, created, start_seconds):
                    failures[name] = failure
        except LockLostError:
            raise
        except FleetError as error:  # the engine's own pod may well be able to
            progress.event(f"{subject}: nothing was fetched ahead: {error}")
        finally:
            progress.waiting(subject, None)

    tasks = (
        functools.partial(on_node, plan.name, pod, share.workload.launch.start_seconds)
        for plan in plans
        if not (plan.wanted and plan.wanted.replay)
        for share in plan.shares
        for pod in fetch_pods(share, session.recorded(plan.name), session.lock.owner_reference)
    )
    side_by_side(session, tasks)
    return failures


def _await(session: Session, subject: str, created: Json, start_seconds: float) -> Failure | None:
    """Raises FleetError for trouble with this pod, as opposed to trouble with what it fetches."""
    for pod, passed in watch(session.client, created, _DOWNLOAD_SECONDS):
        session.check()
        judgement, ended = judge(pod), dig(engine_status(pod), "state", "terminated")
        if judgement.fault == "image":
            return Failure(subject=subject, message=f"{judgement.reason}; nothing was stopped")
        if ended and ended["exitCode"] == 0:
            return None
        if ended and ended["exitCode"] == 1:
            log = engines.last_words(session.client, pod, judgement)
            said = log[-1] if log else judgement.reason
            return Failure(subject=subject, message=f"{said}; nothing was stopped", log=last_lines(log))
        if judgement.fault or (passed > start_seconds and dig(pod, "status", "phase") == "Pending"):
            raise FleetError(judgement.reason)
    return Failure(
        subject=subject, message=f"its weights were not there after {_DOWNLOAD_SECONDS // 3600} hours"
    )
