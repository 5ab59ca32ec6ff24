"""Who holds a lock, and whether that run is known to be dead."""

import os
from pathlib import Path

from gpufleet.host.files import Json
from gpufleet.host.machine import boot_id


def this_holder(who: str, since: str) -> Json:
    return {"who": who, "since": since, "pid": os.getpid(), "machine": _machine()}


def holder_is_dead(holder: Json) -> bool:
    """Only a run on this very machine can be known dead. Any other lock has to expire."""
    if not _machine() or holder.get("machine") != _machine():
        return False
    try:
        os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def _machine() -> str | None:
    """Within which process ids mean the same: containers share a boot, but not their ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{boot_id(Path('/'))}/{namespace.stat().st_ino}" if namespace.exists() else None
