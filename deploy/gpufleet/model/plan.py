"""A plan as the user sees it, whatever the pool."""

from typing import Literal

from gpufleet.model.base import Value
from gpufleet.model.finding import Finding
from gpufleet.model.gates import GateResult

Action = Literal["create", "update", "restart", "wait", "remove", "tune", "gate", "route", "record"]


class Change(Value, frozen=True, kw_only=True):
    """None stands for absent."""

    field: str
    before: str | None = None
    after: str | None = None


class Step(Value, frozen=True, kw_only=True):
    action: Action
    subject: str  # a replica, an object or a host
    deployment: str | None = None
    host: str | None = None
    detail: str = ""
    changes: tuple[Change, ...] = ()


class Plan(Value, frozen=True, kw_only=True):
    pool: str
    steps: tuple[Step, ...] = ()
    warnings: tuple[str, ...] = ()
    blockers: tuple[str, ...] = ()  # why the plan cannot be carried out
    decisions: tuple[str, ...] = ()  # what waits for a person, such as a reboot
    unreachable: dict[str, str] = {}  # by host, with the reason
    findings: tuple[
        Finding, ...
    ] = ()  # preflight's; all but its notes are among the warnings or blockers too


class Failure(Value, frozen=True, kw_only=True):
    subject: str
    message: str
    log: tuple[str, ...] = ()  # the engine's own words


class Outcome(Value, frozen=True, kw_only=True):
    failures: tuple[Failure, ...] = ()
    decisions: tuple[str, ...] = ()  # such as an inconclusive gate
    gates: tuple[GateResult, ...] = ()
    restored: dict[str, str] = {}  # by deployment, the last good revision that runs again
