"""Keeps the end of an engine's log, which its restart would lose or bury."""

from datetime import UTC, datetime

from gpufleet.controller.events import describe, log
from gpufleet.controller.replicas import Replica
from gpufleet.engine.failures import last_lines
from gpufleet.model.errors import FleetError
from gpufleet.rollout.driver import Driver
from gpufleet.targets.home import home

_LINES = 500
_KEPT_FILES = 100


def save_last_words(driver: Driver, replica: Replica) -> None:
    """A log that cannot be had or kept is no reason to leave an engine hung."""
    assert replica.status
    key, folder = replica.key, home() / "last-words"
    file = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}.{key.pool}.{key.replica}.log"
    lines: list[str] = []
    try:
        lines += (line for _, line in driver.logs([replica.status], _LINES, follow=False))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="replace")
        for old in sorted(folder.glob("*.log"))[:-_KEPT_FILES]:
            old.unlink(missing_ok=True)
        log("last-words", **key._asdict(), file=str(file), lines=last_lines(lines))
    except (FleetError, OSError) as error:
        log("last-words", "warning", **key._asdict(), lines=last_lines(lines), message=describe(error))
