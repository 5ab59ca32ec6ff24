"""Makes and reads the catalogue of a user's own vLLM."""

import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import msgspec

from gpufleet.engine.catalogue import Catalogue
from gpufleet.engine.failures import last_lines
from gpufleet.model.errors import FleetError, InputError

MAX_BYTES = 4 * 2**20
_SURVEY_SECONDS = 3600  # an image may have to be pulled first


def survey_script() -> bytes:
    return (resources.files("gpufleet.engine") / "survey.py").read_bytes()


def survey(python: Sequence[str]) -> Catalogue:
    """`python` is a command that starts the engine's interpreter, and passes its standard input on."""
    try:
        done = subprocess.run(
            [*python, "-"], input=survey_script(), capture_output=True, timeout=_SURVEY_SECONDS
        )
    except OSError as error:
        raise InputError(f"cannot run {python[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise FleetError(f"{python[0]} gave no answer in {_SURVEY_SECONDS} s") from error
    try:
        # An image's entry point may print a banner first.
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=Catalogue)
    except ValueError:
        said = "\n".join(last_lines(done.stderr.decode(errors="replace").splitlines()))
        hint = "; a container needs -i to be given the script" if done.returncode == 0 else ""
        raise FleetError(
            f"{python[0]} gave no catalogue (status {done.returncode}){hint}\n{said}".strip()
        ) from None


def read_catalogue(path: str) -> Catalogue:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        return msgspec.json.decode(content.decode("utf-8-sig"), type=Catalogue)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    except (ValueError, RecursionError) as error:
        problem = f"is not a catalogue: {error}"
    raise InputError(f"preflight.catalogue: {path} {problem}; make one with `gpufleet flags`")
