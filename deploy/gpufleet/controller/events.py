"""The controller's log: one line of JSON for each event, on standard error."""

import contextlib
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.model.errors import FleetError


def log(event: str, level: Literal["info", "warning", "error"] = "info", **fields: object) -> None:
    head = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event}
    line = msgspec.json.encode(
        head | {name: value for name, value in fields.items() if value not in (None, "")}
    )
    with contextlib.suppress(OSError):  # a full disk must not stop repairs
        sys.stderr.write(line.decode() + "\n")
        sys.stderr.flush()


def describe(error: Exception) -> str:
    """The text of an unforeseen error is left out, because it could quote a secret."""
    if isinstance(error, FleetError | OSError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"a fault in gpufleet: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
