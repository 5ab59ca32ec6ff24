"""Other people's recipes, imported. Tests that use them skip where they are absent."""

from pathlib import Path

from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import by_name
from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.model.errors import InputError
from gpufleet.plan.checks import checked_fleet

DATA = Path(__file__).parents[3] / "shared/data/recipes"
ABSENT = "other people's recipes are not in ../shared"
_FILES = ("vllm-recipes/models/*/*.yaml", "mad/*.yaml", "inferencex/amd-*.yaml", "commands/*.txt")
_HARDWARE = ("mi300x", "mi355x", "h100", "h200")


def launches(folder):
    """(hardware, profile, launch) for all that can be imported."""
    for path in (path for pattern in _FILES for path in sorted(DATA.glob(pattern))):
        try:
            (folder / "imported.yaml").write_text(import_text(path.read_text(), path.name, Choices()).text())
        except InputError:  # omni recipes and overlays; the importers' own tests say which
            continue
        for profile in checked_fleet([str(folder / "imported.yaml")]).profiles.values():
            kinds = (each for each in map(by_name, _HARDWARE) if not why_not(profile, each))
            yield from ((each, profile, resolve(profile, each)) for each in kinds)
