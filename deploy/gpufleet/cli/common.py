"""Options that commands share, and the documents that those select."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.model.errors import InputError

if TYPE_CHECKING:
    from gpufleet.plan.goal import Goal
    from gpufleet.spec.fleet import Fleet


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Paths = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Files or folders of documents, or - for standard input."),
]
Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print the result.")
]
Names = Annotated[list[str] | None, typer.Option("--name", help="Only this deployment. Can be repeated.")]
Pools = Annotated[list[str] | None, typer.Option("--pool", help="Only this pool. Can be repeated.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Offline = Annotated[bool, typer.Option("--offline", help="Contact nothing but the pool and its mirrors.")]
HardwareName = Annotated[str | None, typer.Option("--hardware", help="A GPU type such as mi300x, or cpu.")]


def load(paths: Sequence[str]) -> "Fleet":
    """Raises DocumentError with every mistake that can be found without contacting a pool."""
    from gpufleet.plan.checks import checked_fleet

    return checked_fleet(paths)


def select(fleet: "Fleet", names: Sequence[str] | None, pools: Sequence[str] | None) -> list["Goal"]:
    """A goal for each pool that is asked for. A pool that only serves as a base is left out."""
    from gpufleet.plan.goal import Goal, Wanted

    require_known("--name", "deployment", names, list(fleet.deployments))
    require_known("--pool", "pool", pools, list(fleet.pools))
    goals = []
    for pool in (pool for pool in fleet.pools.values() if not pools or pool.name in pools):
        declared = [each for each in fleet.deployments.values() if each.pool == pool.name]
        wanted = tuple(
            Wanted(
                deployment=each,
                profile=fleet.profiles[each.profile],
                load_test=fleet.load_tests.get(each.rollout.gates.load_test or ""),
            )
            for each in declared
            if not names or each.name in names
        )
        if wanted or not (names or (not pools and fleet.is_base(pool) and not declared)):
            goals.append(
                Goal(
                    pool=pool,
                    host_profile=fleet.host_profiles.get(pool.host_profile or ""),
                    deployments=wanted,
                    declared=frozenset(each.name for each in declared),
                )
            )
    if not goals:
        raise InputError(
            "--name and --pool together match nothing" if names else "these documents hold no Pool"
        )
    return goals


def require_known(flag: str, what: str, given: Sequence[str] | None, known: Sequence[str]) -> None:
    from gpufleet.spec.problems import suggest

    for name in given or ():
        if name not in known:
            raise InputError(f'{flag}: there is no {what} "{name}"{suggest(name, known)}')
