"""Writes settings to a running host in order, and reads each back."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import machine
from ..errors import HostError
from ..files import Json
from ..gpus.amd import missing_devices
from ..gpus.discover import read_facts
from ..gpus.holders import name_processes
from .knobs import read_settings, write_setting
from .offers import compute_modes
from .settings import ORDER, Key, Values, flatten, satisfies, show

BUSY_SECONDS = 15  # the driver stays busy for a moment after the last process exits
LOAD_SECONDS = 180
SETTLE_SECONDS = 5


def attempts(seconds: int) -> Iterator[None]:
    """Yields at once, and then every second until the time is up."""
    yield
    for _ in range(seconds):
        machine.pause(1)
        yield


class Converger:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._look()

    def converge(self, goals: Values) -> None:
        """Stops at the first setting that does not hold. What only a reboot can change is passed over."""
        memory = self._differing(goals, "memoryPartition")
        if memory:
            goals = {**self._lost_at_reload(goals), **goals}
            self._switch_memory(memory)
        for name in ORDER:
            differing = {} if name == "kernelArgs" else self._differing(goals, name)
            for key, value in differing.items():
                self._write(key, value)
            if differing:
                self._verify(differing, SETTLE_SECONDS)

    def wait_for(self, gpus: set[str]) -> None:
        """Gives the driver time to bring up GPUs, which it does one after another."""
        for _ in attempts(LOAD_SECONDS):
            self._look()
            if gpus <= {gpu["pci"] for gpu in self.facts["gpus"] if gpu["devices"] or gpu.get("mig")}:
                return

    def _look(self) -> None:
        self.facts = read_facts(self.root)
        self.readings = flatten(read_settings(self.root, self.facts))

    def _current(self, key: Key) -> Any:
        return self.readings.get(key, {}).get("value")

    def _differing(self, goals: Values, name: str) -> Values:
        return {
            key: value
            for key, value in goals.items()
            if key.name == name
            and (name != "resetMethod" or self.readings.get(key, {}).get("writable"))
            and not satisfies(key, self._current(key), value)
        }

    def _lost_at_reload(self, goals: Values) -> Values:
        """What others have set on the GPUs, which is to be left as it is."""
        kept = {key: self._current(key) for key in self.readings if key.gpu or key.name == "resetMethod"}
        for gpu in self.facts["gpus"]:
            memory, compute, level, clock = (
                Key(name, gpu["pci"])
                for name in ("memoryPartition", "computePartition", "performanceLevel", "determinismClockMhz")
            )
            if kept.get(compute) not in compute_modes(gpu, goals.get(memory, kept.get(memory))):
                kept.pop(compute, None)
            if level in goals:
                kept.pop(clock, None)
        return {key: value for key, value in kept.items() if value is not None}

    def _switch_memory(self, modes: Values) -> None:
        gpus = {gpu["pci"] for gpu in self.facts["gpus"] if gpu["devices"]}
        if self.facts["driverUsers"]:
            # The write has no busy check of its own and cannot be taken back.
            raise in_use(self.facts["driverUsers"])
        for key, value in modes.items():
            self._write(key, value)
        try:
            machine.run(self.root, "modprobe", "-r", "amdgpu", timeout=LOAD_SECONDS)
        except HostError as error:
            raise HostError(f"{error}; the new memory mode stays queued until amdgpu is unloaded") from error
        machine.run(self.root, "modprobe", "amdgpu", timeout=LOAD_SECONDS)
        self.wait_for(gpus)
        self._verify(modes, SETTLE_SECONDS)

    def _write(self, key: Key, value: Any) -> None:
        for _ in attempts(BUSY_SECONDS):
            try:
                write_setting(self.root, key, value)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    hint = "; it takes root" if error.errno == errno.EACCES else ""
                    said = f"{error.strerror}{hint}"
                    raise HostError(
                        f"the kernel refused {show(key.name, value)} for {key}: {said}"
                    ) from error
            else:
                return
        self._look()
        raise in_use(self.facts["driverUsers"])

    def _verify(self, goals: Values, seconds: int) -> None:
        for _ in attempts(seconds):
            self._look()
            failures = [failure for key in goals if (failure := self._failure(key, goals[key]))]
            if not failures:
                return
        more = f" (and {len(failures) - 1} more GPUs)" if len(failures) > 1 else ""
        raise HostError(failures[0] + more)

    def _failure(self, key: Key, value: Any) -> str | None:
        if not satisfies(key, self._current(key), value):
            asked, reads = show(key.name, value), show(key.name, self._current(key))
            return f"{key} was not applied: {asked} was accepted, but it reads {reads}"
        if key.name == "computePartition":
            return missing_devices(next(gpu for gpu in self.facts["gpus"] if gpu["pci"] == key.gpu))
        return None


def in_use(processes: list[Json]) -> HostError:
    who = name_processes(processes) or "a process that cannot be seen from here"
    return HostError(f"the GPUs cannot be partitioned while in use by {who}; stop that and apply again")
