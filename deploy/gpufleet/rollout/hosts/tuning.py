"""Changes hosts' settings, with a reboot where the HostProfile allows one."""

import time
from collections.abc import Mapping

import msgspec

from gpufleet.host.files import Json
from gpufleet.model.tuning import HostTuning
from gpufleet.rollout.driver import Progress
from gpufleet.targets.hosts.session import Session

_REBOOT_SECONDS = 20 * 60  # GPU servers spend many minutes in their firmware
_POLL_SECONDS = 3


def tune(
    session: Session, tunings: Mapping[str, HostTuning], progress: Progress, trial: bool = False
) -> dict[str, str]:
    """Returns the hosts where it failed, with the reason. Settings on trial wait to be confirmed."""
    for host in tunings:
        progress.waiting(host, "tuning")
    failed = {}
    for host, reply in session.ask(
        {host: [_operation(each, trial)] for host, each in tunings.items()}
    ).items():
        error = reply.error
        if not error and reply.results[0]["pendingReboot"] and tunings[host].may_reboot:
            progress.waiting(host, "rebooting")
            error = _reboot(session, host) or _verify(session, host, _operation(tunings[host], trial))
        progress.waiting(host, None)
        if error:
            failed[host] = error
        else:
            progress.event(f"{host} is tuned")
    return failed


def _operation(tuning: HostTuning, trial: bool) -> Json:
    return {"op": "tune", "wanted": msgspec.to_builtins(tuning.wanted), "trial": trial}


def _reboot(session: Session, host: str) -> str | None:
    reply = session.ask({host: [{"op": "reboot"}]})[host]
    if reply.error:
        return reply.error
    deadline = time.monotonic() + _REBOOT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        found = session.ask({host: [{"op": "booted"}]})[host]
        if not found.error and found.results[0] not in (None, reply.results[0]["bootId"]):
            return None
    return f"it has not come back {_REBOOT_SECONDS // 60} minutes after its reboot"


def _verify(session: Session, host: str, operation: Json) -> str | None:
    reply = session.ask({host: [operation]})[host]
    if not reply.error and (pending := reply.results[0]["pendingReboot"]):
        return f"{', '.join(change['setting'] for change in pending)} did not take effect at the reboot"
    return reply.error
