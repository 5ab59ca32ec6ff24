"""How a change reaches a deployment's replicas. schemas/rollout.json describes each field."""

from gpufleet.model.base import Value


class Question(Value, frozen=True, kw_only=True):
    prompt: str
    expect: str
    chat: bool = True
    max_tokens: int = 256


class Evaluation(Value, frozen=True, kw_only=True):
    task: str
    min_score: float
    metric: str | None = None
    limit: int | None = None
    tokenizer: str | None = None
    include_path: str | None = None
    timeout: str = "1h"


class AnswersGate(Value, frozen=True, kw_only=True):
    tolerance: float = 0.1
    long_prompt_tokens: int = 32768
    prompts: tuple[Question, ...] = ()
    lm_eval: Evaluation | None = None


class Gates(Value, frozen=True, kw_only=True):
    answers: bool | AnswersGate = True
    load_test: str | None = None
    max_regression_percent: float = 10
    max_repeats: int = 8
    accept: str | None = None

    @property
    def answers_gate(self) -> AnswersGate | None:
        return AnswersGate() if self.answers is True else self.answers or None

    @property
    def names(self) -> tuple[str, ...]:
        """Of the gates that are on."""
        return ("answers",) * bool(self.answers) + ("performance",) * bool(self.load_test)


class RolloutPolicy(Value, frozen=True, kw_only=True):
    max_unavailable: int | str = 1
    max_starting_per_host: int | None = None
    drain_timeout: str = "60s"
    gates: Gates = Gates()

    def unavailable_of(self, replicas: int) -> int:
        if isinstance(self.max_unavailable, int):
            return self.max_unavailable
        return max(1, replicas * int(self.max_unavailable.rstrip("%")) // 100)


class Frontend(Value, frozen=True, kw_only=True):
    port: int
    hosts: tuple[str, ...] = ()
    listen: str | None = None
