"""Finds out what each image's tag and each hub model stand for, before anything is stopped."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from gpufleet.engine.command import follows_hub, serving_env
from gpufleet.host.files import Json
from gpufleet.host.hub import model_commit
from gpufleet.model.errors import FleetError
from gpufleet.model.record import Pins
from gpufleet.plan.cluster.deployments import DeploymentPlan
from gpufleet.plan.cluster.names import dig
from gpufleet.plan.cluster.pods import judge
from gpufleet.plan.cluster.pulling import pull_pod, pulled_digest
from gpufleet.plan.cluster.secrets import decoded, secret_sources
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.goal import Goal
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster.errands import errand, watch
from gpufleet.targets.cluster.session import Session

_PICKUP_SECONDS = 15  # after which no node is taken to be there for it
_HUB_TOKEN = "HF_TOKEN"


class Pinner:
    """An empty pin says that the look-up was tried. Trying again later would restart pods unasked."""

    def __init__(self, session: Session, goal: Goal, secrets: Mapping[str, Json], progress: Progress) -> None:
        self._session, self._goal, self._secrets, self._progress = session, goal, secrets, progress

    def find(self, plans: Sequence[DeploymentPlan]) -> dict[str, Pins | FleetError]:
        workloads = [
            share.workload
            for plan in plans
            for share in plan.shares
            if share.live is None or share.restarts or self._goal.refresh
        ]
        digests: dict[str, Future[str]] = {}
        commits: dict[str, Future[str]] = {}
        threads = ThreadPoolExecutor(8)
        try:
            for workload in workloads:
                image, model = workload.launch.image or "", workload.launch.model
                if self._needs_digest(workload) and image not in digests:
                    digests[image] = threads.submit(self._digest, workload)
                if self._needs_commit(workload) and model not in commits:
                    commits[model] = threads.submit(self._commit, workload)
            return self._gather(workloads, digests, commits)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _gather(
        self,
        workloads: list[Workload],
        digests: Mapping[str, Future[str]],
        commits: Mapping[str, Future[str]],
    ) -> dict[str, Pins | FleetError]:
        found: dict[str, Pins | FleetError] = {}
        for workload in workloads:
            name, image, model = workload.deployment.name, workload.launch.image or "", workload.launch.model
            if not isinstance(pins := found.get(name, workload.pins), Pins):
                continue
            images, models = dict(pins.images), dict(pins.commits)
            try:
                if self._needs_digest(workload):
                    images[image] = digests[image].result() or images.get(image, "")
                if self._needs_commit(workload):
                    models[model] = commits[model].result() or models.get(model, "")
                found[name] = Pins(images=images, commits=models)
            except FleetError as error:
                found[name] = error
        return found

    def _needs_digest(self, workload: Workload) -> bool:
        image = workload.launch.image or ""
        return "@" not in image and (self._goal.refresh or image not in workload.pins.images)

    def _needs_commit(self, workload: Workload) -> bool:
        launch = workload.launch
        return follows_hub(launch) and (self._goal.refresh or launch.model not in workload.pins.commits)

    def _digest(self, workload: Workload) -> str:
        by_tag = replace(workload, pins=Pins())
        pod = pull_pod(by_tag, self._session.lock.owner_reference, refresh=self._goal.refresh)
        self._progress.waiting(by_tag.image, "pulling")
        try:
            with errand(self._session.writer, pod) as created:
                digest = self._await_pull(created, by_tag)
        finally:
            self._progress.waiting(by_tag.image, None)
        if not digest:
            self._progress.event(f"no node told a digest for {by_tag.image}, so it is not pinned anew")
        return digest

    def _await_pull(self, created: Json, workload: Workload) -> str:
        for pod, passed in watch(
            self._session.client, created, workload.launch.start_seconds + _PICKUP_SECONDS
        ):
            if (digest := pulled_digest(pod)) is not None:
                return digest
            if (judgement := judge(pod)).fault == "image":
                raise FleetError(judgement.reason)
            if judgement.fault or (passed > _PICKUP_SECONDS and not dig(pod, "status", "containerStatuses")):
                return ""  # the engines' own pods will tell more, if anything is wrong
        raise FleetError(f"pulling {workload.image} took longer than the profile's startTimeout")

    def _commit(self, workload: Workload) -> str:
        launch = workload.launch
        environment = serving_env(launch, workload.pool.mirrors)
        if self._goal.offline or environment.get("HF_HUB_OFFLINE", "0").lower() not in ("0", "false"):
            return ""
        source = secret_sources(workload.deployment.name, launch.secrets).get(_HUB_TOKEN)
        token = decoded(self._secrets.get(source[0]), source[1]) if source else None
        commit = model_commit(launch.model, environment.get("HF_ENDPOINT"), token and token.strip())
        if not commit:
            self._progress.event(f"the hub told no commit for {launch.model}, so it is not pinned anew")
        return commit or ""
