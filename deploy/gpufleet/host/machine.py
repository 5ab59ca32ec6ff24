"""The kernel's files and the host's programs, under one root.

Every write to the kernel and every program run by discovery and tuning passes through here.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from .errors import HostError

PROGRAM_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin")


def read(path: Path) -> str | None:
    """A kernel attribute. None when it is missing, empty or refused, as during a GPU reset."""
    try:
        return path.read_bytes().decode(errors="replace").strip() or None
    except OSError:
        return None


def read_int(path: Path) -> int | None:
    text = read(path)
    return int(text) if text and re.fullmatch(r"-?\d+", text) else None


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each process and descriptor is slow)
    except OSError:
        return []


def numbered(folder: Path, prefix: str = "") -> list[int]:
    """The numbers of the entries called `prefix` and a number, in order."""
    tails = (name[len(prefix) :] for name in names(folder) if name.startswith(prefix))
    return sorted(int(tail) for tail in tails if tail.isdecimal())


def boot_id(root: Path) -> str | None:
    return read(root / "proc/sys/kernel/random/boot_id")


def was_started_with(pid: int, file: Path) -> bool:
    """After a reboot a stored process id can belong to another program."""
    return str(file) in (read(Path(f"/proc/{pid}/cmdline")) or "").split("\0")


def write(path: Path, text: str) -> None:
    """One write to an attribute that exists. The driver's refusal arrives as an OSError."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{text}\n".encode())
    finally:
        os.close(descriptor)


def find_program(root: Path, name: str) -> str | None:
    folders = [str(root / folder) for folder in PROGRAM_FOLDERS]
    if root == Path("/"):
        folders += os.get_exec_path()
    return shutil.which(name, path=os.pathsep.join(folders))


def run(root: Path, name: str, *arguments: str, timeout: float = 60) -> str:
    """The standard output of a program of the host's, which must succeed."""
    program = find_program(root, name)
    if program is None:
        raise HostError(f"{name} is not installed")
    command = " ".join([name, *(argument.partition("=")[0] for argument in arguments)])
    # Tools such as update-grub call others, which the PATH of an SSH session can lack.
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env={**os.environ, "PATH": path, "LC_ALL": "C", "GPUFLEET_ROOT": str(root)},
        )
    except subprocess.TimeoutExpired as error:
        raise HostError(f"`{command}` did not finish in {timeout:g} s") from error
    except OSError as error:
        raise HostError(f"`{command}` could not start: {error.strerror}") from error
    if done.returncode:
        raise ProgramError(command, done)
    return done.stdout


class ProgramError(HostError):
    """A program failed. `output` is what it printed all the same."""

    def __init__(self, command: str, done: subprocess.CompletedProcess[str]) -> None:
        said = " ".join((done.stderr.strip() or done.stdout).split())[-300:]
        super().__init__(f"`{command}` exited with status {done.returncode}: {said}")
        self.output = done.stdout


def pause(seconds: float) -> None:
    time.sleep(seconds)
