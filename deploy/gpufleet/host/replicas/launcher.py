"""The process that a supervisor keeps running for each replica.

At each start it finds the replica's GPUs, checks that they and the port are free, and runs the engine.
It kills an engine that hangs, drains one when told to stop, and leaves no process behind however it ends.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import tuning
from ..errors import HostError
from ..files import Json, read_json, write_json
from ..gpus.discover import read_facts
from ..probe import is_idle
from ..site import Site
from . import devices, ports, processes
from .command import environment_folder
from .engine import Engine, remove_container
from .spec import EXIT_SECONDS, ReplicaSpec, local_url, loopback_for, read_secrets, read_spec
from .watchdog import Watchdog

_POLL_SECONDS = 0.2
_RELEASE_SECONDS = 15  # the driver frees a dead engine's memory a little after its exit
_LONGEST_BACK_OFF = 60


def read_run(folder: Path) -> Json:
    """What the launcher last said. `phase` is loading, serving, stopping or exited."""
    return read_json(folder / "run.json") or {
        "version": 1,
        "phase": "exited",
        "crashes": 0,
        "failedStarts": 0,
    }


def clear_up_after(folder: Path) -> None:
    """Ends whatever an earlier launcher left running because it was killed."""
    run, spec = read_run(folder), read_spec(folder)
    if run["phase"] != "exited":
        processes.kill_leftovers(run["identity"])
        if spec:
            remove_container(spec)


class Launcher:
    def __init__(self, site: Site, spec: ReplicaSpec) -> None:
        self._site, self._spec = site, spec
        self._folder = site.replica_folder(spec["name"])
        self._run = read_run(self._folder)
        self._told_to_stop = False

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        processes.adopt_orphans()
        clear_up_after(self._folder)
        if failures := self._run["failedStarts"]:
            self._wait_for(lambda: False, min(2**failures, _LONGEST_BACK_OFF))
        if self._told_to_stop:
            return 0
        self._note(phase="loading", identity=processes.own_identity(), startedAt=time.monotonic())
        try:
            engine = self._start(command, environment)
        except HostError as error:
            return self._report_exit("it could not start", [f"gpufleet: {error}"], str(error))
        how = self._watch(engine)
        engine.kill()
        if self._told_to_stop:
            self._note(phase="exited")
            return 0
        return self._report_exit(f"the engine {how}", list(engine.log), f"the engine {how}")

    def _start(self, command: list[str], environment: dict[str, str]) -> Engine:
        spec = self._spec
        if spec["port"] in ports.listening_ports():
            raise HostError(f"port {spec['port']} is in use")
        assigned = self._free_devices() if spec["devices"] else []
        binding = devices.numa_binding(assigned)
        secrets = read_secrets(self._folder)
        env = {name: value for name, value in os.environ.items() if name not in devices.MASKS}
        env |= environment | secrets
        if spec["runtime"] != "process":
            added = devices.device_arguments(spec["runtime"], assigned, self._site.root)
            added += devices.binding_arguments(binding) if binding else []
            return Engine(spec, [*command[:2], *added, *command[2:]], env, secrets.values())
        if binding:
            devices.bind_this_process(binding)
        if spec["install"]:
            scripts = environment_folder(self._site.pool_folder, spec["install"]) / "bin"
            env["PATH"] = os.pathsep.join([str(scripts), *os.get_exec_path(env)])
        return Engine(spec, command, env | devices.mask_variables(assigned), secrets.values())

    def _free_devices(self) -> list[devices.Assigned]:
        if failure := tuning.boot_failure(self._site.root, self._site.state):
            raise HostError(failure)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            assigned = devices.resolve_devices(self._spec["devices"], read_facts(self._site.root))
            holders = devices.holders_of(assigned)
            if not holders:
                return assigned
            if self._told_to_stop or time.monotonic() > deadline:
                raise HostError(f"its GPUs are in use by {holders}, which gpufleet leaves alone")
            time.sleep(1)

    def _watch(self, engine: Engine) -> str:
        """Returns how the engine ended."""

        def has_ended() -> bool:
            return engine.status() is not None

        address = (loopback_for(self._spec["listen"]), self._spec["port"])
        self._wait_for(lambda: has_ended() or ports.accepts(*address))
        if self._told_to_stop:
            engine.terminate(2)  # it has no requests to finish
        elif not has_ended():
            self._note(phase="serving", failedStarts=0)
            with Watchdog(self._spec, read_secrets(self._folder).get("VLLM_API_KEY")) as watchdog:
                self._wait_for(lambda: has_ended() or watchdog.verdict is not None)
            if watchdog.verdict:
                return watchdog.verdict
            if self._told_to_stop:
                self._drain(engine)
        status = engine.status()
        return f"was killed by signal {-status}" if status and status < 0 else f"exited with status {status}"

    def _drain(self, engine: Engine) -> None:
        self._note(phase="stopping")
        if self._spec["drainsOnSigterm"]:
            engine.terminate(self._spec["drainSeconds"] + EXIT_SECONDS)
            return
        # This engine's streams go silent at SIGTERM, so they have to finish before it.
        deadline = time.monotonic() + self._spec["drainSeconds"]
        while time.monotonic() < deadline and not is_idle(local_url(self._spec)):
            time.sleep(_POLL_SECONDS)
        engine.terminate(EXIT_SECONDS / 2)

    def _report_exit(self, what: str, log: list[str], message: str) -> int:
        print(f"gpufleet: {message}", flush=True)
        served = self._run["phase"] == "serving"
        self._note(
            phase="exited",
            crashes=self._run["crashes"] + 1,
            failedStarts=0 if served else self._run["failedStarts"] + 1,
            lastExit={"what": what, "log": log},
        )
        return 1

    def _note(self, **changes: Any) -> None:
        self._run |= changes
        with contextlib.suppress(OSError):  # a full disk must not stop an engine
            write_json(self._folder / "run.json", self._run)

    def _wait_for(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not self._told_to_stop and not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _on_sigterm(self, *_: object) -> None:
        self._told_to_stop = True
