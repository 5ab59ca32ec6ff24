"""Running commands and daemons, waiting for them, and writing their files."""

import shlex
import subprocess
import time
from pathlib import Path

# A prefix for commands that must not outlive their caller, even one that is killed outright.
DIES_WITH_CALLER = ("setpriv", "--pdeathsig", "KILL")


class LabError(Exception):
    """The lab itself failed, as opposed to the product under test."""


def run(*argv, check=True, **options):
    """Run a command to its end and capture its text. A failure quotes the output."""
    argv = [str(word) for word in argv]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)
    if check and done.returncode:
        output = done.stdout[-3000:] + done.stderr[-3000:]
        raise LabError(f"`{shlex.join(argv)}` exited with {done.returncode}:\n{output}")
    return done


def wait_for(condition, what, timeout=120, interval=0.2):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def write(path: Path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


class Daemon:
    """A background process whose output goes to a log file."""

    def __init__(self, log: Path, *argv):
        self.log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [str(word) for word in argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def ensure_running(self):
        if (status := self._process.poll()) is not None:
            tail = self.log.read_text(errors="replace")[-3000:]
            raise LabError(f"{self.log.stem} exited with {status}:\n{tail}")

    def kill(self):
        self._process.kill()
        self._process.wait()
