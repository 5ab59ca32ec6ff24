"""A Sweep: the configurations to try, and the work to give each."""

from collections.abc import Iterator
from typing import Any

from gpufleet.model.base import Value
from gpufleet.spec.flags import flag_name, normalise_profile
from gpufleet.spec.located import List, Map
from gpufleet.spec.objects import HardwareMatch, OneOrMore
from gpufleet.spec.problems import FieldPath, Position, Problem, problem_at


class Latency(Value, frozen=True, kw_only=True):
    input_len: int
    output_len: int
    batch_size: int | tuple[int, ...]


class Throughput(Value, frozen=True, kw_only=True):
    input_len: int
    output_len: int
    num_prompts: int


class Accuracy(Value, frozen=True, kw_only=True, omit_defaults=True):
    task: str
    limit: int | None = None
    few_shot: int | None = None
    chat_template: bool = False


class Matrix(Value, frozen=True, kw_only=True):
    """The values to try for each flag, variable and host setting. None leaves it unset."""

    args: dict[str, tuple[Any, ...]] = {}
    env: dict[str, tuple[str | None, ...]] = {}
    host: dict[str, tuple[Any, ...]] = {}


class Exclusion(HardwareMatch, frozen=True, kw_only=True):
    profile: OneOrMore = None
    kind: OneOrMore = None
    load_test: OneOrMore = None
    concurrency: int | tuple[int, ...] | None = None
    args: dict[str, Any] = {}
    env: dict[str, str | None] = {}
    host: dict[str, Any] = {}


class Sweep(Value, frozen=True, kw_only=True):
    """The fields are described in schemas/sweep.json."""

    name: str
    profiles: tuple[str, ...]
    pool: str | None = None
    load_test: str | tuple[str, ...] = ()
    latency: tuple[Latency, ...] = ()
    throughput: tuple[Throughput, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    matrix: Matrix = Matrix()
    exclude: tuple[Exclusion, ...] = ()


def normalise_sweep(spec: Map) -> Iterator[Problem]:
    """Spells and checks flags and variables as in a profile, in place."""
    matrix = spec.section("matrix")
    for section in ("args", "env"):
        if isinstance(matrix.get(section), Map):
            yield from _normalise_axes(matrix, section)
    for index, exclusion in spec.sections("exclude"):
        yield from _as_in_a_profile(exclusion, ("spec", "exclude", index))


def _normalise_axes(matrix: Map, section: str) -> Iterator[Problem]:
    typed, axes = matrix[section], Map(matrix[section].position)
    matrix[section] = axes
    for key, written in typed.items():
        name, position = flag_name(key) if section == "args" else key, typed.positions[key]
        values = List() if isinstance(written, List) else written
        if isinstance(written, List):
            for value, place in zip(written, written.positions, strict=True):
                block = _block(section, key, value, position)
                yield from _as_in_a_profile(block, ("spec", "matrix"))
                name, normal = next(iter(block[section].items()), (name, value))
                values.add(normal, place)
        if name in axes:
            message = f"is --{name}, which line {axes.positions[name].line} sets too"
            yield problem_at(position, ("spec", "matrix", section, key), message)
        axes.put(name, values, position)


def _block(section: str, key: str, value: Any, position: Position) -> Map:
    block, setting = Map(position), Map(position)
    setting.put(key, value, position)
    if isinstance(value, int | float):
        setting.spellings[key] = str(value).lower()
    block.put(section, setting, position)
    return block


def _as_in_a_profile(block: Map, path: FieldPath) -> Iterator[Problem]:
    profile = Map(block.position)
    profile.update({key: block[key] for key in ("args", "env") if key in block}, extends="")  # allows null
    place = problem_at(block.position, path, "").field
    for problem in list(normalise_profile(profile)):
        yield problem._replace(field=place + problem.field.removeprefix("spec"))
    block.update({key: profile[key] for key in ("args", "env") if key in block})
