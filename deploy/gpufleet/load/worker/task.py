"""What a worker is asked to do. It arrives as one line of JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    headers: dict[str, str] = field(repr=False)
    insecure: bool


@dataclass(frozen=True)
class RandomPrompts:
    """A prompt is `lead` and then words of one token each; it has `overhead` tokens besides the words."""

    lead: str
    words: list[str]
    overhead: int
    input_range: list[int]
    output_range: list[int]
    prefix_len: int


@dataclass(frozen=True)
class Row:
    prompt: str | list[int]
    input_len: int
    output_len: int


@dataclass(frozen=True)
class Task:
    """One run. This is worker number `worker` of the `workers` that share it."""

    targets: list[Target]
    chat: bool
    body: dict[str, Any]
    prompts: RandomPrompts | list[Row]
    seed: int
    count: int | None
    duration: float | None
    concurrency: int | None
    rate: float | None
    burstiness: float | None  # None spaces the requests evenly
    itl_sample: int
    stall_timeout: float
    detailed: bool
    worker: int = 0
    workers: int = 1

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Task":
        given = fields["prompts"]
        prompts = [Row(**row) for row in given] if isinstance(given, list) else RandomPrompts(**given)
        return cls(**{**fields, "prompts": prompts, "targets": [Target(**one) for one in fields["targets"]]})
