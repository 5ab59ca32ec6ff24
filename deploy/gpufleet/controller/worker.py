"""A thread that repeats one blocking job, so that a slow pool holds up nothing else."""

import threading
from collections.abc import Callable

from gpufleet.controller.events import describe, log


class Worker:
    """`step` returns the seconds until the next one. An error is logged, and tried again ever later."""

    def __init__(
        self, job: str, pool: str | None, step: Callable[[], float], retry: tuple[float, float]
    ) -> None:
        self._job, self._pool, self._step = job, pool, step
        self._first_retry, self._longest_retry = retry
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=job, daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def _repeat(self) -> None:
        retry = self._first_retry
        while not self._stopped.is_set():
            try:
                pause, retry = self._step(), self._first_retry
            except Exception as error:
                log(f"{self._job}-failed", "error", pool=self._pool, message=describe(error))
                pause, retry = retry, min(2 * retry, self._longest_retry)
            self._woken.wait(pause)
            self._woken.clear()
