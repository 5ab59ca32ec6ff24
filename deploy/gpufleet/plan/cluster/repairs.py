"""What is to be done for a Deployment that is as wanted, and whose pods are not."""

from collections.abc import Iterator

from gpufleet.host.files import Json
from gpufleet.plan.cluster.names import name_of
from gpufleet.plan.cluster.pods import judge
from gpufleet.plan.cluster.sizing import Share
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal


def pods_to_replace(goal: Goal, snapshot: Snapshot, share: Share) -> Iterator[tuple[Json, str]]:
    """Each with the reason. A controller keeps a budget of restarts, and so names those that it allows."""
    for pod in share.pods:
        name, judgement = name_of(pod), judge(pod)
        if name in goal.quarantine:
            yield pod, "its GPUs seem wedged, so it moves to another node"
        elif name in snapshot.hung:
            yield pod, snapshot.hung[name]
        elif judgement.state == "failed" and (goal.restartable is None or name in goal.restartable):
            yield pod, judgement.reason
