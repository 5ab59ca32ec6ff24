"""A LoadTest: what to send, how fast, and what counts as good enough."""

from typing import Any, Literal

from gpufleet.model.base import Value

Backend = Literal["openai", "openai-chat"]
Dataset = Literal["random", "sharegpt", "custom"]


class LoadTest(Value, frozen=True, kw_only=True):
    """The fields are described in schemas/loadtest.json. None leaves the choice to the data set."""

    name: str
    backend: Backend = "openai"
    dataset: Dataset = "random"
    dataset_path: str | None = None
    skip_chat_template: bool = False
    shuffle: bool = True
    input_len: int = 1024
    output_len: int | None = None
    range_ratio: float = 0.0
    prefix_len: int = 0
    concurrency: int | tuple[int, ...] | None = None
    request_rate: float | None = None
    burstiness: float = 1.0
    num_prompts: int | None = None
    duration: str | None = None
    num_warmups: int = 0
    ignore_eos: bool = False
    temperature: float | None = None
    extra_body: dict[str, Any] = {}
    seed: int | None = None
    percentiles: tuple[float, ...] = (99.0,)
    goodput: dict[str, float] = {}
    slo: dict[str, float] = {}
    itl_sample: int = 1
    workers: int = 1
    stall_timeout: str = "2m"

    @property
    def levels(self) -> tuple[int | None, ...]:
        """The concurrency of each run, in order. None is no limit."""
        return self.concurrency if isinstance(self.concurrency, tuple) else (self.concurrency,)
