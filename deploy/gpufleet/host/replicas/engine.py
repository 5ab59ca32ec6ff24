"""One run of an engine, as a process or in a container, with its output."""

from __future__ import annotations

import collections
import contextlib
import os
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path

from ..errors import HostError
from ..machine import run
from . import processes
from .spec import ReplicaSpec, instance_name

_KEPT_LINES = 400  # vLLM prints long tracebacks after the line that names the cause
_LONGEST_LINE = 2**16
_SHORTEST_SECRET = 4  # masking anything shorter would shred the log, and give the value away


class Engine:
    def __init__(
        self, spec: ReplicaSpec, argv: list[str], env: dict[str, str], secrets: Iterable[str]
    ) -> None:
        self._spec = spec
        parts = {line for secret in secrets for line in secret.splitlines() if len(line) >= _SHORTEST_SECRET}
        self._secrets = sorted(parts, key=len, reverse=True)
        self.log: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise HostError(f"cannot run {argv[0]}: {error.strerror}") from error
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    def terminate(self, patience: float) -> None:
        self._process.terminate()  # podman and docker pass it on
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)

    def kill(self) -> None:
        remove_container(self._spec)
        processes.kill_descendants()
        self._relay.join(2)

    def _relay_output(self) -> None:
        assert self._process.stdout
        while line := self._process.stdout.readline(_LONGEST_LINE):
            for secret in self._secrets:
                line = line.replace(secret, "[secret]")
            self.log.append(line.rstrip("\n")[:1000])
            with contextlib.suppress(OSError):  # a broken log must not block the engine on a full pipe
                os.write(1, line.encode())


def remove_container(spec: ReplicaSpec) -> None:
    if spec["runtime"] != "process":
        name = instance_name(spec["pool"], spec["name"])
        for verb in (["kill"], ["rm", "--force"]):  # podman's rm alone waits for a polite stop
            with contextlib.suppress(HostError):  # it is usually gone already
                run(Path("/"), spec["runtime"], *verb, name)
