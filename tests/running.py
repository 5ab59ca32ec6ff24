"""Runs the gpufleet command on one file of documents, as an operator would."""

import json
import subprocess
import sys
import time

from tests import standin
from tests.documents import write


class Operator:
    def __init__(self, folder):
        self.file = folder / "fleet.yaml"
        self.transcript = ""  # all that was ever printed

    def write(self, *documents):
        write(self.file, *documents)

    def __call__(self, command, *flags, code=0):
        """Returns both outputs together, or the parsed result after `-o json`."""
        status, out, err = self._run([command, str(self.file), *flags])
        self.transcript += out + err
        assert "Traceback (most recent call last):\n  File" not in err.replace("  | Traceback", "")
        assert code is None or status == code, out + err
        return json.loads(out) if "json" in flags else out + err

    def apply(self, *documents, code=0, flags=()):
        if documents:
            self.write(*documents)
        return self("apply", "--yes", *flags, code=code)

    def replicas(self, code=None):
        return {
            each["name"]: each for one in self("status", "-o", "json", code=code) for each in one["replicas"]
        }

    def _run(self, words):
        command = [sys.executable, "-m", "gpufleet", *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr


def launch_of(replica):
    """What the stand-in engine behind a replica was really started with."""
    return standin.call(f"{replica['url']}/standin/launch")


def eventually(check, seconds=60):
    """The first true result. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := check():
                return result
        except OSError:
            pass
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
