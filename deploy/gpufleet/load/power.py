"""Averages the GPUs' power draw over a run."""

import statistics
import threading
from collections.abc import Callable

from gpufleet.model.errors import FleetError

PowerMeter = Callable[[float], float | None]  # the mean watts over the next so many seconds
# A reading costs a call to every host, so windows grow; the first is short so that a short run gets one.
_FIRST_WINDOW_SECONDS = 2.0
_LONGEST_WINDOW_SECONDS = 10.0


class PowerSampler:
    """Reads the meter over and over while it is entered."""

    def __init__(self, meter: PowerMeter | None) -> None:
        self.problem: str | None = None
        self._readings: list[float] = []
        self._windows: list[float] = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=(meter,), daemon=True)

    def __enter__(self) -> "PowerSampler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    @property
    def watts(self) -> float | None:
        return (
            statistics.fmean(self._readings, self._windows) if self._readings and not self.problem else None
        )

    def _sample(self, meter: PowerMeter | None) -> None:
        window = _FIRST_WINDOW_SECONDS
        while meter and not self.problem:
            try:
                watts = meter(window)
            except FleetError as error:
                self.problem = str(error)
                return
            if watts is None:
                self.problem = "the pool does not report it for every GPU"
            elif not self._over.is_set():
                self._readings.append(watts)
                self._windows.append(window)
                window = min(2 * window, _LONGEST_WINDOW_SECONDS)
            else:  # this reading took in idle time after the run
                self.problem = None if self._readings else "the run ended before the first reading"
                return
