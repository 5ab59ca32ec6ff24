"""Runs the work of several deployments side by side."""

import queue
import threading
from collections.abc import Callable, Iterable

from gpufleet.targets.cluster.session import Session


def side_by_side(session: Session, tasks: Iterable[Callable[[], None]]) -> None:
    """The first exception, Ctrl-C too, ends the session and is raised without waiting for a long gate."""
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(task: Callable[[], None]) -> None:
        try:
            task()
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)

    threads = [threading.Thread(target=run, args=(task,), daemon=True) for task in tasks]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            if error := endings.get():
                raise error
    except BaseException:
        session.ended.set()
        raise
